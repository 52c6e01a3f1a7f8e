"""The folder: restarts, staleness, damage, and processes that share it or die."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
import warnings
from fractions import Fraction
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, DistributedSampler

import nbgpu
from nbgpu._batches import same
from nbgpu._errors import NbgpuWarning
from tests.cache.helpers import Numbers, row

pytestmark = pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning")
FORK = get_context("fork")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def block(n):
    return np.full(5000, n)


def check(cached, count=20):
    assert all(same(cached(n), block(n)) for n in range(count))


SCRIPT = """
import json, sys
import numpy as np, torch, nbgpu
from PIL import Image
from torch.utils.data import DataLoader, Dataset

class Photos(Dataset):
    def __init__(self, root):
        self.root, self.names = root, {"0", "1", "2", "3"}
    def __len__(self):
        return len(self.names)
    def __getitem__(self, index):
        pixels = np.array(Image.open(f"{self.root}/{sorted(self.names)[index]}.png"))
        return torch.from_numpy(pixels).sum() + torch.rand(())

@nbgpu.cache(folder=sys.argv[2])
def total(n):
    return n * 2

@nbgpu.cache
def in_ram(n):
    return n * 3

class Numbers(Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return in_ram(index)

if __name__ == "__main__":
    photos = nbgpu.cache(Photos(sys.argv[1]), folder=sys.argv[2])
    numbers = nbgpu.cache(Numbers())
    spawn = {"num_workers": 1, "multiprocessing_context": "spawn"} if sys.argv[3] == "spawn" else {}
    torch.manual_seed(0)
    served = [float(value) for value in DataLoader(photos)]
    assert [int(n) for n in DataLoader(numbers + Numbers(), **spawn)] == [0, 3, 6, 9] * 2
    print(json.dumps([served, total(2), *map(repr, (photos, total, numbers, in_ram))]))
"""


def test_a_restart_and_a_spawned_worker(tmp_path, folder, paths):
    def run(name, start, seed):
        (tmp_path / name).write_text(f"# {name}\n" * seed + SCRIPT)
        command = [sys.executable, tmp_path / name, tmp_path / "images", folder, start]
        environment = {**os.environ, "PYTHONHASHSEED": str(seed), "PYTHONPATH": str(Path.cwd())}
        return json.loads(subprocess.check_output(command, env=environment))

    first, second = run("a.py", "here", 1), run("b.py", "spawn", 2)
    assert first[:2] == second[:2]
    assert "0 hits in 4 reads" in first[2]
    assert "4 hits in 4 reads" in second[2]
    assert "1 hits in 1 reads" in second[3]
    # The worker filled, and found, the RAM of the process that started it.
    assert "0 hits in 4 reads" in second[4]
    hits, reads = map(int, re.findall(r"\d+", second[5])[:2])  # it also probes the dataset again
    assert (reads - hits, reads > 16) == (4, True)


CELL = """
import nbgpu
SCALE = 2
def helper(x):
    return x + 1
@nbgpu.cache(folder=FOLDER, key="one")
def load(n, power=1):
    return helper(n) ** power * SCALE
"""


@pytest.mark.parametrize(
    "edit",
    [("= 2", "= 3"), ("x + 1", "x - 1"), ("* SCALE", "+ SCALE"), ("=1", "=2"), ("one", "two")],
)
def test_changed_code_or_parameters_are_not_served(edit, folder):
    def run(cell):
        names = {"__name__": "__main__", "FOLDER": str(folder)}
        exec(cell, names)
        assert names["load"](5) == names["load"].__wrapped__(5)
        return row(names["load"], "disk")[0]

    assert [run(CELL), run(CELL.replace(*edit)), run("\n# a remark\n" + CELL)] == [0, 0, 1]


def readers():
    cv2, sf = pytest.importorskip("cv2"), pytest.importorskip("soundfile")
    from torchvision.io import read_file

    def image(path, n):
        Image.new("L", (4, 4), n).save(path)

    return {
        "pillow": ("png", image, lambda root, n: np.array(Image.open(f"{root}/{n}.png"))),
        "opencv": ("png", image, lambda root, n: cv2.imread(f"{root}/{n}.png")),
        "torchvision": ("png", image, lambda root, n: read_file(f"{root}/{n}.png")),
        "numpy": ("npy", np.save, lambda root, n: np.load(Path(root, f"{n}.npy"))),
        "soundfile": (
            "wav",
            lambda path, n: sf.write(path, [n / 100] * 9, 8000),
            lambda root, n: sf.read(f"{root}/{n}.wav"),
        ),
    }


class FromFiles(Numbers):
    def __init__(self, root, read):
        self.root, self.read, self.length = root, read, 3

    def __getitem__(self, index):
        return self.read(self.root, index)


@pytest.mark.parametrize("library", ["pillow", "opencv", "torchvision", "numpy", "soundfile"])
@pytest.mark.parametrize("form", ["function", "dataset"])
def test_a_changed_file_is_read_again_however_its_path_is_made(library, form, tmp_path, folder):
    suffix, write, read = readers()[library]

    def session():
        if form == "function":
            cached = nbgpu.cache(read, folder=folder)
            items = [cached(str(tmp_path), n) for n in range(3)]
        else:
            cached = nbgpu.cache(FromFiles(str(tmp_path), read), folder=folder)
            items = [cached[n] for n in range(3)]
        assert same(items, [read(str(tmp_path), n) for n in range(3)])
        return row(cached, "disk")[0]

    for n in range(3):
        write(tmp_path / f"{n}.{suffix}", n)
        os.utime(tmp_path / f"{n}.{suffix}", (1, 1))
    assert [session(), session()] == [0, 3]
    write(tmp_path / f"1.{suffix}", 50)
    assert [session(), session()] == [2, 3]
    assert sys.modules["cv2"].imread.__class__ is len.__class__


def test_a_file_behind_an_inner_cache_or_a_map(tmp_path, folder):
    path = tmp_path / "rows.npy"
    inner = nbgpu.cache(lambda name: np.load(name))
    for value in (1, 2):
        np.save(path, np.full(4, value))
        os.utime(path, (value, value))
        inner(path)
        rows = np.load(path, mmap_mode="r")
        assert nbgpu.cache(lambda n: inner(tmp_path / "rows.npy")[n], folder=folder)(0) == value
        assert nbgpu.cache(lambda n, rows=rows: rows[n], folder=folder)(0) == value


def test_a_log_of_reads_is_not_a_source(log, folder):
    def logged(n):
        with log.path.open("a") as file:
            print(n, file=file)
        return block(n)

    for _ in range(2):
        check(nbgpu.cache(logged, folder=folder), 3)
    assert log.entries() == ["0", "1", "2"]


def test_a_read_only_copy_elsewhere(folder, tmp_path):
    check(nbgpu.cache(block, folder=folder), 10)
    copy = shutil.copytree(folder, tmp_path / "input", copy_function=shutil.copyfile)
    for path in [*copy.iterdir(), copy]:
        path.chmod(0o555)
    before = {path: path.read_bytes() for path in copy.iterdir()}
    cached = nbgpu.cache(block, folder=copy)
    check(cached)
    assert row(cached, "disk") == (10, 10)
    assert row(cached, "RAM") == (0, 20)
    assert "read-only" in repr(cached)
    assert {path: path.read_bytes() for path in copy.iterdir()} == before


@pytest.mark.parametrize("name", ["index", "data", "json"])
@pytest.mark.parametrize("harm", ["cut", "flip", "noise", "delete"])
def test_damage_is_repaired(name, harm, folder):
    check(nbgpu.cache(block, folder=folder))
    path = folder / f"nbgpu-cache.{name}"
    raw = np.frombuffer(path.read_bytes(), np.uint8).copy()
    raw[:: len(raw) // 7] ^= harm == "flip"
    harmed = {"cut": raw[: len(raw) // 2 + 3], "noise": np.random.default_rng(0).permutation(raw)}
    path.write_bytes(harmed.get(harm, raw).tobytes())
    if harm == "delete":
        path.unlink()
    for _ in range(3):
        check(cached := nbgpu.cache(block, folder=folder, ram=0))
    assert row(cached, "disk")[0] == 20


def test_another_format_is_left_alone(folder):
    check(nbgpu.cache(block, folder=folder))
    (folder / "nbgpu-cache.json").write_text('{"version": 2}')
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.warns(NbgpuWarning, match="format 2"):
        check(nbgpu.cache(block, folder=folder), 30)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_what_needs_a_pickle_stays_in_ram(folder):
    cached = nbgpu.cache(lambda n: Fraction(1, n), folder=folder)
    with pytest.warns(NbgpuWarning, match="RAM alone") as caught:
        assert all(cached(n) == Fraction(1, n) for n in (1, 2, 1))
    assert (len(caught), row(cached, "RAM"), row(cached, "disk")) == (1, (1, 2), (0, 0))


def test_a_full_disk_costs_one_warning(folder):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            cached = nbgpu.cache(block, folder=folder)
            check(cached)
            check(cached)
        assert ["cannot write" in str(warning.message) for warning in caught] == [True]

    assert finished([FORK.Process(target=fill)]) == [0]
    check(cached := nbgpu.cache(block, folder=folder))
    assert row(cached, "disk") == (3, 20)


def test_a_folder_that_cannot_be_made(paths):
    with pytest.warns(NbgpuWarning, match="cannot write"):
        cached = nbgpu.cache(block, folder=Path(paths[0]) / "cache")
    check(cached)
    assert row(cached, "RAM") == (0, 20)


def test_killed_writers_lose_nothing_but_speed(folder):
    def fill():
        check(nbgpu.cache(block, folder=folder, disk="100MB"), 10**6)

    data = folder / "nbgpu-cache.data"
    for round in range(1, 5):
        writers = [FORK.Process(target=fill) for _ in range(2)]
        for writer in writers:
            writer.start()
        while not data.exists() or data.stat().st_size < round * 2e6:
            assert all(writer.is_alive() for writer in writers)
            time.sleep(0.001)
        for writer in writers:
            os.kill(writer.pid, signal.SIGKILL)
            writer.join()
    cached = nbgpu.cache(block, folder=folder, ram=0)
    check(cached, 400)
    assert row(cached, "disk")[0] > 180


def test_ranks_share_a_folder_and_its_budget(folder):
    def rank(number):
        dataset = Numbers(200, width=1000)
        sampler = DistributedSampler(dataset, 3, number)
        loader = nbgpu.cache(DataLoader(dataset, 8, sampler=sampler), folder=folder, disk="600kB")
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            assert torch.cat([x[:, -1] for x, _, _ in loader]).tolist() == list(sampler)

    assert finished([FORK.Process(target=rank, args=[number]) for number in range(3)]) == [0] * 3
    assert 590e3 < sum(path.stat().st_size for path in folder.iterdir()) < 600.1e3
    cached = nbgpu.cache(Numbers(200, width=1000), folder=folder)
    assert [item[1] for item in cached] == list(range(200))
    assert row(cached, "disk") == (144, 200)


def finished(processes):
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]
