"""What the verdict offers beside its fix: `shrink=`, and `preload` for a stream."""

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T

from nbgpu._record.recording import Tally
from nbgpu._record.tried import Tried
from tests.explain.test_prescription import GB, fix_of, starved
from tests.feed.helpers import Items
from tests.trial.parts import read, watched

OFFER = "nbgpu.preload(train_dl, shrink=256)"


def tried(full, small=(), **shared):
    common = {"on_gpu": True, "is_random": True} | shared
    return [
        Tried(0, "preload", **common | {"nbytes": GB, "useful_shrink": 256} | dict(full)),
        Tried(0, "preload", **common | {"nbytes": GB / 10, "shrink": 256} | dict(small)),
    ]


@pytest.mark.parametrize(
    ("trials", "fix", "is_offered"),
    [
        (tried({"nbytes": 900 * GB}), "tune", True),
        (tried({"batch_seconds": 0.03}), "preload", True),
        (tried({}), "preload", False),
        (tried({"nbytes": 900 * GB}, {"nbytes": 90 * GB}), "tune", False),
        (tried({"nbytes": 900 * GB}, {"refusal": "Boxes."}), "tune", False),
    ],
    ids=["too large", "slow", "no gain", "still too large", "refused"],
)
def test_shrinking_is_offered_in_words_where_it_fits_and_gains_more(trials, fix, is_offered):
    top = starved(tried=trials)
    assert fix_of(top) == fix
    assert "shrink" not in top.fix
    assert (OFFER in top.advice) == is_offered
    assert ("in about 100 MB" in top.advice and "changes pixels" in top.advice) == is_offered


@pytest.mark.parametrize(
    ("crop", "is_offered"), [(T.RandomResizedCrop, True), (T.RandomCrop, False)]
)
def test_a_trial_finds_the_size_unless_the_crop_would_show_other_things(crop, is_offered):
    steps = T.Compose([crop(28), T.ToTensor()])

    def photo(index):
        read(index)
        return steps(Image.fromarray(np.full((300, 400, 3), index % 256, np.uint8))), 0

    run = watched(DataLoader(Items(photo, 10**6), 8), seconds=0.8)
    sizes = {each.shrink: each.nbytes for each in run._read().tried if each.fix == "preload"}
    assert sizes == pytest.approx({None: 360e9} | ({32: 4.13e9} if is_offered else {}), rel=0.05)


@pytest.mark.parametrize(
    ("changes", "is_offered"),
    [({}, True), ({"gigabytes": 640}, False), ({"loader": {"random": True}}, False)],
)
def test_a_stream_that_is_read_again_and_may_fit_is_told_of_preload(changes, is_offered):
    twice = {"streamed": True, "training": Tally(2, 1000, 64_000, wait=80, fetch=80, step=20)}
    top = starved(**changes | {"loader": twice | changes.get("loader", {})})
    assert "preload" not in top.fix
    assert ("If the stream ends" in top.advice) == is_offered
