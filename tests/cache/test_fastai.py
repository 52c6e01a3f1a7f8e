"""Cached fastai DataLoaders, with a real Learner."""

import pickle

import pytest
import torch
from fastai.vision import all as fv

import nbgpu
from nbgpu._batches import same
from tests.cache.helpers import row, write_images
from tests.feed.helpers import epochs

pytestmark = pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning")
STEPS = {
    "fixed": lambda: fv.Resize(12, method="squish"),
    "crop": lambda: fv.Resize(12),
    "random": lambda: fv.RandomResizedCrop(12),
}


@pytest.fixture
def make(tmp_path):
    for split, count in (("train", 8), ("valid", 4)):
        for label in "ab":
            write_images(tmp_path / "data" / split / label, count)

    def dls(steps="random", workers=0):
        fv.set_seed(0)
        return fv.ImageDataLoaders.from_folder(
            tmp_path / "data",
            item_tfms=STEPS[steps](),
            batch_tfms=fv.Flip(),
            bs=4,
            num_workers=workers,
            device="cpu",
        )

    return dls


def passes(dls):
    return [epochs(dl, 1) for _ in range(3) for dl in dls.loaders]


@pytest.mark.parametrize(("steps", "workers"), [*((name, 0) for name in STEPS), ("random", 2)])
def test_the_same_batches(make, steps, workers):
    cached = nbgpu.cache(make(steps, workers))
    assert isinstance(cached, fv.DataLoaders)
    assert same(passes(cached), passes(make(steps, workers)))
    assert row(cached.train, "RAM") == (48, 24)
    assert "48 hits in 72 reads" in repr(cached)
    assert nbgpu.cache(cached) is cached
    cached.release()
    assert row(cached.train, "RAM") == (0, 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_gpu_tier(make, workers):
    cached = nbgpu.cache(make("fixed", workers), gpu=10 * 440)
    assert same(passes(cached), passes(make("fixed", workers)))
    assert row(cached.train, "GPU") == (20, 10)
    assert row(cached.train, "RAM") == (28, 14)


def test_the_gpu_tier_follows_the_loaders_to_another_device(make):
    cached = nbgpu.cache(make("fixed"), gpu="1MB").valid
    cached.after_batch = fv.Pipeline()  # a flip reads values, which this device lacks
    cached.to("meta")
    assert {field.device.type for batch in cached for field in batch} == {"meta"}


def test_new_loaders_find_the_folder(make, tmp_path):
    passes(nbgpu.cache(make(), folder=tmp_path / "cache"))
    again = nbgpu.cache(make(), folder=tmp_path / "cache")
    assert same(passes(again), passes(make()))
    assert "72 hits in 72 reads" in repr(again.train)


@pytest.mark.parametrize("outer", ["prefetch", "preload"])
@pytest.mark.usefixtures("few_rereads")
def test_it_composes_in_either_order(make, outer):
    fix = getattr(nbgpu, outer)
    expected = passes(fix(make("crop")))
    assert same(passes(fix(nbgpu.cache(make("crop")))), expected)
    assert same(passes(nbgpu.cache(fix(make("crop")))), expected)


def test_a_learner_trains_predicts_and_exports_the_same(make, tmp_path):
    def work(dls):
        fv.set_seed(1)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 12 * 12, 2))
        learn = fv.Learner(dls, model, path=tmp_path)
        with learn.no_bar(), learn.no_logging():
            learn.fit(2)
            dls.show_batch(max_n=1)
            test = dls.test_dl(dls.train.items[:3])
            results = learn.get_preds()[0], learn.get_preds(dl=test)[0], learn.tta(n=2)[0]
            learn.export()
            return results, learn.predict(dls.valid.items[0])[2]

    cached = nbgpu.cache(make())
    expected = work(make())
    assert same(work(cached), expected)
    assert b"nbgpu._" not in (tmp_path / "export.pkl").read_bytes()
    assert b"nbgpu._" not in pickle.dumps(cached)
    assert row(cached.train, "RAM")[1] == 24
