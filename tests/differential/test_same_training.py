"""No fix silently changes training, and the oracle would notice one that did."""

import copy
import random
from collections import Counter
from dataclasses import replace

import pytest
from torch.utils.data import DataLoader, Subset

from nbgpu import NbgpuError
from tests.differential import pictures, world
from tests.differential.cases import Case, Change, generate
from tests.differential.trial import judge

CASES = 200
MOST_REFUSED = 0.1  # of the cases that hide nothing


@pytest.fixture(scope="module", autouse=True)
def libraries():
    world.import_libraries()


@pytest.fixture(scope="module")
def verdicts():
    return [judge(generate(number)) for number in range(CASES)]


def test_generated_cases_train_the_same_or_are_refused(verdicts):
    wrong = [str(verdict) for verdict in verdicts if verdict.kind == "wrong"]
    assert not wrong, "\n".join(["See python -m tests.differential --case N", *wrong])
    kinds = Counter(verdict.kind for verdict in verdicts if not verdict.case.is_planted)
    assert kinds["refused"] <= MOST_REFUSED * kinds.total()


def _with_effect(library, view):
    return lambda case: case.library == library and case.effect and case.view_name == view


# Each is a path that an epoch must have taken, if any, and what the case must be like.
QUICK_PATHS = {
    **{
        f"{view} steps of {library}": ("batched steps", _with_effect(library, view))
        for library in pictures.LIBRARIES
        for view in ("pinned", "free")
    },
    "timm": ("batched steps", lambda case: case.effect in pictures.TIMM),
    "choices": ("batched steps", lambda case: case.steps == "choices"),
    "v2 masks": ("batched steps", lambda case: case.mask and case.library == "v2"),
    "array masks": ("batched steps", lambda case: case.mask and case.library == "albumentations"),
    "NumPy afterwards": ("batched steps", lambda case: case.after == "numpy"),
    "torch afterwards": ("batched steps", lambda case: case.after == "torch"),
    "cache": ("batched steps", lambda case: case.fixes == ("cache(gpu)",)),
    "prefetch": ("batched steps", lambda case: case.fixes == ("prefetch",)),
    "photos": ("photos", lambda case: case.sizes_differ),
    "photos with masks": ("photos", lambda case: case.mask),
    "windows": ("windows", lambda case: case.changes),
    "tokens": ("padding", lambda case: case.store == "tokens"),
    "Hugging Face tokens": ("padding", lambda case: case.store == "Hugging Face tokens"),
    "not batched": (None, lambda case: case.batch_augment is False),
    "shrink": (None, lambda case: case.shrink),
    "shrink with masks": (None, lambda case: case.shrink and case.mask),
    "stream": (None, lambda case: case.wrapper == "Stream" and case.changes),
}


@pytest.mark.parametrize("name", QUICK_PATHS)
def test_some_case_takes_each_quick_path(verdicts, name):
    path, suits = QUICK_PATHS[name]
    cases = [v.case for v in verdicts if v.kind == "same" and (path is None or path in v.paths)]
    if path in ("batched steps", "photos"):  # unless they are insisted on, a timing decides
        cases = [case for case in cases if case.batch_augment is True]
    assert any(map(suits, cases))


class Repeated:
    """Stands in for `echo`, and reads each repeat anew."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (batch for _ in range(world.PASSES) for batch in self.loader)


def fake(change):
    """A fix that serves `change(dataset)` as the loader would have served the dataset."""

    def fix(name, loader, case, folder):
        made = DataLoader(change(loader.dataset), batch_sampler=loader.batch_sampler)
        return Repeated(made) if name == "echo" else made

    return fix


def frozen(dataset):
    state = random.getstate()
    items = [copy.deepcopy(dataset[index]) for index in range(len(dataset))]
    random.setstate(state)
    return items


# The first is compared bit for bit. The second may get other draws, and another order.
strict_and_loose = pytest.mark.parametrize("fix", ["cache", "echo"])


@strict_and_loose
def test_a_faithful_fix_passes(fix):
    case = Case(0, draw="random", hidden="urandom", library="v1", steps="batched", fixes=(fix,))
    case = replace(case, pipeline_home="attribute", changes=(Change("flip p", 1, 1),))
    assert judge(case, fake(lambda dataset: dataset)).kind == "same"


@strict_and_loose
@pytest.mark.parametrize(
    ("change", "field"),
    [("one label", "label"), ("one row", "x"), ("crop size", "structure"), ("flip p", "flip")],
)
def test_a_stale_fix_is_caught(fix, change, field):
    case = Case(0, library="v1", steps="batched", pipeline_home="attribute", fixes=(fix,))
    verdict = judge(replace(case, changes=(Change(change, 1, 1),)), fake(copy.deepcopy))
    assert verdict.kind == "wrong"
    assert verdict.reason.startswith(f"epoch 1: {field} of item")


@strict_and_loose
@pytest.mark.parametrize(
    "randomness",
    [
        {"draw": "random"},
        {"hidden": "urandom"},
        {"hidden": "epoch counter"},
        {"library": "v1", "steps": "batched", "pipeline_home": "attribute"},
    ],
    ids=["draw", "urandom", "counter", "crop"],
)
def test_a_frozen_fix_is_caught(fix, randomness):
    verdict = judge(Case(0, fixes=(fix,), **randomness), fake(frozen))
    assert verdict.kind == "wrong"
    assert verdict.reason.startswith("epoch")  # by its batches


@pytest.mark.parametrize(
    ("spoil", "field"),
    [
        (lambda item: (*item[:4], item[4].flip(-1), *item[5:]), "alignment"),
        (lambda item: (*item[:5], item[5] + 0.1, item[6]), "pinned"),
    ],
    ids=["mask", "colour"],
)
def test_wrong_pixels_are_caught_under_other_draws(spoil, field):
    class Spoilt(Subset):
        __getitems__ = None

        def __getitem__(self, index):
            return spoil(self.dataset[index])

    case = Case(0, library="v2", steps="batched", pipeline_home="attribute", fixes=("preload",))
    case = replace(case, mask=True, effect=pictures.PINNED["v2"][0])
    verdict = judge(case, fake(lambda dataset: Spoilt(dataset, range(len(dataset)))))
    assert verdict.reason.startswith(f"epoch 0: {field} of item")


@pytest.mark.parametrize(
    ("part", "path"),
    [({"harmless": "log"}, "base.log.0"), ({"hidden": "itertools"}, "base.ticks")],
)
def test_a_fix_that_leaves_a_trace_is_caught(part, path):
    def probing(dataset):
        dataset[0]
        return dataset

    verdict = judge(Case(0, fixes=("cache",), **part), fake(probing))
    assert verdict.reason == f"fixing altered {path}"


def test_a_refusal_of_harmless_state_is_wrong():
    def fussy(dataset):
        if hasattr(dataset, "reads"):
            raise NbgpuError("It counts its reads.")
        return dataset

    assert judge(Case(0, harmless="counter", fixes=("cache",)), fake(fussy)).kind == "wrong"
