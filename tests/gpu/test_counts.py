"""What each loader asks of the GPU for a batch. The expected figures are those in the manual."""

import re

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms

import nbgpu
from nbgpu._items import changes
from tests.conftest import ROOT
from tests.feed.helpers import Items, pixels, write_pictures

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
    last = transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.2] * 3)
    return pictures(*steps, *last, batch_size=LARGE, batches=2, side=SIDE)


def cropped(*steps):
    return augmented(transforms.RandomResizedCrop(24), transforms.RandomHorizontalFlip(), *steps)


def jittered():
    return cropped(transforms.ColorJitter(0.4, 0.4, 0.4, 0.1))


def timm():
    create = pytest.importorskip("timm.data").create_transform
    steps = create(24, True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25, re_mode="pixel")
    return pictures(*steps.transforms, batch_size=LARGE, batches=2, side=SIDE)


def masked():
    A = pytest.importorskip("albumentations")
    steps = [A.RandomResizedCrop((24, 24)), A.HorizontalFlip(), A.Affine(rotate=(-30, 30))]
    transform = A.Compose([*steps, A.RandomBrightnessContrast(), A.Normalize(), A.ToTensorV2()])

    def make(index):
        image = pixels(index, (SIDE, SIDE, 3))
        both = transform(image=image, mask=image[..., 0] // 64)
        return both["image"], both["mask"].long()

    return DataLoader(Items(make, 2 * LARGE), LARGE, shuffle=True)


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
    "`preload`, resized crop, flip and `ColorJitter`": lambda _: nbgpu.preload(jittered()),
    "`cache(gpu=)`, the same": lambda _: nbgpu.cache(jittered(), gpu="10MB"),
    "`prefetch(batch_augment=True)`, the same": lambda _: nbgpu.prefetch(
        jittered(), batch_augment=True
    ),
    "`preload`, resized crop, flip and `RandAugment`": lambda _: nbgpu.preload(
        cropped(transforms.RandAugment())
    ),
    "`preload`, timm's `rand-m9-mstd0.5-inc1` with erasing": lambda _: nbgpu.preload(timm()),
    "`preload`, Albumentations' resized crop, flip, affine and contrast, with a mask": lambda _: (
        nbgpu.preload(masked())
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


def test_an_augmented_batch_takes_at_most_120_launches():
    assert max(launches for launches, _, _ in documented().values()) <= 120
