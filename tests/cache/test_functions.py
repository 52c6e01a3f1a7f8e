"""Cached functions and methods: what comes back, and what counts as the same computation."""

import collections
import dataclasses
import enum
import functools
import gc
import multiprocessing
import os
import pickle
import random
import sqlite3
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import albumentations
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms, tv_tensors

import nbgpu
from nbgpu import NbgpuError
from nbgpu._batches import arrays_in, same
from nbgpu._errors import NbgpuWarning
from nbgpu._stores.cache.codec import Names
from nbgpu._stores.cache.memo import Job, fetch
from tests.cache.helpers import row

pytestmark = pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    wave: np.ndarray
    rate: int


class Colour(enum.Enum):
    RED = 1


def palette_image():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3)).quantize(5)
    image.info["transparency"] = 2
    return image


ITEMS = {
    "plain": lambda: [None, True, 2**80, -0.0, float("nan"), "é\ud800", b"\0", 1j, Path("a")],
    "containers": lambda: {1: (), ("a", 2): {3}, None: [[], {}], "size": torch.Size([2])},
    "scalars": lambda: (np.float32(1.5), np.int8(3), np.bool_(True), np.str_("a"), np.array(4)),
    "arrays": lambda: (
        np.arange(6000.0).reshape(60, 100).T[::-2],
        np.empty((0, 3)),
        np.ones(3, ">i2"),
    ),
    "dates and text": lambda: (np.array(["2020-01-01"], "M8[D]"), np.array(["ab", "c"])),
    "tensors": lambda: [torch.ones(2, dtype=torch.bfloat16), torch.tensor(True), torch.empty(0, 4)],
    "views": lambda: (
        torch.arange(9000.0).view(30, 100, 3).permute(2, 0, 1),
        torch.ones(1).expand(3),
    ),
    "boxes": lambda: tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYWH", canvas_size=(4, 5)),
    "images": lambda: (palette_image(), Image.new("I;16", (3, 2), 300), Image.new("1", (9, 2), 1)),
    "records": lambda: (Pair(1, np.ones(2)), Sample(np.ones(3), 8), SimpleNamespace(a=Colour.RED)),
    "mappings": lambda: (collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1])),
    "ragged": lambda: np.array([np.ones(2), "a", None], object),
    "table": lambda: (pd.Series({"a": 1, "b": "x"}), pd.DataFrame({"a": [1.0], "b": ["x"]})),
}


@pytest.mark.parametrize("name", ITEMS)
@pytest.mark.parametrize("tier", ["RAM", "disk"])
def test_items_come_back_as_they_were(name, tier, tmp_path):
    make = ITEMS[name]
    cached = nbgpu.cache(make, **({"folder": tmp_path, "ram": 0} if tier == "disk" else {}))
    for result in (cached(), cached()):
        assert same(result, make())
        assert repr(getattr(result, "__dict__", "")) == repr(getattr(make(), "__dict__", ""))
    assert row(cached, tier) == (1, 1)


def test_palettes_and_memory_order_are_kept():
    cached = nbgpu.cache(lambda: (palette_image(), ITEMS["views"]()[0]))
    _, (image, tensor) = cached(), cached()
    assert same(image.convert("RGBA"), palette_image().convert("RGBA"))
    assert tensor.stride() == ITEMS["views"]()[0].stride()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.recursive(
        st.one_of(st.none(), st.integers(), st.floats(), st.text(), st.binary())
        | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
        max_leaves=6,
    )
)
def test_any_nesting_is_an_argument_and_a_result(value):
    cached = nbgpu.cache(lambda x: x, ram="1MB")
    assert same([cached(value), cached(value)], [value, value])
    assert row(cached, "RAM") == (1, 1)


@pytest.mark.parametrize("size", [3, 100_000])
def test_results_are_safe_to_edit(size):
    own = np.ones(size), torch.ones(size)
    cached = nbgpu.cache(lambda: own)
    for _ in range(3):
        for array in arrays_in(cached()):
            assert (array == 1).all()
            array *= 7


def test_arguments_are_told_apart_and_spellings_are_not(log):
    @nbgpu.cache()
    def describe(value, scale=2):
        log.append(1)
        return repr(value), scale

    values = [1, 1.0, True, "1", b"1", (1,), [1], np.int64(1), np.ones(1), np.ones((1, 1)), None]
    values += [torch.ones(1), {"a": 1}, {"a": 2}, pd.Series([1]), pd.Series([2]), Pair(1, 2)]
    values += [Sample(np.ones(1), 1), Sample(np.ones(1), 2), slice(1), Colour.RED, np.dtype("f4")]
    values += [transforms.Resize(3), transforms.Resize(4), abs, max, torch.float16, torch.int8]
    for value in values * 2:
        assert describe(value) == describe(scale=2, value=value) == (repr(value), 2)
    assert len(log.entries()) == len(values)
    assert describe.__name__ == "describe"


CELL = """
import numpy as np, nbgpu
SIZE, calls = 2, []
class CFG:
    gain = 1
    epochs = 5
options, mean = {"shift": 0}, np.zeros(3)
def helper(x):
    return x
@nbgpu.cache
def load(n):
    global count
    calls.append(n)
    count += 1
    return helper(np.full(SIZE, n * CFG.gain + options["shift"] + mean[1]))
count = 0
"""


@pytest.mark.parametrize(
    "change",
    ["SIZE = 3", "CFG.gain = 2", "options['shift'] = 1", "mean[1] = 4", "def helper(x): return -x"],
)
def test_a_later_cell_that_changes_a_setting_is_followed(change):
    names = {"__name__": "__main__"}
    exec(CELL, names)
    first = names["load"](1)
    exec("CFG.epochs = 9; calls.clear(); load(1)", names)
    assert names["count"] == 1
    exec(change, names)
    assert same(names["load"](1), names["load"].__wrapped__(1))
    assert not same(names["load"](1), first)


def test_a_changed_deleted_or_new_file_is_noticed(tmp_path):
    cached = nbgpu.cache(lambda path: path.read_text() if path.exists() else "none")
    path = tmp_path / "a.txt"
    assert cached(path) == "none"
    for number, text in enumerate(["one", "two"]):
        path.write_text(text)
        os.utime(path, (number, number))
        assert cached(path) == cached(path) == text
    path.unlink()
    assert cached(path) == "none"


def make_class(log, **options):
    class Fold(Dataset):
        def __init__(self, rows, size):
            self.rows, self.size, self.reads = rows, size, 0
            self.transform = transforms.RandomErasing(p=len(rows) / 100)

        @property
        def shape(self):
            return (self.size,)

        def fill(self, n):
            return np.full(self.shape, n)

        @nbgpu.cache(**options)
        def load(self, n):
            self.reads += 1
            log.append(n)
            return self.fill(n)

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.load(self.rows[index])

    return Fold


@pytest.mark.parametrize("workers", [0, 2])
def test_a_method_is_shared_by_the_instances_that_compute_the_same(log, workers):
    fold = make_class(log)

    def read(dataset):
        return [batch.tolist() for batch in DataLoader(dataset, None, num_workers=workers)]

    assert read(fold([1, 2], 2)) == [[1, 1], [2, 2]]
    assert read(fold([2, 3, 1], 2)) == [[2, 2], [3, 3], [1, 1]]
    assert sorted(log.entries()) == ["1", "2", "3"]
    other = fold([1], 3)
    assert read(other) == [[1, 1, 1]]
    other.size = 1
    assert read(other) == [[1]]

    class Negative(fold):
        def fill(self, n):
            return -super().fill(n)

    assert read(Negative([1], 2)) == [[-1, -1]]
    assert "Fold.load" in repr(other.load)


def test_a_method_does_not_keep_its_instance_alive(log):
    fold = make_class(log)
    dataset = fold([1], 2)
    dataset[0]
    alive = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("key", ["v1", lambda self, n: n])
def test_key_overrides_the_instance(log, key):
    fold = make_class(log, key=key)
    assert fold([1], 2)[0].tolist() == fold([1], 3)[0].tolist() == [1, 1]
    assert fold([2], 3)[0].tolist() == [2, 2, 2]


def test_other_kinds_of_callable():
    class Scale:
        factor = 2

        def __call__(self, n):
            return n * self.factor

        def plain(self, n):
            return n + self.factor

        @nbgpu.cache
        @staticmethod
        def static(n):
            return -n

        @classmethod
        @nbgpu.cache
        def of_class(cls, n):
            return n * cls.factor

        @nbgpu.cache
        @torch.no_grad()
        def decorated(self, n):
            return n - self.factor

    scale = Scale()
    called, bound = nbgpu.cache(scale), nbgpu.cache(scale.plain)
    partial = nbgpu.cache(functools.partial(Scale.plain, scale))
    for Scale.factor in (2, 2, 5):
        factor = Scale.factor
        assert (called(3), bound(3), partial(3)) == (3 * factor, 3 + factor, 3 + factor)
        assert (scale.static(3), scale.of_class(3)) == (-3, 3 * factor)
        assert scale.decorated(3) == 3 - factor
    assert row(called, "RAM") == row(bound, "RAM") == row(Scale.decorated, "RAM") == (1, 2)


def test_a_model_that_is_trained_on_is_followed():
    model = torch.nn.Linear(2, 1)
    features = nbgpu.cache(lambda n: model(torch.full((2,), float(n))).detach())
    for _ in range(2):
        assert same([features(1), features(1)], [model(torch.ones(2)).detach()] * 2)
        with torch.no_grad():
            model.weight += 1
    assert row(features, "RAM") == (2, 2)


OWN = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda n: n + (random.random() < 0.001),
        lambda n: n + np.random.rand(),
        lambda n: transforms.RandomHorizontalFlip()(torch.ones(1, 2, 2)),
        lambda n: n + OWN.integers(1000) // 999,
        lambda n: n + np.random.default_rng().integers(1000),
        lambda n: n + np.random.RandomState().rand(),
        lambda n, seed=None: n + np.random.default_rng(seed).random(),
        lambda n, seed=None: n + random.Random(seed).random(),
    ],
)
def test_a_random_function_is_refused(draw):
    cached = nbgpu.cache(draw)
    for _ in range(2):
        with pytest.raises(NbgpuError, match="give different results"):
            cached(1)


def test_fixed_and_random_albumentations():
    fixed = albumentations.Compose([albumentations.Resize(4, 4)])
    flips = albumentations.Compose([albumentations.HorizontalFlip(p=0.001)])
    resize = nbgpu.cache(lambda n: fixed(image=np.full((8 + n, 8), n, np.uint8))["image"])
    assert [resize(n)[0, 0] for n in (1, 2, 1, 2)] == [1, 2, 1, 2]
    assert row(resize, "RAM") == (2, 2)
    with pytest.raises(NbgpuError, match="give different results"):
        nbgpu.cache(lambda n: flips(image=np.eye(n, dtype=np.uint8)))(4)
    with pytest.raises(NbgpuError, match="give different results"):
        nbgpu.cache(lambda n: albumentations.GaussNoise(p=1)(image=np.eye(n, dtype=np.uint8)))(8)


def test_seeded_noise_is_fixed(log):
    @nbgpu.cache
    def noise(n):
        log.append(n)
        return np.random.default_rng(n).random(3) + np.random.RandomState(n).rand()

    assert same(noise(1), noise(1))
    assert log.entries() == ["1"]


def test_threads_may_fill_while_the_loop_draws():
    entered, drawn = threading.Event(), threading.Event()

    @nbgpu.cache
    def slow(n):
        entered.set()
        drawn.wait()
        return np.full(5000, n)

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(slow, [*range(40)] * 3)
        entered.wait()
        torch.rand(1)
        drawn.set()
        assert [result[-1] for result in results] == [*range(40)] * 3
    assert row(slow, "RAM")[1] == 40


def test_errors_pass_through_and_are_not_kept(tmp_path):
    cached = nbgpu.cache(lambda name: np.load(tmp_path / name))
    with pytest.raises(FileNotFoundError):
        cached("a.npy")
    np.save(tmp_path / "a.npy", [1])
    assert cached("a.npy") == [1]


def test_what_cannot_be_kept_or_compared_costs_one_warning():
    cached = nbgpu.cache(lambda n: (i for i in range(n)))
    with pytest.warns(NbgpuWarning, match="computed each time") as caught:
        assert [list(cached(2)) for _ in range(3)] == [[0, 1]] * 3
    assert len(caught) == 1
    database = sqlite3.connect(":memory:")
    query = nbgpu.cache(lambda n: database.execute("select ?", [n]).fetchone())
    with pytest.warns(NbgpuWarning, match="Connection.*key="):
        assert [query(1), query(1)] == [(1,), (1,)]
    assert row(query, "RAM") == (1, 1)
    with pytest.raises(NbgpuError, match="key="):
        nbgpu.cache(lambda connection: 1)(database)


def test_a_shared_value_is_a_setting():
    size = multiprocessing.Value("i", 1)
    cached = nbgpu.cache(lambda: np.ones(size.value))
    assert len(cached()) == 1
    size.value = 2
    assert len(cached()) == 2


@nbgpu.cache
def square(n):
    return n * n


def test_pickling():
    assert pickle.loads(pickle.dumps(square)) is square
    assert pickle.loads(pickle.dumps(nbgpu.cache(abs)))(-2) == 2


@pytest.mark.parametrize("rows", [slice(3, 7), slice(-2, None), slice(5, 5), slice(0, 9, 2)])
def test_rows_of_a_large_array(rows, tmp_path):
    whole = np.arange(400_000).reshape(40, -1)
    for options in ({}, {"folder": tmp_path, "ram": 0}):
        tiers = nbgpu.cache(abs, **options)._tiers
        job = Job(lambda: whole, [b"whole"], Names([]), [], rows=rows)
        assert same([fetch(tiers, job)[0] for _ in range(2)], [whole[rows]] * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ram": "lots"}, "not a size"),
        ({"ram": -1}, "not a size"),
        ({"ram": 0.5}, "not a size"),
        ({"ram": True}, "not a size"),
        ({"disk": "1GB"}, "folder="),
        ({"folder": 3}, "not a path"),
        ({"folder": __file__}, "is a file"),
        ({"gpu": "1GB"}, "for loaders"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(NbgpuError, match=message):
        nbgpu.cache(abs, **options)


@pytest.mark.parametrize("source", [3, "data", Dataset, iter([1]), lambda: (yield)])
def test_bad_sources(source):
    with pytest.raises(NbgpuError):
        nbgpu.cache(source)
