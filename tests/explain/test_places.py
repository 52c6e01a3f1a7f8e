"""Wherever a notebook keeps its loader, the cell that `%gpu fix` writes takes effect."""

import pytest

from tests.kernel import kernel_with_nbgpu

SETUP = """\
import time, torch
from torch.utils.data import DataLoader, Dataset
from nbgpu import _one_off

training_reads = []

class Slow(Dataset):
    def __len__(self):
        return 12
    def __getitem__(self, index):
        time.sleep(0.005)  # in a trial too, or it could seem to have warmed up
        if not _one_off.state.active:
            training_reads.append(index)
            time.sleep(0.01)
        return torch.ones(2) * index

def fit(loader):
    for _ in range(3):
        list(loader)

class Shard(DataLoader):  # as Accelerate's
    def __iter__(self):
        yield from super().__iter__()

class Trainer:  # as Hugging Face's
    def __init__(self, train_dataset):
        self.train_dataset = train_dataset
    def train(self):
        fit(eval("Shard(self.train_dataset)"))

SETUP = {*globals(), "SETUP"}"""

# The cell before, the watched cell, and a part of the cell that is written.
CASES = {
    "inline": ("", "fit(DataLoader(\n    Slow()))", "fit(nbgpu.preload(DataLoader(\n    Slow())))"),
    "returned by a method": (
        "class Data:\n    def train_dataloader(self):\n        return DataLoader(Slow())",
        "fit(Data().train_dataloader())",
        "return nbgpu.preload(DataLoader(Slow()))",
    ),
    "assigned by a method": (
        "class Data:\n    def setup(self):\n        self.dl = DataLoader(Slow())",
        "data = Data()\ndata.setup()\nfit(data.dl)",
        "\n        self.dl = nbgpu.preload(self.dl)",
    ),
    "built by a trainer": (
        "rows = Slow()\ntrainer = Trainer(rows)",
        "trainer.train()",
        'rows = nbgpu.preload(rows, device="cpu")\ntrainer.train_dataset = rows',
    ),
    "built for every pass": (
        "rows = Slow()",
        "for _ in range(3):\n    dl = DataLoader(rows)\n    list(dl)",
        'rows = nbgpu.preload(rows, device="cpu")',
    ),
    "picked by phase": (
        "train_dl = DataLoader(Slow())\ndls = {'train': train_dl}",
        "for phase in ['train'] * 3:\n    dl = dls[phase]\n    list(dl)",
        "train_dl = nbgpu.preload(train_dl)\ndls['train'] = train_dl",
    ),
    "in a timed cell": (
        "",
        "%%time\n\ndl = DataLoader(Slow())\nfit(dl)",
        "Slow())\ndl = nbgpu.preload(dl)\n",
    ),
    "in a branch": (
        "",
        "if True:\n    dl = DataLoader(Slow())\nelse:\n    dl = None\nfit(dl)",
        "Slow())\n    dl = nbgpu.preload(dl)\nelse",
    ),
    "in a frozen dataclass": (
        "import dataclasses\n"
        "data = dataclasses.make_dataclass('Data', ['dl'], frozen=True)(DataLoader(Slow()))",
        "fit(data.dl)",
        "object.__setattr__(data, 'dl', nbgpu.preload(data.dl))",
    ),
    "one from before and one in the cell": (
        "early = DataLoader(Slow())",
        "!true\nlate = DataLoader(Slow())\nfor dl in (early, late, late): list(dl)",
        "%%gpu\nearly = nbgpu.preload(early)\n\n\n!true\n",
    ),
    "filled in by a loop": (
        "",
        "dls = {}\nfor part in 'a':\n    dls[part] = DataLoader(Slow())\nfit(dls['a'])",
        "Slow())\ndls['a'] = nbgpu.preload(dls['a'])\n",
    ),
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with kernel_with_nbgpu(tmp_path_factory.mktemp("places"), SETUP) as kernel:
        yield kernel


@pytest.mark.parametrize(("before", "watched", "expected"), CASES.values(), ids=CASES)
def test_the_written_cell_takes_effect(kernel, before, watched, expected):
    kernel.run("for _ in {*globals()} - SETUP: globals().pop(_)")
    kernel.run(before)
    kernel.run(f"%%gpu\n{watched};")
    cell = kernel.run("%gpu fix").next_input
    assert expected in cell
    assert kernel.run("len(training_reads) >= 36").value == "True"
    kernel.run("training_reads.clear()")
    kernel.run(cell)
    if not cell.startswith("%%gpu"):
        kernel.run(f"%%gpu\n{watched};")
    assert kernel.run("nbgpu.runs[-1].steps").value == "36"
    assert kernel.run("training_reads").value == "[]"


def test_a_peek_at_a_batch_does_not_hide_the_run(kernel):
    kernel.run("loader = DataLoader(Slow())")
    kernel.run("%%gpu\nfit(loader)")
    kernel.run("%%gpu\nnext(iter(loader))")
    assert kernel.run("%gpu fix").next_input == "loader = nbgpu.preload(loader)"


CACHE_LOAD = """\
from nbgpu._explain import Finding
from nbgpu._user_code import bindings, edits
edit = edits.cache_the_function(definition)
code, made = edits.write_fix([], [edit])
nbgpu.runs[-1]._findings = [Finding("item_io", 1, fix=code, _edits=made)]"""
FIND_LOAD = "definition = nbgpu._user_code.bindings.definition_of(load)"


@pytest.mark.parametrize(
    ("before", "watched", "expected"),
    [
        ("def load(i):\n    return [i]", "", "load = nbgpu.cache(load)"),
        ("", "!true\ndef load(i):\n    return [i]", "%%gpu\n!true\n@nbgpu.cache\ndef load(i):"),
        (
            "open('mine.py', 'w').write('def load(i): return [i]')\nfrom mine import load",
            "",
            "import mine\nmine.load = nbgpu.cache(mine.load)\nload = mine.load",
        ),
    ],
    ids=["in an earlier cell", "in the watched cell", "in a module"],
)
def test_the_written_cell_caches_a_function(kernel, before, watched, expected):
    kernel.run(before)
    kernel.run(f"%%gpu\n{watched}\nfit(DataLoader(range(4)))\n{FIND_LOAD}")
    kernel.run(CACHE_LOAD)
    cell = kernel.run("%gpu fix").next_input
    assert expected in cell
    kernel.run(cell)
    assert kernel.run("load(3), hasattr(load, 'release')").value == "([3], True)"
