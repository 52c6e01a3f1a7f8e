"""Datasets whose batches show which image they came from, and what was drawn for it."""

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

SIDE, COUNT, BATCH_SIZE = 12, 40, 8


def picture(index, side=SIDE):
    """Red is the index, and green rises to the right."""
    pixels = np.full((side, side, 3), index, np.uint8)
    pixels[..., 1] = np.linspace(0, 255, side)
    return Image.fromarray(pixels)


class Pictures(Dataset):
    def __init__(self, *first, p=0.5, sides=()):
        self.flip, self.sides, self.offset = transforms.RandomHorizontalFlip(p), dict(sides), 0
        self.transform = transforms.Compose([*first, self.flip, transforms.ToTensor()])

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        image = self.transform(picture(index, self.sides.get(index, SIDE)))
        return image, index + self.offset, f"{index}.png"


def loader_of(dataset, **options):
    return DataLoader(dataset, BATCH_SIZE, **options)


def flips(batches, offset=0):
    """Whether each serving of each sample is flipped. Its fields must belong together."""
    found = {}
    for images, labels, names in batches:
        assert (images.dtype, images.shape[1:]) == (torch.float32, (3, SIDE, SIDE))
        indices = (images[:, 0, 0, 0] * 255).round().int().tolist()
        assert [index + offset for index in indices] == labels.tolist()
        assert [f"{index}.png" for index in indices] == list(names)
        for index, image in zip(indices, images, strict=True):
            found.setdefault(index, []).append(bool(image[1, 0, 0] > image[1, 0, -1]))
    assert sorted(found) == list(range(COUNT))
    return found


def flipped(batches, offset=0):
    return {each for servings in flips(batches, offset).values() for each in servings}
