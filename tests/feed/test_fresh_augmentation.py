"""Random steps stay random, the work before them is done once, and the rest is refused."""

import os
import random

import albumentations as A
import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image
from torch.utils import data
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

import nbgpu
from tests.feed.helpers import Items, assert_same, epochs, pixels, seed, write_pictures


class Files(data.Dataset):
    def __init__(self, paths, transform=None):
        self.frame = pd.DataFrame({"path": map(str, paths), "label": range(len(paths))})
        self.paths, self.transform = paths, transform
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return len(self.paths)


class Kaggle(Files):
    def __getitem__(self, index):
        row = self.frame.iloc[index]
        img = cv2.imread(row.path)
        img = cv2.cvtColor(img, cv2.COLOR_BGR2RGB)
        if self.transform:
            img = self.transform(image=img)["image"]
        img = np.transpose(img, (2, 0, 1)).astype(np.float32)
        return {"image": torch.tensor(img), "label": torch.tensor(row.label)}


class Masks(Files):
    def __getitem__(self, index):
        image = np.array(Image.open(self.paths[index]))
        out = self.transform(image=image, mask=image[..., 0] // 128)
        return out["image"], out["mask"].long()[None]


class Boxes(Files):
    def __getitem__(self, index):
        sample = {"image": cv2.imread(str(self.paths[index])), "bboxes": [[1, 2, 7, 9]]}
        sample = self.transform(**sample, labels=["cat"])
        return sample["image"], torch.tensor(sample["bboxes"]), sample["labels"][0]


class Pairs(Files):
    def __getitem__(self, index):
        image = v2.functional.to_image(Image.open(self.paths[index]))
        boxes = tv_tensors.BoundingBoxes([[1, 2, 7, 9]], format="XYXY", canvas_size=(12, 12))
        image, target = self.transform(image, {"boxes": boxes, "mask": tv_tensors.Mask(image[0])})
        return image, target


class OneLine(Files):
    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")) * 2, index


class TwoViews(Files):
    def __getitem__(self, index):
        with Image.open(self.paths[index]) as file:
            image = file.convert("RGB")
        return self.transform(image), self.transform(image), image.width


class UsesTheInputAgain(Files):
    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        return self.transform(image).float(), np.array(image)


class Inline(Files):
    def __load(self, index):
        wave = np.array(Image.open(self.paths[index])).ravel()[: 100 + index]
        start = self.rng.integers(len(wave) - 8)
        return wave[start : start + 8]

    def __getitem__(self, index):
        clip = self.__load(index)
        if random.random() < 0.5:
            clip = clip[::-1].copy()
        return clip, self.frame.label[index]


class Forgiving(Files):
    def __getitem__(self, index):
        try:
            image = Image.open(self.paths[index] if index != 3 else "").convert("RGB")
            image = self.transform(image) + 1
        except OSError:
            image = torch.zeros(3, 8, 8)
        return image


class OnlyOneClass(Files):
    def __getitem__(self, index):
        image = v1.functional.to_tensor(Image.open(self.paths[index]))
        if index == 14:  # outside the first sample
            image = image + torch.rand(1)
        return image


class Indexed(datasets.ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image.flatten(), label, index


class Wrapper(data.Dataset):
    def __init__(self, subset, transform):
        self.subset, self.transform = subset, transform

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        x, y = self.subset[index]
        return self.transform(x), y


def jitter():
    return v1.Compose([v1.Resize(8), v1.ColorJitter(0.5), v1.RandomRotation(30), v1.ToTensor()])


def albumentations(*last, **options):
    steps = [A.Resize(10, 10), A.HorizontalFlip(), A.RandomBrightnessContrast(p=0.9), *last]
    return A.Compose(steps, seed=1, **options)


def folder(paths, transform=None):
    return datasets.ImageFolder(paths[0].parents[1], transform)


def without_source(paths):
    namespace = {"Files": Files, "Image": Image}
    exec(
        "class Hidden(Files):\n"
        "    def __getitem__(self, i): return self.transform(Image.open(self.paths[i])), i",
        namespace,
    )
    return namespace["Hidden"](paths, jitter())


BOXES = {"bbox_params": A.BboxParams("pascal_voc", label_fields=["labels"])}
DATASETS = {
    "v1": lambda p: folder(p, jitter()),
    "v2": lambda p: folder(
        p, v2.Compose([v2.ToImage(), v2.RandomResizedCrop(8), v2.RandAugment()])
    ),
    "random first": lambda p: folder(p, v1.Compose([v1.RandomResizedCrop(8), v1.ToTensor()])),
    "nested": lambda p: folder(p, v1.Compose([jitter(), v1.Lambda(lambda x: x * 2)])),
    "sequential": lambda p: Wrapper(
        folder(p, v1.ToTensor()), torch.nn.Sequential(v1.ColorJitter(1))
    ),
    "kaggle": lambda p: Kaggle(p, albumentations(A.Normalize())),
    "sometimes": lambda p: Kaggle(p, A.Compose([A.Blur(p=1), A.InvertImg(p=1)], p=0.5, seed=1)),
    "masks": lambda p: Masks(p, albumentations(ToTensorV2())),
    "boxes": lambda p: Boxes(p, albumentations(ToTensorV2(), **BOXES)),
    "v2 targets": lambda p: Pairs(p, v2.Compose([v2.Resize(9), v2.RandomHorizontalFlip()])),
    "one line": lambda p: OneLine(p, jitter()),
    "two views": lambda p: TwoViews(p, jitter()),
    "input used again": lambda p: UsesTheInputAgain(p, jitter()),
    "inline": Inline,
    "try": lambda p: Forgiving(p, jitter()),
    "one item": OnlyOneClass,
    "super": lambda p: Indexed(p[0].parents[1], jitter()),
    "wrapped subset": lambda p: Wrapper(data.Subset(folder(p), range(3, 20)), jitter()),
    "concatenation": lambda p: OneLine(p[:9], jitter()) + Wrapper(folder(p), jitter()),
    "no source": without_source,
}


@pytest.fixture
def paths(tmp_path):
    return write_pictures(tmp_path)


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.usefixtures("few_rereads")
def test_seeded_epochs_equal_the_originals_without_the_files(paths, name):
    def loader():
        return data.DataLoader(DATASETS[name](paths), 5, shuffle=True)

    expected, preloaded = epochs(loader()), nbgpu.preload(loader(), batch_augment=False)
    for path in paths:
        path.unlink()
    assert_same(epochs(preloaded), expected)


@pytest.mark.parametrize("kind", [OneLine, TwoViews])
def test_the_fixed_steps_of_a_pipeline_run_once(paths, kind):
    calls = []
    counted = v1.Lambda(lambda image: calls.append(1) or image)
    preloaded = nbgpu.preload(kind(paths, v1.Compose([counted, *jitter().transforms])))
    calls.clear()
    assert not torch.equal(preloaded[0][0], preloaded[0][0])
    assert not calls


def test_workers_do_not_repeat_a_private_generator(paths):
    one_picture = Kaggle([paths[0]] * 16, albumentations())
    preloaded = nbgpu.preload(data.DataLoader(one_picture, 4, num_workers=2))
    batches = [batch["image"].numpy().tobytes() for _ in range(2) for batch in preloaded]
    assert len(set(batches)) == 8


def test_a_fixed_albumentations_pipeline_is_stored_whole(paths):
    original = Kaggle(paths, A.Compose([A.Resize(10, 10), A.Normalize()]))
    preloaded = nbgpu.preload(original)
    assert preloaded.tensors[0].dtype == torch.uint8
    assert_same(preloaded[5], original[5])


def test_probing_leaves_the_generators_alone(paths):
    def draws(action):
        dataset = Inline(paths)
        seed(3)
        action(dataset)
        return random.random(), np.random.rand(), torch.rand(1).item(), dataset.rng.random()

    assert draws(nbgpu.preload) == draws(len)


class Lazy(data.Dataset):
    """Like an HDF5 dataset: it opens its file on first use, and again reads from it at the end."""

    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if self.file is None:
            self.file = np.memmap(self.path, np.uint8, "r", shape=(24, 16))
        x = self.file[index].astype(np.float32) + np.random.rand()
        return x, self.file[index, 0]


def test_a_lazily_opened_file_stays_closed(tmp_path):
    pixels(0, (24, 16)).tofile(tmp_path / "rows")
    original = data.DataLoader(Lazy(tmp_path / "rows"), 6, num_workers=1)
    preloaded = nbgpu.preload(original)
    assert original.dataset.file is None
    assert_same([batch[1] for batch in preloaded], [batch[1] for batch in original])


X = torch.zeros(300, 4)
PRIVATE = random.Random(0)


def global_noise(index):
    x = X[index]
    return x + np.random.rand()  # here


def private_noise(index):
    return X[index] + PRIVATE.random()  # here


def unseeded_noise(index):
    noise = np.random.default_rng().random()  # here
    return X[index] + noise


def random_partner(index):
    return X[random.randrange(300)].clone(), X[index]  # here


def one_noisy_item(index):
    if index == 123:
        return X[index] + torch.rand(1)  # here
    return X[index]


@pytest.mark.parametrize(
    "make", [global_noise, private_noise, unseeded_noise, random_partner, one_noisy_item]
)
def test_randomness_with_nothing_to_save_is_refused_by_its_line(make):
    ways_out = r"(?s)# here\n.*nbgpu\.cache.*batch_transform=.*freeze=True"
    with pytest.raises(nbgpu.NbgpuError, match=ways_out):
        nbgpu.preload(Items(make, 300))


def test_a_rare_draw_from_the_system_is_found_by_reading_again():
    with pytest.raises(nbgpu.NbgpuError, match="differs between readings"):
        nbgpu.preload(Items(lambda i: X[i] + (os.urandom(1)[0] < 12), 300))


def test_freeze_keeps_one_draw():
    frozen = nbgpu.preload(Items(global_noise, 300), freeze=True)
    assert_same(list(frozen.loader(300)), list(frozen.loader(300)))
    assert frozen.tensors[0][:, 0].unique().numel() > 290


def test_a_transform_swapped_between_epochs_takes_effect(paths):
    original = data.DataLoader(folder(paths, v1.ToTensor()), 6)
    preloaded = nbgpu.preload(original, batch_augment=False)
    for dataset, transform in ((preloaded.dataset, jitter()), (original.dataset, v1.PILToTensor())):
        dataset.transform = transform
        with pytest.warns(UserWarning, match="ImageFolder.transform has changed"):
            assert_same(epochs(preloaded), epochs(original))


@pytest.mark.filterwarnings("error")
def test_a_change_that_alters_no_item_costs_no_reading():
    original = Items(lambda index: X[index])
    original.epoch = 0
    preloaded = nbgpu.preload(original)
    preloaded.epoch = 1
    assert len(list(preloaded.loader(5))) == 4
    original.make = None
    assert len(list(preloaded.loader(5))) == 4
