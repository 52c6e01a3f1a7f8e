"""No fix silently changes training, and the oracle would notice one that did."""

import copy
import random
from collections import Counter
from dataclasses import replace

import pytest
from torch.utils.data import DataLoader

from nbgpu import NbgpuError
from tests.differential import world
from tests.differential.cases import Case, Change, generate
from tests.differential.trial import judge

CASES = 150
MOST_REFUSED = 0.1  # of the cases that hide nothing


@pytest.fixture(scope="module", autouse=True)
def libraries():
    world.import_libraries()


def test_generated_cases_train_the_same_or_are_refused():
    verdicts = [judge(generate(number)) for number in range(CASES)]
    wrong = [str(verdict) for verdict in verdicts if verdict.kind == "wrong"]
    assert not wrong, "\n".join(["See python -m tests.differential --case N", *wrong])
    kinds = Counter(verdict.kind for verdict in verdicts if not verdict.case.is_planted)
    assert kinds["refused"] <= MOST_REFUSED * kinds.total()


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
