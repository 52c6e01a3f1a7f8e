"""Batched blur and noise have the libraries' pixels and distributions."""

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms as v1
from torchvision.transforms import v2

from nbgpu._augment.effects import blur, filtering, recognising
from nbgpu._augment.images import Images
from nbgpu._augment.step import Form
from nbgpu._augment.values import as_planes, kind_of


@pytest.fixture(scope="module")
def photo(real_data):
    path = min((real_data / "flowers" / "val").glob("*/*"))
    return Image.open(path).convert("RGB").resize((62, 45))


@pytest.fixture(params=["sum_lines", "convolve"])
def kernel(request, monkeypatch):
    monkeypatch.setattr(blur, "sum_lines", getattr(filtering, request.param))


def both(step, value, count):
    """Our results and the library's, as float batches."""
    torch.manual_seed(0)
    planes = as_planes(value)
    batched = recognising.recognise(step, Form(kind_of(value), planes.dtype, len(planes)))
    with torch.autocast("cpu"):
        ours = batched(Images(torch.stack([planes] * count))).pixels
    if isinstance(step, A.BasicTransform):
        step.set_random_seed(0)
        theirs = [step(image=value, force_apply=True)["image"] for _ in range(count)]
    else:
        theirs = [step(value) for _ in range(count)]
    assert ours.dtype == planes.dtype
    white = 1 if planes.is_floating_point() else 255
    return ours / white, torch.stack(list(map(as_planes, theirs))) / white


def as_floats(photo):
    return np.array(photo, np.float32) / 200  # the brightest are beyond white


@pytest.mark.parametrize(
    ("step", "convert"),
    [
        (v1.GaussianBlur(23, 1.7), Image.Image.copy),
        (v1.GaussianBlur((3, 9), 2.0), v1.ToTensor()),
        (v2.GaussianBlur((7, 1), 0.9), v1.PILToTensor()),
        (v2.GaussianBlur(5, 1.2), v1.Grayscale()),
        (A.GaussianBlur(sigma_limit=(2.2, 2.2)), np.array),
        (A.GaussianBlur((4, 4), (3, 3)), as_floats),
        (A.GaussianBlur(sigma_limit=(3, 3)), lambda photo: np.array(photo)[20:26, 20:25].copy()),
        (A.Blur((5, 5)), as_floats),
        (A.MotionBlur((9, 9), False, (25, 25), (0.4, 0.4)), np.array),
        (A.MotionBlur((7, 7), False, (200, 200), (-0.7, -0.7)), as_floats),
    ],
)
def test_a_blur_gives_the_originals_pixels(step, convert, photo, kernel):
    ours, theirs = both(step, convert(photo), 3)
    assert (ours - theirs).abs().max() < 1.01 / 255


@pytest.mark.parametrize(
    "step",
    [v2.GaussianBlur(9), A.GaussianBlur(), A.GaussianBlur((0, 8)), A.Blur(), A.MotionBlur((3, 9))],
)
def test_kernels_have_the_originals_distribution(step, kernel):
    point = np.zeros((25, 25, 3), np.float32)
    point[12, 12] = 1
    value = point if isinstance(step, A.BasicTransform) else as_planes(point)
    offsets = torch.arange(-12.0, 13)
    y, x = offsets[:, None], offsets
    ours, theirs = both(step, value, 500)
    for weights in (x, y, x * x, y * y, x * y, (x == 0) & (y == 0)):
        moments = (
            (side * weights).mean(1).sum((1, 2)).round(decimals=3) for side in (ours, theirs)
        )
        assert ks_2samp(*moments, method="asymp").pvalue > 1e-3


@pytest.mark.parametrize(
    ("step", "convert"),
    [
        (v2.GaussianNoise(0.05, 0.2), v1.ToTensor()),
        (v2.GaussianNoise(clip=False), v1.ToTensor()),
        (v2.GaussianNoise(sigma=0.01), v1.PILToTensor()),
        (A.GaussNoise(), np.array),
        (A.GaussNoise((0.01, 0.05), (-0.1, 0.2), per_channel=False), np.array),
        (A.GaussNoise((0.1, 0.2)), as_floats),
    ],
)
def test_noise_has_the_originals_distribution(step, convert, photo):
    value = convert(photo.resize((24, 16)))
    clean = as_planes(value) / (255 if as_planes(value).dtype == torch.uint8 else 1)
    ours, theirs = (side - clean for side in both(step, value, 400))
    for measure in (
        lambda noise: noise.mean((1, 2, 3)),
        lambda noise: noise.std((1, 2, 3)),
        lambda noise: noise.amax((1, 2, 3)).round(decimals=4),
        lambda noise: noise.diff(dim=1).std((1, 2, 3)).round(decimals=4),
        lambda noise: noise[:, 0, 8, 8].round(decimals=4),
    ):
        assert ks_2samp(measure(ours), measure(theirs), method="asymp").pvalue > 1e-3
