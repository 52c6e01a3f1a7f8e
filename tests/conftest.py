import gc
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch

os.environ["NBGPU_OFFLINE"] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["MPLBACKEND"] = "Agg"
# A shell starts background jobs with interrupts ignored, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parents[1]
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SLOWEST = (
    "tests/gpu/test_flows.py",
    "tests/gpu/test_verdicts.py",
    "tests/test_tutorials.py",
    "tests/cli/",
    "tests/watch/test_browser.py",
)


def missing(reason):
    """Skip on a user's machine; in CI, which installs everything, fail."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects and little garbage, so collecting would only lose time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The longest files go first, so that parallel workers end together."""
    items.sort(key=lambda item: not item.nodeid.startswith(SLOWEST))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Hides what is imported by now from `gc.collect()`, which would take a second each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def few_rereads(monkeypatch):
    """For tests that compare every item themselves, so `preload` need not check 200 readings."""
    monkeypatch.setattr("nbgpu._items.reader.REREADS", 24)


@pytest.fixture
def monitor_never_breaks(monkeypatch):
    """A watch only warns of its own errors, which would let a test pass."""
    errors = []
    monkeypatch.setattr("nbgpu._record.recorder.Recorder.warn", lambda _, e: errors.append(e))
    yield
    assert errors == []


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["NBGPU_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real photos, audio and digits that NBGPU_TEST_DATA names."""
    folder = os.environ.get("NBGPU_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        missing("NBGPU_TEST_DATA does not name the folder of real test data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def fashion_mnist():
    """Fashion-MNIST's four IDX files."""
    if not FASHION_MNIST.is_dir():
        missing("Debian's dataset-fashion-mnist is not installed")
    return FASHION_MNIST


@pytest.fixture
def checkout(tmp_path_factory):
    """A git repository with a copy of the package."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "nbgpu", folder / "nbgpu")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=nbgpu", "-c", "user.email=nbgpu@example.invalid")
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """JupyterLab and a browser: see tests/lab.py."""
    from tests.lab import running_lab

    names = (os.environ.get("NBGPU_CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    chromium = next(filter(None, map(shutil.which, names)), None)
    if not chromium:
        missing("Chromium is not on the PATH; NBGPU_CHROMIUM can name it")
    with running_lab(tmp_path_factory.mktemp("lab"), chromium) as running:
        yield running
