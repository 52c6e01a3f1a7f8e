"""What each loader asks of the GPU for a batch. The expected figures are those in the manual."""

import re

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import nbgpu
from nbgpu._items import changes
from tests.conftest import ROOT
from tests.feed.helpers import Items, pixels, write_pictures

pytestmark = pytest.mark.gpu
BATCHES, BATCH_SIZE = 12, 8
ITEMS = BATCHES * BATCH_SIZE


def tensors():
    dataset = TensorDataset(torch.rand(ITEMS, 3, 12, 12), torch.arange(ITEMS))
    return DataLoader(dataset, BATCH_SIZE, shuffle=True)


def images(*names):
    from PIL import Image
    from torchvision import transforms

    steps = {
        "crop": transforms.RandomCrop(12, padding=2),
        "flip": transforms.RandomHorizontalFlip(),
        "jitter": transforms.ColorJitter(0.5),
        "tensor": transforms.ToTensor(),
        "normalize": transforms.Normalize([0.5] * 3, [0.2] * 3),
    }
    transform = transforms.Compose([steps[name] for name in names])
    dataset = Items(lambda index: (transform(Image.fromarray(pixels(index))), index), ITEMS)
    return DataLoader(dataset, BATCH_SIZE, shuffle=True)


def fastai(folder):
    vision = pytest.importorskip("fastai.vision.all")
    write_pictures(folder, ITEMS + ITEMS // 4)
    options = {"valid_pct": 0.2, "bs": BATCH_SIZE, "num_workers": 0}
    return vision.ImageDataLoaders.from_folder(folder, **options)


LOADERS = {
    "`DataLoader` of two tensors": lambda _: tensors(),
    "`prefetch`": lambda _: nbgpu.prefetch(tensors()),
    "`cache(gpu=)`": lambda _: nbgpu.cache(images("tensor"), gpu="10MB"),
    '`echo(passes=2, device="cuda")`': lambda _: nbgpu.echo(tensors(), passes=2, device="cuda"),
    "`preload`": lambda _: nbgpu.preload(tensors()),
    "`preload`, `ToTensor`": lambda _: nbgpu.preload(images("tensor")),
    "`preload`, flip and normalize": lambda _: nbgpu.preload(images("flip", "tensor", "normalize")),
    "`preload`, crop, flip and normalize": lambda _: nbgpu.preload(
        images("crop", "flip", "tensor", "normalize")
    ),
    "`preload`, `ColorJitter`, which keeps items in RAM": lambda _: nbgpu.preload(
        images("jitter", "tensor")
    ),
    "fastai's images": lambda folder: fastai(folder).train,
    "fastai's images, `preload`": lambda folder: nbgpu.preload(fastai(folder)).train,
}


def documented():
    rows = re.findall(
        r"^\| (.+) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|$",
        (ROOT / "docs/gpu-testing.md").read_text(),
        re.MULTILINE,
    )
    return {name: [float(figure) for figure in figures] for name, *figures in rows}


def epoch(loader):
    for x, y in loader:
        x.cuda(), y.cuda()


@pytest.fixture
def no_time_to_check(monkeypatch):
    """The items that are read again belong to an epoch's start, and not to its batches."""
    monkeypatch.setattr(changes, "_HEAD_START", 0.0)


def test_the_manual_lists_these_loaders():
    assert list(documented()) == list(LOADERS)


@pytest.mark.parametrize("name", ["`preload`, `ToTensor`", "`cache(gpu=)`"])
def test_checking_two_items_waits_once_for_each_of_their_fields(counts, monkeypatch, name):
    monkeypatch.setattr(changes, "_HEAD_START", 60.0)
    loader = LOADERS[name](None)
    epoch(loader)
    with counts() as asked:
        iter(loader)
    assert asked.syncs == 2 * 2


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.usefixtures("no_time_to_check")
def test_a_batch_costs_what_the_manual_says_watched_or_not(counts, tmp_path, name):
    loader = LOADERS[name](tmp_path)
    epoch(loader)
    with counts() as alone:
        epoch(loader)
    with counts() as watched, nbgpu.watch(show=False) as run:
        epoch(loader)
    assert (run.steps, repr(watched)) == (len(loader), repr(alone))
    each = [round(count / len(loader), 1) for count in (alone.launches, alone.uploads, alone.syncs)]
    assert each == documented()[name]


@pytest.mark.parametrize("name", [n for n in LOADERS if "`preload`" in n and "RAM" not in n])
def test_a_preloaded_loader_uploads_only_the_epochs_order(counts, tmp_path, name):
    loader = LOADERS[name](tmp_path)
    epoch(loader)
    with counts() as asked:
        epoch(loader)
    assert asked.uploads == 1
    assert asked.upload_bytes <= 8 * ITEMS
