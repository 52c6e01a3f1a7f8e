"""The cached reader that the verdict writes into K-fold notebooks."""

import gc
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import nbgpu
from nbgpu._batches import same
from nbgpu._items.parts import Parts
from tests.cache.helpers import row, shared_bytes

pytestmark = pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning")


class Photos(Dataset):
    def __init__(self, paths, read):
        self.paths, self.read = paths, read
        self.transform = transforms.Compose([transforms.RandomCrop(16), transforms.ToTensor()])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = self.read(self.paths[index])
        return self.transform(image), index


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("preloaded", [False, True])
def test_each_file_is_read_once_for_all_folds(paths, log, workers, preloaded, monkeypatch):
    monkeypatch.setattr("nbgpu._stores.preload.filling._PARALLEL_SECONDS", 0)

    @nbgpu.cache
    def read_once(path):
        log.append(path)
        return Image.open(path).convert("RGB")

    def epochs(read, fold, fix):
        chosen = [path for number, path in enumerate(paths) if number % 3 != fold]
        loader = fix(DataLoader(Photos(chosen, read), 4, shuffle=True, num_workers=workers))
        torch.manual_seed(fold)
        return [list(loader) for _ in range(2)]

    fix = nbgpu.preload if preloaded else lambda loader: loader
    for fold in range(3):
        expected = epochs(lambda path: Image.open(path).convert("RGB"), fold, fix)
        assert same(epochs(read_once, fold, fix), expected)
    assert sorted(log.entries()) == sorted(paths)
    assert row(read_once, "RAM")[1] == len(paths)


def test_the_usual_readers(paths, tmp_path):
    cv2, librosa, sf = (pytest.importorskip(name) for name in ("cv2", "librosa", "soundfile"))
    np.save(tmp_path / "a.npy", np.arange(12.0).reshape(3, 4))
    sf.write(tmp_path / "a.wav", np.sin(np.arange(8000) / 9), 8000)
    readers = [
        (lambda path: cv2.imread(path), paths[0]),
        (lambda path: Image.open(path), paths[0]),
        (lambda path: np.load(path), tmp_path / "a.npy"),
        (lambda path: sf.read(path), tmp_path / "a.wav"),
        (lambda path: librosa.load(path, sr=None), tmp_path / "a.wav"),
        (cv2.imread, paths[0]),
        (np.load, tmp_path / "a.npy"),
    ]
    for read, path in readers:
        cached = nbgpu.cache(read)
        assert same(cached(path), read(path))
        assert same(cached(path), read(path))
        assert row(cached, "RAM") == (1, 1)


def test_running_the_cell_again_frees_the_old_cache():
    gc.collect()
    cell = "@nbgpu.cache\ndef read_once(n):\n    return np.full(1_000_000, n, np.uint8)"
    namespace, history, before = (
        {"nbgpu": nbgpu, "np": np, "__name__": "__main__"},
        [],
        shared_bytes(),
    )
    for _ in range(3):
        exec(cell, namespace)
        history.append(namespace["read_once"])
        assert [namespace["read_once"](n)[0] for n in range(8)] == list(range(8))
        assert 8e6 < shared_bytes() - before < 9e6
    assert history[0](3)[0] == 3


def test_a_deleted_cache_is_freed_though_workers_have_inherited_it():
    gc.collect()
    before = shared_bytes()
    cached = nbgpu.cache(lambda n: np.full(1_000_000, n, np.uint8))
    cached(1)
    shelf = cached._tiers.ram
    del cached
    assert shelf.nbytes == 0
    assert shared_bytes() - before < 1e5


def test_a_cached_reader_does_not_lead_to_the_notebooks_other_variables():
    notebook = {"np": np, "other": Photos([], None)}
    exec("def read(path): return np.zeros(1)", notebook)
    read = nbgpu.cache(notebook["read"])
    read("a.png")
    dataset = Photos([], read)
    dataset.owner = weakref.proxy(Photos([], None))  # dead already
    assert [part for part in Parts(dataset) if isinstance(part, Dataset)] == [dataset]
