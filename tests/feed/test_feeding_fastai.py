"""`prefetch`, `echo` and `tune` on fastai's DataLoaders."""

import pickle
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.core import TfmdDL
from fastai.tabular.all import TabularDataLoaders, tabular_learner
from fastai.vision.all import (
    Brightness,
    ClassificationInterpretation,
    DataLoaders,
    ImageDataLoaders,
    Learner,
    Normalize,
    RandomResizedCrop,
    TensorImage,
    Transform,
    load_learner,
)
from torch import nn

import nbgpu
from nbgpu._fixes.tune import tuned
from nbgpu._fixes.tuning.trials import Trials
from tests.feed.helpers import Items, assert_same, seed, write_pictures
from tests.feed.leaks import assert_stopped, running

# In one mark, whose last filter wins: the second warning hangs on how busy the machine is.
pytestmark = pytest.mark.filterwarnings(
    "error::nbgpu._errors.NbgpuWarning", "ignore:.*take longer than its loading"
)
echo = partial(nbgpu.echo, passes=3)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("pictures"), 30)


@pytest.fixture
def make(paths):
    def make(**options):
        seed(0)
        options = {"valid_pct": 0.2, "seed": 0, "bs": 4, "num_workers": 0, **options}
        return ImageDataLoaders.from_folder(paths[0].parents[1], device="cpu", **options)

    return make


def fitted(dls):
    seed(1)
    learn = Learner(dls, nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(432, 2)))
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(2)
    return learn


def images(dl):
    return Counter(x.numpy().tobytes() for xs, _ in dl for x in xs)


@pytest.mark.parametrize("workers", [0, 2])
def test_prefetch_trains_to_the_same_weights(make, workers):
    options, before = {"num_workers": workers, "batch_tfms": Brightness()}, running()
    ours, theirs = nbgpu.prefetch(make(**options)), make(**options)
    assert_same(*((seed(2), dls.one_batch()) for dls in (ours, theirs)))
    assert_same(*(dict(fitted(dls).model.state_dict()) for dls in (ours, theirs)))
    assert type(next(iter(ours.train))[0]) is TensorImage
    assert_stopped(before)


@pytest.mark.parametrize(
    "fix",
    [
        nbgpu.prefetch,
        echo,
        partial(nbgpu.tune, seconds=0.3),
        lambda dls: nbgpu.prefetch(echo(dls)),
        lambda dls: nbgpu.prefetch(echo(nbgpu.preload(dls))),
        lambda dls: nbgpu.preload(echo(dls)),
        lambda dls: nbgpu.prefetch(echo(nbgpu.cache(dls))),
        lambda dls: nbgpu.cache(echo(nbgpu.prefetch(dls))),
    ],
)
def test_a_learner_does_everything_with_the_result(make, paths, tmp_path, fix):
    plain = make()
    dls = fix(plain)
    assert isinstance(dls, type(plain))
    learn = fitted(dls)
    assert learn.recorder.losses[-1] > 0
    assert len(learn.recorder.losses) == 2 * len(dls.train) == 2 * len(list(dls.train))
    assert len(plain.train) == len(list(plain.train)) == 6
    reference = Learner(plain, learn.model)
    for options in ({}, {"ds_idx": 0}):
        assert_same(learn.get_preds(**options), reference.get_preds(**options))
    assert learn.validate(0)[0] == pytest.approx(reference.validate(0)[0], rel=1e-5)
    assert len(learn.get_preds(dl=dls.train)[0]) == 24
    assert len(learn.get_preds(dl=dls.test_dl(paths[:5]))[0]) == 5
    assert ClassificationInterpretation.from_learner(learn).confusion_matrix().sum() == 6
    assert len(dls.show_batch(show=False)[2]) == 4
    learn.export(tmp_path / "model.pkl")
    assert b"nbgpu" not in (tmp_path / "model.pkl").read_bytes()
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner(tmp_path / "model.pkl")
    assert_same(loaded.predict(paths[0]), learn.predict(paths[0]))


def test_echo_repeats_training_and_never_validation(make):
    plain = make()
    dls = echo(echo(plain))
    assert (len(dls.train), len(dls.valid)) == (18, 2)
    assert images(dls.train) == dict.fromkeys(images(plain.train), 3)
    assert_same(list(dls.valid), list(plain.valid))
    assert len(list(dls.train.new(bs=8))) == 9
    assert len(list(nbgpu.preload(dls).train)) == 18


@pytest.mark.parametrize(("workers", "caches"), [(0, False), (2, False), (0, True)])
@pytest.mark.parametrize(
    "options", [{"batch_tfms": Brightness(p=1)}, {"item_tfms": RandomResizedCrop(8, min_scale=0.2)}]
)
def test_echo_augments_afresh(make, options, workers, caches):
    dls = make(num_workers=workers, **options)
    dls = echo(nbgpu.cache(dls) if caches else dls)
    assert len(images(dls.train)) > 66  # of 72; a small crop can come up twice


def test_a_table():
    x = np.arange(60.0)
    frame = pd.DataFrame({"x": x, "c": x % 3, "y": (x > 30).astype(str)})
    plain = TabularDataLoaders.from_df(
        frame, cont_names=["x"], y_names="y", valid_idx=range(12), bs=8, device="cpu"
    )
    dls = nbgpu.prefetch(echo(nbgpu.tune(plain, seconds=0.3)))
    served = Counter(torch.cat([batch[1] for batch in dls.train]).flatten().tolist())
    assert served.total() == 3 * 48  # fastai may draw a table's rows with replacement
    assert all(count % 3 == 0 for count in served.values())
    learn = tabular_learner(dls, layers=[4])
    learn.fit(1)
    assert len(learn.get_preds()[0]) == 12


def test_batch_transform_is_part_of_the_pipeline(make):
    def flat(batch):
        return batch[0].flatten(1), *batch[1:]

    dls = nbgpu.prefetch(nbgpu.prefetch(make(), batch_transform=flat), batch_transform=flat)
    assert [next(iter(dl))[0].shape for dl in dls] == [(4, 432)] * 2
    dls = nbgpu.preload(dls, batch_transform=lambda batch: (batch[0][:2], batch[1][:2]))
    assert dls.one_batch()[0].shape == (2, 432)


def test_tune_sets_the_workers_and_leaves_the_order(make, monkeypatch):
    monkeypatch.setattr(Trials, "epoch_seconds", lambda _, s, __: 1 + abs(s.num_workers - 2))
    plain = make()
    dls = tuned(echo(plain), 10)
    assert [dl.fake_l.num_workers for dl in (*dls, plain.train)] == [2, 2, 0]
    assert (len(dls.train), dls.train.new().fake_l.num_workers) == (18, 2)
    assert_same(list(tuned(make(), 10).train), list(make().train))


@pytest.mark.parametrize("fix", [nbgpu.prefetch, partial(nbgpu.preload, freeze=True)])
def test_a_fix_on_another_device_leaves_the_original_where_it_is(make, fix):
    dls = make(batch_tfms=Normalize.from_stats([0.5] * 3, [0.2] * 3, cuda=False))
    before = list(dls.valid)
    assert all(x.is_meta for x, _ in fix(dls, device="meta").valid)
    assert_same(list(dls.valid), before)


class OnGpu(Transform):
    """Like `Normalize`, it keeps a tensor on the device."""

    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(3, device="meta")


@pytest.mark.parametrize("first", [lambda dls: dls, nbgpu.cache, nbgpu.preload])
def test_batch_transforms_on_the_gpu_do_not_rule_workers_out(make, monkeypatch, first):
    monkeypatch.setattr(Trials, "epoch_seconds", lambda _, s, __: 1 + abs(s.num_workers - 2))
    dls = first(make(item_tfms=RandomResizedCrop(8), batch_tfms=OnGpu()))
    assert tuned(dls, 10).train.fake_l.num_workers == 2


def test_nor_do_they_keep_echo_from_augmenting_afresh(make):
    dls = make(item_tfms=RandomResizedCrop(8, min_scale=0.2), batch_tfms=OnGpu())
    assert len(images(echo(dls).train)) > 66


@pytest.mark.parametrize("outer", [nbgpu.prefetch, nbgpu.preload, echo])
def test_a_fix_on_a_cached_loader_is_saved_as_an_ordinary_one(make, outer):
    dl = outer(nbgpu.cache(make())).train
    saved = pickle.dumps(dl)
    assert b"nbgpu._" not in saved
    assert len(list(pickle.loads(saved))) == 6


def test_echo_leaves_a_torch_loader_for_validation_as_it_is(make):
    valid = torch.utils.data.DataLoader(range(4))
    assert echo(DataLoaders(make().train, valid)).valid is valid


def test_tunes_step_gets_finished_batches(make):
    seen = set()
    nbgpu.tune(make(), step=lambda batch: seen.add((type(batch[0]), batch[0].dtype)), seconds=0.1)
    assert seen == {(TensorImage, torch.float32)}


def test_a_watch_counts_each_batch_once(make):
    dls = nbgpu.prefetch(make())
    with nbgpu.watch(show=False) as run:
        fitted(dls)
    assert (run.steps, run.samples) == (12, 48)


def test_a_loader_with_its_own_iteration_is_refused():
    class Mine(TfmdDL):
        def __iter__(self):
            yield from super().__iter__()

    with pytest.raises(nbgpu.NbgpuError, match="__iter__ of its own"):
        nbgpu.prefetch(DataLoaders(Mine(Items(int))))
