"""A segmentation dataset, and the ways in which people write the end of its `__getitem__`."""

import albumentations as A
import numpy as np
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image
from torch import from_numpy
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from nbgpu._batches import flatten

MEAN = np.array([0.4, 0.5, 0.6])


class Shapes(Dataset):
    """Each mask is 1 just where its image's first channel is bright. `p` is that of the flips."""

    scale = 255

    def __init__(self, reading, p=0.5, crop=12):
        self.reading = reading
        steps = [A.CenterCrop(14, 14), A.RandomCrop(crop, crop), A.HorizontalFlip(p=p)]
        self.arrays = A.Compose(steps, seed=1)
        self.tensors = A.Compose([*steps, A.Normalize(0, 1), ToTensorV2()], seed=1)
        self.finish = A.Compose([A.Normalize(0, 1), ToTensorV2(transpose_mask=True)])
        self.center, self.crop = v2.CenterCrop(14), v2.RandomCrop(crop)
        self.flip = v2.RandomHorizontalFlip(p)
        to_float = v2.ToDtype(torch.float32, scale=True)
        self.v2 = v2.Compose([v2.ToImage(), self.center, self.crop, self.flip, to_float])
        self.v1 = v1.Compose([v1.CenterCrop(14), v1.RandomCrop(crop), v1.RandomHorizontalFlip(p)])
        self.to_tensor = v1.ToTensor()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        image = np.random.RandomState(index).randint(256, size=(16, 16, 3)).astype(np.uint8)
        return self.reading(self, image, (image[..., 0] > 127).astype(np.uint8), index)


def as_it_comes(self, image, mask, index):
    return self.tensors(image=image, mask=mask)


def long_mask(self, image, mask, index):
    out = self.tensors(image=image, mask=mask)
    return out["image"], out["mask"].long(), index


def mask_with_a_channel(self, image, mask, index):
    out = self.tensors(image=image, mask=mask * 255)
    return out["image"].float(), (out["mask"] / self.scale > 0.5).unsqueeze(0).float()


def by_numpy(self, image, mask, index):
    out = self.arrays(image=image, mask=mask)
    image = np.transpose(out["image"] / 255, (2, 0, 1)).astype(np.float32)
    return torch.tensor(image, dtype=torch.float), out["mask"][None]


def with_questions(self, image, mask, index):
    out = self.arrays(image=image, mask=mask)
    image, mask = out["image"], out["mask"]
    if isinstance(image, np.ndarray):
        image = torch.from_numpy(image).permute(2, 0, 1).float()
        image /= 255
    if not torch.is_tensor(mask):
        mask = from_numpy(mask).type(torch.LongTensor)
    return image, mask[None] if len(mask.shape) == 2 else mask


def second_compose(self, image, mask, index):
    out = self.finish(**self.arrays(image=image, mask=mask[..., None]))
    return out["image"], out["mask"]


def then_to_tensor(self, image, mask, index):
    out = self.arrays(image=image, mask=mask)
    return self.to_tensor(out["image"]), np.expand_dims(out["mask"], 0), 1 - out["mask"]


def v2_mask(self, image, mask, index):
    image, mask = self.v2(Image.fromarray(image), tv_tensors.Mask(mask))
    return image, mask.to(torch.int64)


def v2_target(self, image, mask, index):
    target = {"mask": tv_tensors.Mask(mask[None]), "label": torch.tensor(index), "id": index}
    return self.v2(tv_tensors.Image(image.transpose(2, 0, 1)), target)


def single_steps(self, image, mask, index):
    image, mask = tv_tensors.Image(image.transpose(2, 0, 1)), tv_tensors.Mask(mask)
    image, mask = self.flip(*self.crop(*self.center(image, mask)))
    return image / 255, mask


def v2_label(self, image, mask, index):
    return self.v2(Image.fromarray(image), index)


def two_views(self, image, mask, index):
    first, second = (self.to_tensor(self.v1(Image.fromarray(image))) for _ in range(2))
    return second, first


def by_hand(self, image, mask, index):
    image = np.array(self.v1(Image.fromarray(image)), dtype=np.float32) / 255.0
    return ((image - MEAN) / 0.25).transpose(2, 0, 1), index


WITH_MASKS = [
    *(as_it_comes, long_mask, mask_with_a_channel, by_numpy, with_questions, second_compose),
    *(then_to_tensor, v2_mask, v2_target, single_steps),
]
READINGS = [*WITH_MASKS, v2_label, two_views, by_hand]


def overlap(batch):
    """The share of pixels at which the masks of a batch agree with its images."""
    images, masks = flatten(batch)[0][:2]
    return float(((images[:, 0] > 0.5) == masks.reshape(images[:, 0].shape)).float().mean())
