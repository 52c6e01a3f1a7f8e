"""The release's disk caches hit.

The source files are blank here, so the right values can only come from a cache.
"""

import shutil

import pytest
import torch

import nbgpu
from tests.cache.helpers import row
from tests.conftest import missing
from tests.feed.helpers import assert_same
from tests.release import FIXTURES, caches, loading, need_the_same_bytecode, stored
from tests.release.sources import COUNT

pytestmark = pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning")
each_kind = pytest.mark.parametrize("kind", caches.SOURCES)


@pytest.fixture(params=[nbgpu.__version__, "99.0"], ids=["this-version", "a-later-version"])
def any_version(request, monkeypatch):
    monkeypatch.setattr(nbgpu, "__version__", request.param)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy of the release's cache, for a user who has upgraded nothing but nbgpu."""
    need_the_same_bytecode()
    if not caches.WORKING_FOLDER.exists():
        missing("the paths in this fixture need Linux's /proc")
    versions = stored("versions.json")
    for library in caches.LIBRARIES:
        version = type(library.__version__)(versions[library.__name__])
        monkeypatch.setattr(library, "__version__", version)
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(FIXTURES / "cache", tmp_path / "cache")


@each_kind
@pytest.mark.usefixtures("any_version")
def test_every_item_comes_from_the_cache(kind, folder):
    caches.write_files()
    expected = caches.read_all(caches.SOURCES[kind]())
    caches.write_files(blank=True)
    cached = nbgpu.cache(caches.SOURCES[kind](), folder=folder, ram=0)
    served = caches.read_all(cached)
    assert row(cached, "disk")[0] == COUNT
    if kind == "naming-nbgpu":  # spectrograms, which each processor rounds in its own way
        torch.testing.assert_close(served, expected, rtol=0, atol=1e-3)
    else:
        assert_same(served, expected)


@each_kind
def test_another_key_finds_nothing(kind, folder):
    caches.write_files(blank=True)
    cached = nbgpu.cache(caches.SOURCES[kind](), folder=folder, ram=0, key="other")
    caches.read_all(cached)
    assert row(cached, "disk")[0] == (COUNT - 1 if kind == "clips" else 0)  # clips share a file


@pytest.mark.usefixtures("any_version")
def test_a_folder_is_loaded_from_its_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("NBGPU_CACHE", str(tmp_path))
    pets = loading.write_folder(tmp_path / "pets")
    for name in loading.PICTURES:
        (pets / name).write_bytes(b"")
    (tmp_path / "decoded").mkdir()
    shutil.copy(FIXTURES / "pets.safetensors", tmp_path / "decoded" / loading.entry_name(pets))
    data = nbgpu.load(pets)
    images, labels = next(iter(data.train.loader(4)))
    assert (images.shape, labels.tolist()) == ((4, 1, 2, 2), [0, 0, 1, 1])
    assert (images[:, 0, 0, 0] * 255).tolist() == pytest.approx([0, 10, 20, 30])
    assert data.classes == ["cat", "dog"]


@pytest.mark.usefixtures("any_version")
def test_a_named_dataset_needs_no_new_download(tmp_path, monkeypatch):
    monkeypatch.setenv("NBGPU_CACHE", str(tmp_path))
    (tmp_path / "named").mkdir()
    shutil.copy(FIXTURES / "mnist.safetensors", tmp_path / "named")
    data = nbgpu.load("mnist")
    for split, shade in ((data.train, 1), (data.valid, 0)):
        images, labels = next(iter(split.loader(2)))
        assert (images.unique().tolist(), labels.tolist()) == ([shade], [3, 7])
    assert data.classes == list("0123456789")
