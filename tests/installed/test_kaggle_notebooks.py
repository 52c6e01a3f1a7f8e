"""Notebooks as Kaggle's users write them go from a watch to a proven fix, with nbgpu installed.

The cells of each file in notebooks/ begin at `# %%`. The last one trains, and leaves each epoch's
training and validation loss in `history`.

Each notebook runs under one of two installs, and nothing that is checked rests on a gain in time.
This runs each under both, requires a gain too, and prints the verdicts:

    NBGPU_TEST_FULL=1 pytest -s tests/installed
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.conftest import missing
from tests.installed import competitions
from tests.kernel import WarmKernelManager, running_kernel


class Expected(NamedTuple):
    cause: str
    line: str  # a part of the line that the verdict names
    is_fixed: str  # an expression that is true once the fix is at work
    needs: tuple[str, ...] = ()
    loss_tolerance: float = 1e-5


PRELOADED = "{tuple(each.fixes) for each in nbgpu.runs[-1]._read().loaders} == {('preload',)}"
TRIMMED = "next(iter(train_loader))['input_ids'].shape[1] < 30"
EXPECTED = {
    # Flips that run on whole batches draw other numbers.
    "images": Expected("item_compute", "Image.open(", PRELOADED, loss_tolerance=0.1),
    "table": Expected("item_compute", "self.df.iloc[idx]", PRELOADED),
    "text": Expected("padding", 'padding="max_length"', TRIMMED, needs=("transformers",)),
    "audio": Expected("item_compute", "sf.read(", PRELOADED, needs=("soundfile", "torchaudio")),
}
FILES = "[m.__file__ for name, m in sys.modules.copy().items() if name.startswith('nbgpu')]"
SOURCES = "wheel", "git"
FULL = os.environ.get("NBGPU_TEST_FULL") == "1"
CASES = itertools.product(EXPECTED, SOURCES) if FULL else zip(EXPECTED, itertools.cycle(SOURCES))


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return {source: tmp_path_factory.mktemp(f"from-{source}") for source in SOURCES}


@pytest.fixture
def site(source, sites, request):
    """A folder into which pip has installed nbgpu, from a wheel or from a git URL."""
    require("build", "hatchling", "pip")
    if not shutil.which("git"):
        missing("git is not on the PATH")
    if not any(sites[source].iterdir()):
        install(source, request.getfixturevalue("checkout"), sites[source])
    return sites[source]


def require(*modules):
    if absent := [module for module in modules if not find_spec(module)]:
        missing(f"not installed: {', '.join(absent)}")


def install(source, checkout, site):
    requirement = f"nbgpu @ git+file://localhost{checkout}"  # old pips need a host
    if source == "wheel":
        build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", checkout]
        subprocess.run(build, check=True)
        (requirement,) = checkout.glob("dist/*.whl")
    options = "-q", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile"
    pip = [sys.executable, "-m", "pip", "install", *options, "--target", site, requirement]
    subprocess.run(pip, check=True)


def cells_of(name):
    text = (Path(__file__).with_name("notebooks") / f"{name}.py").read_text()
    return [cell.strip() for cell in text.split("# %%\n")[1:]]


def value_of(expression, kernel):
    return json.loads(kernel.run(f"print(json.dumps({expression}))").printed)


@pytest.mark.parametrize(("name", "source"), list(CASES))
def test_the_verdicts_own_fix_works_and_keeps_the_training(name, site, tmp_path):
    expected, (*preparing, training) = EXPECTED[name], cells_of(name)
    require(*expected.needs)
    getattr(competitions, name)(tmp_path / "input")
    (working := tmp_path / "working").mkdir()

    with running_kernel(working, WarmKernelManager, PYTHONPATH=str(site)) as kernel:
        # A warm kernel has its path already, and that leads to the checkout.
        kernel.run(f"import json, sys; sys.path.insert(0, {str(site)!r})")
        for cell in ("%load_ext nbgpu", *preparing, f"%%gpu\n{training}"):
            kernel.run(cell)
        print(verdict := kernel.run("%gpu report").text)
        before = np.array(value_of("history", kernel))
        # On a busy machine, set-up or the workers' start may outrank the cause.
        lines = value_of("{each.cause: each.source for each in nbgpu.runs[0].findings}", kernel)
        assert expected.line in (lines.get(expected.cause) or ""), verdict
        assert not value_of(expected.is_fixed, kernel)

        kernel.run(fix := kernel.run("%gpu fix").next_input)
        if not fix.startswith("%%gpu"):  # otherwise it is the training cell, with the fix in it
            kernel.run(f"%%gpu\n{training}")
        assert value_of(expected.is_fixed, kernel)
        after = np.array(value_of("history", kernel))
        print(comparison := kernel.run("%gpu compare").text)
        first, second = value_of("[[run.steps, run.samples] for run in nbgpu.runs]", kernel)
        files = value_of(FILES, kernel)

    assert str(site / "nbgpu/__init__.py") in files
    assert [file for file in files if not Path(file).is_relative_to(site)] == []
    gain = r"run 2 is [\d.]+× as fast as run 1" if FULL else r"run 2 .* run 1"
    assert re.search(gain, comparison), comparison
    assert first == second
    assert (before[-1] < 0.8 * before[0]).all()  # it learns, so equal losses mean something
    assert after == pytest.approx(before, abs=expected.loss_tolerance)
