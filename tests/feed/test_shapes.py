"""The datasets and loaders that people write."""

import dataclasses
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torchvision import datasets, transforms

import nbgpu
from tests.feed.helpers import Items, assert_same, epochs, pixels, write_pictures

X, Y = torch.arange(120.0).view(20, 6) / 7, torch.arange(20)


@dataclasses.dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    name: str


class Frame(data.Dataset):
    table = pd.DataFrame({"a": np.arange(20) / 3, "tags": [["x"] * n for n in range(20)]})

    def __len__(self):
        return 20

    def __getitem__(self, index):
        row = self.table.iloc[index]
        return {"a": row["a"], "tags": row["tags"], "row": row}


class ByBatch(data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, indices):
        return X[list(indices)], Y.numpy()[list(indices)]


class WithGetitems(Items):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Precollated(Items):
    def __getitems__(self, indices):
        return X[indices], Y[indices]


class Graph:
    def __init__(self, size):
        self.edges = torch.arange(size)


def pad(items):
    return pad_sequence([x for x, _ in items], batch_first=True), [y for _, y in items]


def shuffled(dataset, **options):
    return data.DataLoader(dataset, 6, shuffle=True, **options)


def by_batch(dataset):
    batches = data.BatchSampler(data.RandomSampler(dataset), 6, drop_last=False)
    return data.DataLoader(dataset, batch_size=None, sampler=batches)


PAIRS = data.TensorDataset(X, Y)
RAGGED = Items(lambda i: (torch.arange(i + 1), i))
LOADERS = {
    "tensors": lambda: shuffled(PAIRS, drop_last=True, pin_memory=False),
    "zip": lambda: shuffled(list(zip(X.numpy(), Y.tolist(), strict=True))),
    "bare tensor": lambda: shuffled(X),
    "bare array": lambda: shuffled(X.numpy()),
    "subset of subset": lambda: shuffled(data.Subset(data.Subset(PAIRS, range(2, 18)), [9, 1, 4])),
    "concatenation": lambda: shuffled(PAIRS + PAIRS),
    "padding": lambda: shuffled(RAGGED, collate_fn=pad),
    "padding in workers": lambda: shuffled(RAGGED, collate_fn=pad, num_workers=2),
    "persistent workers": lambda: shuffled(PAIRS, num_workers=1, persistent_workers=True),
    "ragged one by one": lambda: data.DataLoader(RAGGED),
    "one long item": lambda: data.DataLoader(Items(lambda i: torch.ones(2 + (i == 77)), 300)),
    "no batching": lambda: data.DataLoader(Items(lambda i: (X.numpy()[i], i)), batch_size=None),
    "buckets": lambda: data.DataLoader(PAIRS, batch_sampler=[[3, 1], [0, -1, 7]]),
    "detection": lambda: shuffled(
        Items(lambda i: (torch.ones(3, i + 9, 12) / 255, {"boxes": torch.ones(i % 3, 4)})),
        collate_fn=lambda items: tuple(zip(*items, strict=True)),
    ),
    "dropped items": lambda: shuffled(
        Items(lambda i: None if i % 5 == 0 else X[i]),
        collate_fn=lambda items: torch.stack([item for item in items if item is not None]),
    ),
    "raw text": lambda: shuffled(Items(lambda i: "word " * i), collate_fn=" ".join),
    "random collation": lambda: shuffled(X, collate_fn=lambda xs: sum(xs) * torch.rand(1)),
    "dataclasses": lambda: shuffled(Items(lambda i: Sample(X[i], str(i))), collate_fn=list),
    "pictures": lambda: shuffled(Items(lambda i: Image.fromarray(pixels(i))), collate_fn=list),
    "frame": lambda: shuffled(Frame(), collate_fn=lambda rows: [(r["a"], r["tags"]) for r in rows]),
    "graphs": lambda: shuffled(
        Items(Graph), collate_fn=lambda gs: torch.cat([g.edges for g in gs])
    ),
    "tensors by batch": lambda: by_batch(PAIRS),
    "only by batch": lambda: by_batch(ByBatch()),
    "getitems": lambda: shuffled(WithGetitems(lambda i: {"x": X[i]})),
    "collating getitems": lambda: shuffled(Precollated(lambda i: 1 / 0), collate_fn=lambda b: b),
    "empty": lambda: data.DataLoader(Items(None, 0), 4),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.usefixtures("few_rereads")
def test_seeded_epochs_equal_the_originals(name):
    original, preloaded = LOADERS[name](), nbgpu.preload(LOADERS[name]())
    assert (len(preloaded), preloaded.batch_size) == (len(original), original.batch_size)
    assert len(preloaded.dataset) == len(original.dataset)
    assert_same(epochs(preloaded), epochs(original))


@pytest.mark.parametrize("convert", [lambda t: t, lambda t: t.numpy()])
def test_bare_tensors_and_arrays(convert):
    x, y = convert(X), convert(Y)
    assert_same(next(iter(nbgpu.preload((x, y)).loader(20))), [X, Y])
    assert_same(next(iter(nbgpu.preload([x, y]).loader(20))), [X, Y])
    assert_same(next(iter(nbgpu.preload({"x": x, "y": y}).loader(20))), {"x": X, "y": Y})
    assert_same(next(iter(nbgpu.preload(x).loader(20))), X)
    assert_same(nbgpu.preload((x, y))[2:9:3], PAIRS[2:9:3])


def test_arrays_that_torch_cannot_wrap(tmp_path):
    np.save(tmp_path / "x.npy", X.numpy().astype(">f8"))
    names = np.array([f"n{i}" for i in range(20)])
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")[::-1]
    assert_same(nbgpu.preload(mapped).tensors, (X.double().flip(0),))
    assert list(next(iter(nbgpu.preload((mapped, names)).loader(2)))[1]) == ["n0", "n1"]


def test_dataclasses_are_batched_without_a_collate_function():
    batch = next(iter(nbgpu.preload(Items(lambda i: Sample(X[i], str(i)))).loader(2)))
    assert_same(batch, Sample(X[:2], ["0", "1"]))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("normalize", [False, True])
def test_images_stay_bytes(tmp_path, channels, normalize):
    write_pictures(tmp_path)
    steps = [transforms.Grayscale()] * (channels == 1) + [transforms.ToTensor()]
    steps += [
        transforms.Normalize([0.4, 0.5, 0.6][:channels], [0.2, 0.3, 0.25][:channels])
    ] * normalize
    original = shuffled(datasets.ImageFolder(tmp_path, transforms.Compose(steps)))
    preloaded = nbgpu.preload(original)
    assert preloaded.dataset.tensors[0].dtype == torch.uint8
    assert preloaded.dataset.classes == ["a", "b"]
    assert_same(epochs(preloaded), epochs(original))


def test_a_late_item_that_is_not_bytes_loses_nothing():
    dataset = Items(lambda i: torch.full((16,), 0.123 if i == 1201 else i % 256 / 255), 1500)
    assert_same(nbgpu.preload(dataset).tensors[0], torch.stack([dataset[i] for i in range(1500)]))


@pytest.mark.parametrize("options", [{}, {"collate_fn": lambda items: items[0]}])
def test_editing_a_batch_leaves_the_store_alone(options):
    preloaded = nbgpu.preload(data.DataLoader(data.TensorDataset(X.clone()), 20, **options))
    next(iter(preloaded))[0].zero_()
    preloaded.dataset[0][0].zero_()
    assert_same(preloaded.dataset[0][0], X[0])


def test_set_epoch_reaches_a_distributed_sampler():
    preloaded = nbgpu.preload(data.DataLoader(Y, 20, sampler=data.DistributedSampler(Y, 2, 0)))
    first = next(iter(preloaded))
    preloaded.sampler.set_epoch(1)
    assert next(iter(preloaded)).tolist() == list(preloaded.sampler) != first.tolist()


def test_batch_transform_gets_each_batch():
    preloaded = nbgpu.preload(PAIRS, batch_transform=lambda batch: batch[1] * 2)
    assert_same(list(preloaded.loader(10)), list((Y * 2).split(10)))


def test_lightning_trains_to_the_same_weights():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(6, 20)

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def train(*loaders):
        torch.manual_seed(0)
        model, quiet = Model(), {"logger": False, "enable_checkpointing": False}
        with warnings.catch_warnings(action="ignore"):
            lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(model, *loaders)
        return model.layer.weight.detach()

    loaders = shuffled(PAIRS), data.DataLoader(PAIRS, 8)
    assert_same(train(*(nbgpu.preload(dl, device="cpu") for dl in loaders)), train(*loaders))


class Doubling(data.DataLoader):
    def __iter__(self):
        return (batch * 2 for batch in super().__iter__())


class PadsItself(Items):
    def __getitems__(self, indices):
        return list(pad_sequence([self[index] for index in indices], batch_first=True))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({1, 2}, r"stream.*list\(dataset\)"),
        (Doubling(X), "__iter__ of its own"),
        (shuffled(PadsItself(lambda i: torch.ones(i + 1)), collate_fn=list), "whole batches"),
        ((X, Y[:3]), r"different lengths \(20, 3\)"),
        (Frame.table, "to_numpy"),
        ("mnist", "nbgpu.load"),
        (None, "not a source of data"),
        (Items(lambda i: (n for n in range(i))), "cannot be copied"),
    ],
)
def test_refusals_name_the_way_out(source, message):
    with pytest.raises(nbgpu.NbgpuError, match=message):
        nbgpu.preload(source)


def test_an_index_out_of_range_never_reaches_the_device():
    with pytest.raises(IndexError, match="index 20 is out of range for 20 items"):
        list(nbgpu.preload(PAIRS).loader(2, sampler=[0, 20]))


@pytest.mark.parametrize("take", [np.memmap.copy, np.array, lambda row: row])
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_rows_of_a_mapped_file_are_gathered_like_any_others(tmp_path, take):
    np.save(tmp_path / "rows.npy", rows := np.random.default_rng(0).random((20, 5)))

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return take(np.load(tmp_path / "rows.npy", mmap_mode="r")[index]), index

    assert np.array_equal(nbgpu.preload(Rows(), device="cpu").tensors[0], rows)
