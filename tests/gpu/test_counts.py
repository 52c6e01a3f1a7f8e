"""What each loader asks of the GPU for a batch. The expected figures are those in the manual."""

import re
from functools import partial

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms

import nbgpu
from nbgpu._items import changes
from tests import simcuda
from tests.conftest import ROOT
from tests.feed.helpers import Items, pixels, write_pictures
from tests.gpu import recipes

pytestmark = pytest.mark.gpu
BATCHES, BATCH_SIZE = 12, 8
ITEMS = BATCHES * BATCH_SIZE
LARGE, SIDE = 128, 40  # of an augmented batch, and of its images
PARAMETER_BYTES = SIDE * SIDE * 3 // 4  # for an image; far less than it takes itself


def tensors():
    dataset = TensorDataset(torch.rand(ITEMS, 3, 12, 12), torch.arange(ITEMS))
    return DataLoader(dataset, BATCH_SIZE, shuffle=True)


def pictures(*steps, batch_size=BATCH_SIZE, batches=BATCHES, side=12):
    transform = transforms.Compose(steps)

    def make(index):
        return transform(Image.fromarray(pixels(index, (side, side, 3)))), index

    return DataLoader(Items(make, batch_size * batches), batch_size, shuffle=True)


def augmented(*steps):
    """Batches are large enough for a policy to choose each of its operations."""
    return pictures(*steps, *recipes.NORMALIZE, batch_size=LARGE, batches=2, side=SIDE)


def jittered():
    return augmented(transforms.RandomResizedCrop(24), FLIP, recipes.jitter())


def preloaded(recipe, images, side):
    item = recipe(side)
    items = Items(lambda index: item(images[index % len(images)], index), 2 * LARGE)
    return nbgpu.preload(DataLoader(items, LARGE, shuffle=True))


def small(recipe, _folder):
    images = [Image.fromarray(pixels(index, (SIDE, SIDE, 3))) for index in range(LARGE)]
    return preloaded(recipe, images, side=24)


def unknown(image):
    return image.rotate(float(torch.rand(())))


def fastai(folder):
    vision = pytest.importorskip("fastai.vision.all")
    write_pictures(folder, ITEMS + ITEMS // 4)
    options = {"valid_pct": 0.2, "bs": BATCH_SIZE, "num_workers": 0}
    return vision.ImageDataLoaders.from_folder(folder, **options)


FLIP, CROP = transforms.RandomHorizontalFlip(), transforms.RandomCrop(SIDE, padding=4)
AUGMENTED = {
    "`preload`, flip": lambda _: nbgpu.preload(augmented(FLIP)),
    "`preload`, padded crop and flip": lambda _: nbgpu.preload(augmented(CROP, FLIP)),
    **{f"`preload`, {name}": partial(small, each) for name, each in recipes.RECIPES.items()},
    "`cache(gpu=)`, resized crop, flip and `ColorJitter`": lambda _: nbgpu.cache(
        jittered(), gpu="10MB"
    ),
    "`prefetch(batch_augment=True)`, the same": lambda _: nbgpu.prefetch(
        jittered(), batch_augment=True
    ),
}
LOADERS = {
    "`DataLoader` of two tensors": lambda _: tensors(),
    "`prefetch`": lambda _: nbgpu.prefetch(tensors()),
    "`cache(gpu=)`": lambda _: nbgpu.cache(pictures(transforms.ToTensor()), gpu="10MB"),
    '`echo(passes=2, device="cuda")`': lambda _: nbgpu.echo(tensors(), passes=2, device="cuda"),
    "`preload`": lambda _: nbgpu.preload(tensors()),
    "`preload`, `ToTensor`": lambda _: nbgpu.preload(pictures(transforms.ToTensor())),
    "`preload`, an unknown step, which keeps items in RAM": lambda _: nbgpu.preload(
        pictures(unknown, transforms.ToTensor())
    ),
    "fastai's images": lambda folder: fastai(folder).train,
    "fastai's images, `preload`": lambda folder: nbgpu.preload(fastai(folder)).train,
    **AUGMENTED,
}


def documented():
    rows = re.findall(
        r"^\| (.+) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|$",
        (ROOT / "docs/gpu-testing.md").read_text(),
        re.MULTILINE,
    )
    return {name: [float(figure) for figure in figures] for name, *figures in rows}


def epoch(loader):
    torch.manual_seed(0)  # the draws decide which steps run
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
def test_a_preloaded_loader_uploads_no_sample(counts, tmp_path, name):
    loader = LOADERS[name](tmp_path)
    epoch(loader)
    with counts() as asked:
        epoch(loader)
    if name in AUGMENTED:
        assert asked.upload_bytes <= PARAMETER_BYTES * len(loader.dataset)
    else:
        assert (asked.uploads, asked.upload_bytes <= 8 * ITEMS) == (1, True)


@pytest.fixture(scope="module")
def photos(real_data):
    paths = sorted((real_data / "flowers").rglob("*.jpg"))[:LARGE]
    return [Image.open(path).convert("RGB") for path in paths]


@pytest.mark.parametrize("name", recipes.RECIPES)
@pytest.mark.usefixtures("no_time_to_check")
def test_a_batch_of_photos_takes_at_most_120_launches_and_no_wait(counts, photos, name):
    epoch(small(recipes.RECIPES[name], None))  # uploads the shared tables while values still count
    loader = preloaded(recipes.RECIPES[name], photos, side=224)
    with simcuda.settings(compute_values=False):
        epoch(loader)
        with counts() as asked:
            epoch(loader)
    assert 0 < asked.launches <= 120 * len(loader)
    assert asked.syncs == 0
    assert asked.upload_bytes <= 224 * 224 * 3 // 100 * len(loader.dataset)
