"""`preload(shrink=n)`."""

import random

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import v2

import nbgpu
from nbgpu._errors import NbgpuError, NbgpuWarning

pytestmark = pytest.mark.usefixtures("few_rereads")

NOISE = np.random.default_rng(0).integers(256, size=(6, 96, 128, 3), dtype=np.uint8)
CLASSES = (NOISE[:, ::8, ::8, 0] % 3 * 100).repeat(8, 1).repeat(8, 2)


class Made(Dataset):
    def __init__(self, make, length=6):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def photo(index):
    return Image.fromarray(NOISE[index])


def small(index):
    return np.array(photo(index).resize((32, 24), Image.Resampling.BILINEAR))


def preload(make, shrink=24, **options):
    return nbgpu.preload(Made(make), shrink=shrink, device="cpu", **options)


def gap(ours, theirs):
    return np.abs(np.asarray(ours, float) - np.asarray(theirs, float)).max()


KINDS = {
    "pil": lambda x: Image.fromarray(x),
    "grey pil": lambda x: Image.fromarray(x[..., 0]),
    "array": lambda x: x,
    "reversed array": lambda x: x[..., ::-1],
    "grey array": lambda x: x[..., 1],
    "16 bits": lambda x: x[..., :1].astype(np.uint16),
    "tensor": lambda x: torch.tensor(x).permute(2, 0, 1),
    "floats": lambda x: torch.tensor(x).permute(2, 0, 1).float(),
    "tv": lambda x: tv_tensors.Image(torch.tensor(x).permute(2, 0, 1)),
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_images_are_scaled_as_pillow_does_and_keep_their_kind(kind):
    image, label = preload(lambda i: (kind(NOISE[i]), i))[4]
    expected = kind(small(4))
    assert (type(image), np.asarray(image).dtype) == (type(expected), np.asarray(expected).dtype)
    assert gap(image, expected) <= 1
    assert label == 4


def test_real_photos_are_shrunk_and_smaller_ones_stay(real_data):
    paths = sorted((real_data / "flowers").rglob("*.jpg"))[::17]
    shrunk = nbgpu.preload(Made(lambda i: Image.open(paths[i]), len(paths)), shrink=300)
    originals = [Image.open(path) for path in paths]
    assert {min(each.size) > 300 for each in originals} == {True, False}
    for image, original in zip(shrunk, originals, strict=True):
        assert min(image.size) == min(*original.size, 300)
        assert gap(image, original.resize(image.size, Image.Resampling.BILINEAR)) <= 2


def test_bare_tensors_are_shrunk_and_not_shared():
    images = torch.tensor(NOISE).permute(0, 3, 1, 2)
    shrunk = nbgpu.preload(TensorDataset(images), shrink=24, device="cpu")
    assert shrunk.tensors[0].shape == (6, 3, 24, 32)
    assert nbgpu.preload(shrunk, shrink=24) is shrunk


MASKS = {
    "pil": Image.fromarray,
    "bytes": lambda m: m,
    "long": lambda m: torch.tensor(m).long(),
    "float": lambda m: m.astype(np.float32),
    "coloured": lambda m: np.stack([m, 200 - m, m], -1),
    "instances": lambda m: np.stack([m == value for value in (0, 100, 200, 1, 2, 3)]),
}


@pytest.mark.parametrize("kind", MASKS.values(), ids=MASKS)
def test_masks_are_not_blended(kind):
    image, mask = preload(lambda i: (NOISE[i], kind(CLASSES[i])))[2]
    assert gap(image, small(2)) <= 1
    assert gap(mask, kind(CLASSES[2, 2::4, 2::4])) == 0


def test_a_second_grey_photo_is_no_mask():
    _, second = preload(lambda i: (NOISE[i, ..., 0], NOISE[i, ..., 1]))[2]
    assert gap(second, small(2)[..., 1]) <= 1


@pytest.mark.parametrize("batch_augment", [True, False])
def test_augmentation_stays_fresh_on_the_shrunk_images(batch_augment):
    flip = T.Compose([T.RandomHorizontalFlip(), T.PILToTensor()])
    loader = DataLoader(Made(lambda i: flip(photo(i))), 6)
    loader = nbgpu.preload(loader, shrink=24, batch_augment=batch_augment, device="cpu")
    firsts = [next(iter(loader))[0].permute(1, 2, 0) for _ in range(30)]
    flips = {(gap(x, small(0)) <= 1, gap(x, small(0)[:, ::-1]) <= 1) for x in firsts}
    assert flips == {(True, False), (False, True)}


def test_a_mask_stays_on_its_image_through_albumentations():
    steps = A.Compose([A.RandomCrop(16, 16), A.HorizontalFlip(), ToTensorV2()])

    def read(index):
        made = steps(image=np.stack([CLASSES[index]] * 3, -1), mask=CLASSES[index])
        return made["image"], made["mask"].long()

    images, masks = next(iter(nbgpu.preload(DataLoader(Made(read), 6), shrink=48, device="cpu")))
    assert masks.shape == (6, 16, 16)
    assert set(masks.unique().tolist()) == {0, 100, 200}
    assert gap(images[:, 0], masks) <= 50  # only the image's edges are blended


def test_a_crop_written_by_hand_sees_the_shrunk_size():
    def read(index):
        image, label = photo(index), 40 + index
        left = random.randint(0, image.width - 32)
        return np.array(image.crop((left, 0, left + 32, 24))), label

    image, label = preload(read)[3]
    assert gap(image, small(3)) <= 1
    assert label == 43


def test_torchvisions_boxes_are_scaled_and_fractions_need_nothing():
    flip = v2.Compose([v2.RandomVerticalFlip(1e-9), v2.ToImage()])

    def read(index):
        boxes = tv_tensors.BoundingBoxes([[8.0, 16, 64, 80]], format="XYXY", canvas_size=(96, 128))
        return *flip(photo(index), boxes), np.array([0.25, 0.5])

    image, boxes, centre = preload(read)[0]
    assert (image.shape[1:], tuple(boxes.canvas_size)) == ((24, 32), (24, 32))
    assert (boxes.tolist(), centre.tolist()) == ([[2, 4, 16, 20]], [0.25, 0.5])


BOXED = A.Compose([A.HorizontalFlip(), A.Resize(16, 16)], A.BboxParams("pascal_voc"))


def with_boxes(index):
    return BOXED(image=NOISE[index].copy(), bboxes=[[10, 20, 60, 80, 1]])


def measured_early(index):
    image = photo(index)
    room = image.width - 16
    left = random.randint(0, room)
    return np.array(image.crop((left, 0, left + 16, 16)))


def mask_read_late(index):
    image = photo(index)
    is_flipped = random.random() < 0.5
    return image, CLASSES[index, :, ::-1] if is_flipped else CLASSES[index]


def point_read_late(index):
    image = photo(index)
    noise = random.random()
    return image, noise, np.array([64, 48]) / image.size


@pytest.mark.parametrize(
    "read",
    [
        with_boxes,
        measured_early,
        mask_read_late,
        point_read_late,
        lambda i: (photo(i), torch.tensor([[30.0, 70.0]])),
        lambda i: (photo(i), 30, 70),
        lambda i: {"image": photo(i), "width": 128},
        lambda i: (photo(i), photo(i).resize((64, 48))),
    ],
)
def test_what_would_no_longer_match_is_refused(read):
    with pytest.raises(NbgpuError, match=r"shrink= cannot be used.*Resize the image"):
        preload(read)


def test_a_box_outside_the_sample_is_refused():
    dataset = Made(lambda i: (photo(0), [[10, 10, 50, 60]] * (i == 33)), 50)
    with pytest.raises(NbgpuError, match="in item 33 seems to be in pixels"):
        nbgpu.preload(dataset, shrink=24)


def test_numbers_beside_an_image_of_fixed_size_are_left_alone():
    crop = T.Compose([T.RandomResizedCrop(16), T.ToTensor()])
    image, features = preload(lambda i: (crop(photo(i)), torch.tensor([45.0, 80.0])))[0]
    assert (image.shape, features.tolist()) == ((3, 16, 16), [45, 80])


def through(*steps):
    pipeline = T.Compose([*steps, T.ToTensor()])
    return lambda index: pipeline(photo(index))


def sliced(index):
    image = np.array(photo(index))
    top = random.randint(0, 1) * 0
    return image[top : top + 40, :40]


@pytest.mark.parametrize(
    ("read", "least"),
    [
        (through(T.RandomCrop(40)), 40),
        (through(T.RandomCrop((30, 80))), 60),
        (through(T.RandomHorizontalFlip(), T.CenterCrop(40)), 40),
        (sliced, 40),
    ],
)
def test_a_crop_that_would_not_fit_names_the_least_size(read, least):
    with pytest.raises(NbgpuError, match=f"shrink={least} or more"):
        preload(read)
    assert preload(read, least)[0].shape == read(0).shape


@pytest.mark.parametrize("shrink", [0, -3, 2.5, True, "224", (224, 224)])
def test_a_bad_size_is_refused(shrink):
    with pytest.raises(NbgpuError, match="such as 256"):
        preload(photo, shrink)


def test_data_without_images_is_refused():
    with pytest.raises(NbgpuError, match="no images to shrink"):
        nbgpu.preload(torch.rand(10, 128, 64), shrink=24)


def test_a_change_is_followed_at_the_same_size_even_in_mid_epoch():
    dataset = Made(lambda i: NOISE[i].copy())
    loader = nbgpu.preload(DataLoader(dataset, 3), shrink=24, device="cpu")
    batches = iter(loader)
    next(batches)
    dataset.make = lambda i: NOISE[5 - i].copy()
    with pytest.warns(NbgpuWarning, match="read again"):
        assert gap(next(batches)[0], small(2)) <= 1
    assert gap(next(iter(loader))[0], small(5)) <= 1


def test_the_net_compares_shrunk_images(tmp_path):
    photo(0).save(tmp_path / "0.png")
    dataset = Made(lambda i: np.array(Image.open(f"{tmp_path}/{i // 6}.png")))
    data = nbgpu.preload(dataset, shrink=24)._store.data
    assert data.reader.stale_item(data.storage.holds, [3]) is None
    photo(1).save(tmp_path / "0.png")
    assert data.reader.stale_item(data.storage.holds, [3]) == 3


def test_a_refusal_for_memory_names_shrink_only_for_large_images():
    for side, is_named in ((300, True), (64, False)):
        with pytest.raises(NbgpuError, match="will not fit") as refusal:
            nbgpu.preload(Made(lambda _, n=side: np.zeros((n, n, 3), np.uint8), 10**9))
        assert ("shrink=256" in str(refusal.value)) == is_named


def test_fastai_crops_shrunk_images_and_masks(tmp_path):
    vision = pytest.importorskip("fastai.vision.all")
    for index in range(6):
        photo(index).save(tmp_path / f"{index}.png")
    dls = vision.DataBlock(
        (vision.ImageBlock, vision.MaskBlock),
        get_items=vision.get_image_files,
        get_y=lambda path: CLASSES[int(path.stem)],
        item_tfms=vision.Resize(24),
    ).dataloaders(tmp_path, bs=4, num_workers=0, device="cpu")
    shrunk = nbgpu.preload(dls, shrink=24)
    images, masks = shrunk.one_batch()
    assert (type(images), images.shape) == (vision.TensorImage, (4, 3, 24, 24))
    assert (type(masks), set(masks.unique().tolist())) == (vision.TensorMask, {0, 100, 200})
    assert shrunk.train._nbgpu_feed.store.data.storage._places[:, 2].max() < 6 * 32 * 24 * 6
