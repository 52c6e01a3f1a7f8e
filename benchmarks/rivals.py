"""The workloads of `augmentation`, as each library's users would write them.

A workload is a dict of functions that make loaders. They import their library, which may be absent.
"""

import os
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import transforms as T

from benchmarks.common import SCRATCH
from nbgpu._machine.host import usable_cores

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WORKERS = min(usable_cores(), 4)  # as on Kaggle, also where there are more
BATCH_SIZE = 64


@cache
def photo_paths():
    """The JPEGs in NBGPU_TEST_DATA, or else made-up ones of the same sizes."""
    if found := sorted(Path(os.environ.get("NBGPU_TEST_DATA", SCRATCH), "flowers").rglob("*.jpg")):
        return found
    folder, rng = SCRATCH / "made-up-photos", np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(200):
        coarse = Image.fromarray(rng.integers(256, size=(40, 60, 3), dtype=np.uint8))
        size = int(rng.choice([320, 500])), int(rng.integers(240, 380))
        coarse.resize(size, Image.BICUBIC).save(folder / f"{number}.jpg", quality=90)
    return sorted(folder.glob("*.jpg"))


def photo(index):
    return Image.open(photo_paths()[index % len(photo_paths())]).convert("RGB")


def photo_array(index):
    import cv2

    return cv2.imread(str(photo_paths()[index % len(photo_paths())]), cv2.IMREAD_COLOR_RGB)


def in_ram(size):
    """Reads photos that are decoded already, as CIFAR's are."""
    arrays = [np.array(photo(index).resize((size, size))) for index in range(len(photo_paths()))]
    return lambda index: arrays[index % len(arrays)]


class Items(Dataset):
    def __init__(self, read, transform, length):
        self.read, self.transform, self.length = read, transform, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.transform(self.read(index)), index % 10


class Arrays(Items):
    def __getitem__(self, index):
        return self.transform(image=self.read(index))["image"], index % 10


def loader(dataset):
    options = {"persistent_workers": True, "pin_memory": torch.cuda.is_available()}
    return DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=WORKERS, **options)


def torchvision(read, steps, length):
    return loader(Items(read, T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)]), length))


def albumentations(read, steps, length):
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)  # as its manual advises beside workers
    return loader(Arrays(read, A.Compose([*steps(A), A.Normalize(), A.ToTensorV2()]), length))


class Kornia:
    """Workers make images of one size, and Kornia augments their batches on the device."""

    def __init__(self, read, first, steps, length, device):
        import kornia.augmentation as K

        self.loader = loader(Items(read, T.Compose([*first, T.PILToTensor()]), length))
        self.augment = torch.nn.Sequential(*steps(K), K.Normalize(MEAN, STD)).to(device)
        self.device = device

    def __iter__(self):
        for x, y in self.loader:
            with torch.no_grad():
                x = self.augment(x.to(self.device, non_blocking=True) / 255)
            yield x, y


class Spdl:
    """SPDL's threads, running the Albumentations dataset: OpenCV releases the GIL."""

    def __init__(self, make_loader):
        from spdl.pipeline import PipelineBuilder

        self.builder, self.dataset = PipelineBuilder, make_loader().dataset

    def __iter__(self):
        order = torch.randperm(len(self.dataset)).tolist()
        items = self.builder().add_source(order).pipe(self.dataset.__getitem__, concurrency=WORKERS)
        batches = items.aggregate(BATCH_SIZE).pipe(default_collate).add_sink(3)
        with (pipeline := batches.build(num_threads=WORKERS)).auto_stop():
            yield from pipeline.get_iterator()


def jitter(device, length):
    """Photos: a resized crop, a flip and colour jitter."""
    ranges = 0.4, 0.4, 0.4, 0.1
    crop = T.RandomResizedCrop(224)

    def steps(A):
        return [A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), A.ColorJitter(*ranges, p=1)]

    def on_batches(K):
        return [K.RandomHorizontalFlip(), K.ColorJitter(*ranges)]

    own = [crop, T.RandomHorizontalFlip(), T.ColorJitter(*ranges)]
    return {
        "torchvision": partial(torchvision, photo, own, length),
        "Albumentations": (fastest := partial(albumentations, photo_array, steps, length)),
        "Kornia": partial(Kornia, photo, [crop], on_batches, length, device),
        "SPDL": partial(Spdl, fastest),
    }


def rand_augment(device, length):
    """Photos: a resized crop, a flip and RandAugment, which Albumentations lacks."""
    crop = T.RandomResizedCrop(224)

    def on_batches(K):
        return [K.RandomHorizontalFlip(), K.auto.RandAugment(2, 9)]

    steps = [crop, T.RandomHorizontalFlip(), T.RandAugment()]
    return {
        "torchvision": (own := partial(torchvision, photo, steps, length)),
        "Kornia": partial(Kornia, photo, [crop], on_batches, length, device),
        "SPDL": partial(Spdl, own),
    }


def affine(device, length):
    """Photos: a resized crop, flips, and half the time a warp, and brightness with contrast."""
    crop, warp = T.RandomResizedCrop(224), {"translate": (0.06, 0.06), "scale": (0.9, 1.1)}

    def steps(A):
        return [
            A.RandomResizedCrop((224, 224)),
            A.HorizontalFlip(),
            A.VerticalFlip(),
            A.Affine(scale=(0.9, 1.1), translate_percent=(-0.06, 0.06), rotate=(-45, 45)),
            A.RandomBrightnessContrast(),
        ]

    def on_batches(K):
        flips = K.RandomHorizontalFlip(), K.RandomVerticalFlip()
        return [*flips, K.RandomAffine(45, **warp), K.ColorJitter(0.2, 0.2, p=0.5)]

    own = [
        crop,
        T.RandomHorizontalFlip(),
        T.RandomVerticalFlip(),
        T.RandomApply([T.RandomAffine(45, **warp, interpolation=T.InterpolationMode.BILINEAR)]),
        T.RandomApply([T.ColorJitter(0.2, 0.2)]),
    ]
    return {
        "torchvision": partial(torchvision, photo, own, length),
        "Albumentations": (fastest := partial(albumentations, photo_array, steps, length)),
        "Kornia": partial(Kornia, photo, [crop], on_batches, length, device),
        "SPDL": partial(Spdl, fastest),
    }


def small(device, length):
    """32-pixel images in RAM: a padded crop, a flip and colour jitter."""
    ranges, array, length = (0.4, 0.4, 0.4, 0.1), in_ram(32), 8 * length

    def image(index):
        return Image.fromarray(array(index))

    def steps(A):
        return [A.Pad(4), A.RandomCrop(32, 32), A.HorizontalFlip(), A.ColorJitter(*ranges, p=1)]

    def on_batches(K):
        return [K.RandomCrop((32, 32), 4), K.RandomHorizontalFlip(), K.ColorJitter(*ranges)]

    own = [T.RandomCrop(32, 4), T.RandomHorizontalFlip(), T.ColorJitter(*ranges)]
    return {
        "torchvision": partial(torchvision, image, own, length),
        "Albumentations": (fastest := partial(albumentations, array, steps, length)),
        "Kornia": partial(Kornia, image, [], on_batches, length, device),
        "SPDL": partial(Spdl, fastest),
    }


WORKLOADS = jitter, affine, rand_augment, small
