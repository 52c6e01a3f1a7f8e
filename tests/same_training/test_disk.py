"""A disk cache never serves stale items, and still hits after its files have been copied."""

import functools
import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from cv2 import imread, imwrite
from torch.utils.data import DataLoader, Dataset

import nbgpu
from nbgpu._errors import NbgpuWarning
from tests.cache.helpers import row
from tests.feed.helpers import Items

pytestmark = pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning")
LENGTH, CHANGED = 12, 3  # not one of those that are compared when a folder is opened


@pytest.fixture
def session(tmp_path):
    """Reads everything through a new cache on one folder, and gives the number of hits."""

    def run(read):
        cached = nbgpu.cache(Items(read, LENGTH), folder=tmp_path / "cache")
        assert [*map(cached.__getitem__, range(LENGTH))] == [*map(read, range(LENGTH))]
        return row(cached, "disk")[0]

    return run


def write(path, text):
    path.write_text(text)
    os.utime(path, (1e9, 1e9))


def test_a_file_of_the_same_size_and_time(session, tmp_path):
    root = tmp_path / "data"
    root.mkdir()
    for index in range(LENGTH):
        write(root / f"{index}.txt", "a")

    def read(index):
        return (root / f"{index}.txt").read_text()

    assert [session(read), session(read)] == [0, LENGTH]
    shutil.copytree(root.rename(tmp_path / "old"), root)  # as when another machine mounts them
    assert session(read) == LENGTH
    write(root / f"{CHANGED}.txt", "b")
    assert session(read) == LENGTH - 1


@pytest.mark.parametrize("exists", [os.path.exists, lambda path: Path(path).is_file()])
def test_a_file_that_appears(session, tmp_path, exists):
    root = str(tmp_path)

    def read(index):
        return exists(f"{root}/{index}.png")

    session(read)
    (tmp_path / f"{CHANGED}.png").touch()
    assert session(read) == LENGTH - 1


def test_a_map_that_is_written_to(session, tmp_path):
    labels = np.memmap(tmp_path / "labels", np.int64, "w+", shape=LENGTH)
    labels[:] = 1
    session(lambda index: int(labels[index]))
    labels[CHANGED] = 2
    assert session(lambda index: int(labels[index])) == 0


def helper_one(index):
    return 1


def test_a_helper_that_is_found_by_its_name(session, monkeypatch):
    def read(index):
        return globals()[f"helper_{'one'}"](index)

    assert [session(read), session(read)] == [0, LENGTH]
    monkeypatch.setitem(globals(), "helper_one", lambda index: 1 + (index == CHANGED))
    assert session(read) == 0


def test_a_reader_in_c_that_was_imported_by_name(session, tmp_path):
    root = str(tmp_path)
    for index in range(LENGTH):
        imwrite(f"{root}/{index}.bmp", np.ones((4, 4), np.uint8))

    def read(index):
        return float(imread(f"{root}/{index}.bmp").mean())

    function = nbgpu.cache(read, folder=tmp_path / "functions")
    assert (session(read), function(CHANGED)) == (0, 1)
    imwrite(f"{root}/{CHANGED}.bmp", np.zeros((4, 4), np.uint8))
    assert (session(read), function(CHANGED)) == (LENGTH - 1, 0)


def test_the_default_dtype(session):
    session(lambda index: torch.tensor(0.1).item())
    torch.set_default_dtype(torch.float64)
    try:
        assert session(lambda index: torch.tensor(0.1).item()) == 0
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_change_that_nothing_names_outdates_the_folder_for_good(session, monkeypatch):
    def read(index):
        return dict(os.environb).get(b"SHADE")

    monkeypatch.setenv("SHADE", "1")
    session(read)
    monkeypatch.setenv("SHADE", "2")
    with pytest.warns(NbgpuWarning, match="no longer what nbgpu.cache has kept"):
        assert session(read) == 0
    with warnings.catch_warnings(action="error"):
        assert session(read) == LENGTH


def test_labels_that_are_loaded_on_first_use_count_for_every_record(tmp_path):
    root = tmp_path / "data"
    root.mkdir()

    class Lazy(Dataset):
        @functools.cached_property
        def labels(self):
            return json.loads((root / "labels.json").read_text())

        def __len__(self):
            return 300

        def __getitem__(self, index):
            return self.labels[index]

    for label in (0, 10):
        (root / "labels.json").write_text(
            json.dumps([label * (index == 7) for index in range(300)])
        )
        loader = nbgpu.cache(DataLoader(Lazy(), 300), folder=tmp_path / "cache")
        assert next(iter(loader)).sum() == label
        loader.release()
