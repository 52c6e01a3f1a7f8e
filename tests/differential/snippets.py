"""The pieces of user code that a case is made of."""

from typing import NamedTuple


class Store(NamedTuple):
    """Where the records are. `{o}` is their owner, `n` their count, and `k` one's position."""

    build: str
    count: str
    read: str  # sets x and label
    set_label: str
    set_row: str
    grow: str
    long: int = 10  # records for each item, when the container is to be long


_LABELS = "{o}labels = [k % 5 for k in range(n)]"
_NUMBERS = "np.arange(2.0 * n + 32).reshape(-1, 2) ** 1.5"
_COUNT, _SET_LABEL = "len({o}labels)", "{o}labels[k] += 7"


def _series(values, window):
    return Store(
        "{o}rows = " + values + "\n{o}labels = np.arange(n) % 5",
        _COUNT,
        "x, label = {o}rows" + window + ", {o}labels[k]",
        _SET_LABEL,
        "{o}rows[k, 0] += 3",
        "{o}rows = {o}rows[[*range(len({o}rows)), *range(n)]]\n"
        "{o}labels = np.append({o}labels, [9] * n)",
        long=1,
    )


STORES = {
    "lists": Store(
        "{o}rows = [[k + 0.5] * 4 for k in range(n)]\n" + _LABELS,
        _COUNT,
        "x, label = torch.tensor({o}rows[k]), {o}labels[k]",
        _SET_LABEL,
        "{o}rows[k][0] += 3",
        "{o}rows.extend([-1.0] * 4 for _ in range(n))\n{o}labels.extend([9] * n)",
    ),
    "tuples": Store(
        "{o}samples = [(k + 0.5, k % 5) for k in range(n)]",
        "len({o}samples)",
        "value, label = {o}samples[k]\nx = torch.full((4,), value)",
        "{o}samples[k] = ({o}samples[k][0], {o}samples[k][1] + 7)",
        "{o}samples[k] = ({o}samples[k][0] + 3, {o}samples[k][1])",
        "{o}samples.extend([(-1.0, 9)] * n)",
    ),
    "dicts": Store(
        "{o}samples = [dict(value=k + 0.5, label=k % 5) for k in range(n)]",
        "len({o}samples)",
        "x, label = torch.full((4,), {o}samples[k]['value']), {o}samples[k]['label']",
        "{o}samples[k]['label'] += 7",
        "{o}samples[k]['value'] += 3",
        "{o}samples.extend(dict(value=-1.0, label=9) for _ in range(n))",
    ),
    "arrays": Store(
        "{o}rows = np.arange(4.0 * n).reshape(n, 4)\n{o}labels = np.arange(n) % 5",
        _COUNT,
        "x, label = {o}rows[k].astype('float32'), {o}labels[k]",
        _SET_LABEL,
        "{o}rows[k, 0] += 3",
        "{o}rows = np.vstack([{o}rows, np.ones((n, 4))])\n"
        "{o}labels = np.append({o}labels, [9] * n)",
        long=128,
    ),
    "tensors": Store(
        "{o}rows = torch.arange(4.0 * n).view(n, 4)\n{o}labels = torch.arange(n) % 5",
        _COUNT,
        "x, label = {o}rows[k], {o}labels[k]",
        _SET_LABEL,
        "{o}rows[k, 0] += 3",
        "{o}rows = torch.cat([{o}rows, torch.ones(n, 4)])\n"
        "{o}labels = torch.cat([{o}labels, torch.full((n,), 9)])",
        long=128,
    ),
    "frame": Store(
        "{o}frame = pd.DataFrame(dict(value=np.arange(n) + 0.5, label=np.arange(n) % 5))",
        "len({o}frame)",
        "x, label = np.full(4, {o}frame.at[k, 'value']), int({o}frame.at[k, 'label'])",
        "{o}frame.at[k, 'label'] += 7",
        "{o}frame.at[k, 'value'] += 3",
        "{o}frame = pd.concat([{o}frame, {o}frame[:n]], ignore_index=True)",
    ),
    "files": Store(
        "{o}paths = [str(ROOT / str(k % 7)) for k in range(n)]\n" + _LABELS,
        _COUNT,
        "with open({o}paths[k], 'rb') as file:\n"
        "    x = torch.tensor(list(file.read(4)))\nlabel = {o}labels[k]",
        _SET_LABEL,
        "{o}paths[k] = str(ROOT / str((int({o}paths[k][-1]) + 1) % 7))",
        "{o}paths.extend([str(ROOT / '0')] * n)\n{o}labels.extend([9] * n)",
    ),
    "files named on the spot": Store(
        "{o}names = [k % 7 for k in range(n)]\n" + _LABELS,
        _COUNT,
        "x, label = np.fromfile(ROOT / str({o}names[k]), 'uint8', 4), {o}labels[k]",
        _SET_LABEL,
        "{o}names[k] = ({o}names[k] + 1) % 7",
        "{o}names.extend([0] * n)\n{o}labels.extend([9] * n)",
    ),
    "lazily opened file": Store(
        "{o}starts = [k % 50 for k in range(n)]\n" + _LABELS,
        _COUNT,
        "if self.file is None:\n    self.file = open(ROOT / '0', 'rb', buffering=0)\n"
        "self.file.seek({o}starts[k])\n"
        "x, label = torch.tensor(list(self.file.read(4))), {o}labels[k]",
        _SET_LABEL,
        "{o}starts[k] += 1",
        "{o}starts.extend([0] * n)\n{o}labels.extend([9] * n)",
    ),
    "series": _series(_NUMBERS, "[k : k + 16].astype('float32')"),
    "series of tensors": _series("torch.arange(2.0 * n + 32).view(-1, 2)", "[k : k + 16].T"),
    "series with an odd item": _series(_NUMBERS, "[k : k + 16] * (-1 if i == 21 else 1)"),
    "series clipped by window": _series(_NUMBERS, "[k : k + 16].clip(0, {o}rows[k, 0] + 20)"),
    "tokens": Store(
        "{o}tokens = [list(range(k + 1, k + 4 + k // 3 % 6)) for k in range(n)]\n" + _LABELS,
        _COUNT,
        "x, label = torch.tensor({o}tokens[k]), {o}labels[k]",
        _SET_LABEL,
        "{o}tokens[k].append(3)",
        "{o}tokens.extend([7] * 12 for _ in range(n))\n{o}labels.extend([9] * n)",
    ),
    "Hugging Face": Store("", "", "", "", "", "", long=1),
    "Hugging Face tokens": Store("", "", "", "", "", "", long=1),
    "TensorDataset": Store(
        "", "len(base)", "", "base.tensors[2][k] += 7", "base.tensors[1][k, 0] += 3", "", long=1
    ),
}


class Home(NamedTuple):
    """Where a setting or a pipeline is held, under `{name}`."""

    read: str
    write: str
    module: str = ""
    body: str = ""
    init: str = ""


_ASSIGN, _GLOBAL = "ds.{name} = {value}", "global {name}\n{name} = {value}"
HOMES = {
    "attribute": Home("self.{name}", _ASSIGN, init="self.{name} = {value}"),
    "class attribute": Home("self.{name}", "Data.{name} = {value}", body="{name} = {value}"),
    "class default": Home("self.{name}", _ASSIGN, body="{name} = {value}"),
    "missing attribute": Home(
        "getattr(self, '{name}', usual_{name})", _ASSIGN, module="usual_{name} = {value}"
    ),
    "nested object": Home(
        "self.{name}.train.value",
        "ds.{name}.train.value = {value}",
        init="self.{name} = SimpleNamespace(train=SimpleNamespace(value={value}))",
    ),
    "nested dict": Home(
        "self.{name}['train']",
        "ds.{name}['train'] = {value}",
        init="self.{name} = dict(train={value})",
    ),
    "CFG": Home(
        "CFG_{name}.value", "CFG_{name}.value = {value}", "class CFG_{name}:\n    value = {value}"
    ),
    "global": Home("{name}", _GLOBAL, module="{name} = {value}"),
    "closure": Home(
        "get_{name}()",
        "set_{name}({value})",
        module="def hold_{name}(value):\n"
        "    def get():\n        return value\n"
        "    def put(new):\n        nonlocal value\n        value = new\n"
        "    return get, put\n"
        "get_{name}, set_{name} = hold_{name}({value})",
    ),
    "global of a helper": Home(
        "get_{name}()", _GLOBAL, module="{name} = {value}\ndef get_{name}():\n    return {name}"
    ),
}
SETTING_HOMES = HOMES | {
    "helper": Home(
        "get_{name}()",
        "global get_{name}\ndef get_{name}():\n    return {value}",
        module="def get_{name}():\n    return {value}",
    ),
}


class Part(NamedTuple):
    """Statements for `__getitem__`, and what they need."""

    read: str
    module: str = ""
    init: str = ""


HARMLESS = {
    "counter": Part("self.reads += 1", init="self.reads = 0"),
    "global counter": Part("STATS['reads'] += 1", module="STATS = dict(reads=0)"),
    "log": Part("self.log.append(i)", init="self.log = []"),
    "memo": Part(
        "if i not in self.memo:\n    self.memo[i] = i % 3\nlabel = label + self.memo[i]",
        init="self.memo = dict()",
    ),
}

DRAWS = {
    "random": Part("draw = random.random()"),
    "numpy": Part("draw = np.random.rand()"),
    "torch": Part("draw = torch.rand((), dtype=torch.float64).item()"),
    "helper": Part("draw = noise()", module="def noise():\n    return np.random.rand()"),
    "few items": Part("draw = 0.0\nif i % 16 == 5:\n    draw = random.random()"),
    "switched on later": Part(
        "draw = random.random() if self.training else 0.0", init="self.training = False"
    ),
    "private numpy": Part("draw = self.rng.random()", init="self.rng = np.random.default_rng(1)"),
    "private random": Part("draw = RNG.random()", module="RNG = random.Random(1)"),
    "private torch": Part(
        "draw = torch.rand((), dtype=torch.float64, generator=self.rng).item()",
        init="self.rng = torch.Generator().manual_seed(1)",
    ),
}

_WORKER = "worker = get_worker_info()\n"
HIDDEN = {
    "worker seed": Part(
        _WORKER + "hidden = random.Random((worker.seed if worker else 0) + i).random()"
    ),
    "worker id": Part(_WORKER + "hidden = float(worker.id if worker else 0)"),
    "initial seed": Part("hidden = random.Random(torch.initial_seed() + i).random()"),
    "urandom": Part("hidden = float(int.from_bytes(os.urandom(6)))"),
    "unseeded numpy": Part("hidden = np.random.default_rng().random()"),
    "unseeded random": Part("hidden = random.Random().random()"),
    "counter": Part("self.calls += 1\nhidden = float(self.calls)", init="self.calls = 0"),
    "epoch counter": Part(
        "hidden = float(self.calls // len(self))\nself.calls += 1", init="self.calls = 0"
    ),
    "global counter": Part("global calls\ncalls += 1\nhidden = float(calls)", module="calls = 0"),
    "visits": Part(
        "hidden = float(self.visits[i])\nself.visits[i] += 1", init="self.visits = np.zeros(400)"
    ),
    "itertools": Part("hidden = float(next(self.ticks))", init="self.ticks = itertools.count()"),
    "clock": Part("hidden = random.Random(int(time.time() * 10) + i).random()"),
}


SAMPLERS = {
    "in order": "batch_size={size}",
    "shuffle": "batch_size={size}, shuffle=True",
    "replacement": "batch_size={size}, sampler=RandomSampler(data, True, generator=generator)",
    "weighted": "batch_size={size}, sampler=WeightedRandomSampler("
    "[1 + k % 2 for k in range(len(data))], len(data), generator=generator)",
    "subset": "batch_size={size}, sampler=SubsetRandomSampler(range(3, len(data)), generator)",
    "distributed": "batch_size={size}, sampler=DistributedSampler(data, 1, 0)",
    "own batches": "batch_sampler=[list(range(k, len(data), 5)) for k in range(5)]",
}

WORKER_INITS = {
    "seeds": "np.random.seed(torch.initial_seed() % 10007)\nrandom.seed(torch.initial_seed() + 1)",
    "seeds by id": "np.random.seed(worker)\nrandom.seed(worker)",
    "sets an attribute": "get_worker_info().dataset.offset = 50",
    "sets a class attribute": "Data.offset = 50",
}

PRELUDE = """\
import itertools, os, random, time
from pathlib import Path
from types import SimpleNamespace
import albumentations as A, datasets, numpy as np, pandas as pd, torch
from albumentations.pytorch import ToTensorV2
from fastai.data.core import DataLoaders, TfmdDL
from PIL import Image
from timm.data import create_transform
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    ConcatDataset, DataLoader, Dataset, DistributedSampler, IterableDataset, RandomSampler, Subset,
    SubsetRandomSampler, TensorDataset, WeightedRandomSampler, default_collate, get_worker_info,
)
from torchvision import transforms as v1, tv_tensors
from torchvision.transforms import v2

ROOT = Path(__file__).parent
"""

WRITE_FILES = """\
def write_files(version):
    for name in range(7):
        (ROOT / str(name)).write_bytes(bytes(range(name + version, name + version + 64)))
write_files(0)
"""

STREAM = """\
class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items
    def __iter__(self):
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        for i in range(first, len(self.items), step):
            yield self.items[i]
"""

PADDED = """\
def padded(items):
    def stack(key):
        values = [item[key] for item in items]
        return pad_sequence(values, True) if key in (1, "x") else default_collate(values)
    if isinstance(items[0], dict):
        return {key: stack(key) for key in items[0]}
    return [stack(key) for key in range(len(items[0]))]
"""

COLLATES = {
    "shifted": "def shifted(items):\n    batch = default_collate(items)\n"
    "    return type(batch)({shift})",
    "unstacked": "def unstacked(items):\n    return items",
}
