"""Policies, blur, noise and erasing on the card: the CPU's pixels, in few launches and no wait."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from nbgpu._augment.images import Images
from nbgpu._augment.recognising import Example, recognise

pytestmark = pytest.mark.gpu
A, timm = pytest.importorskip("albumentations"), pytest.importorskip("timm.data")
NOISE = np.random.default_rng(0).integers(30, 200, (256, 32, 32, 3), dtype=np.uint8)
PIL, ARRAY, TENSOR = Image.fromarray(NOISE[0]), NOISE[0], torch.from_numpy(NOISE[0]).movedim(2, 0)
STEPS = {  # with what they take, and their most launches
    "TrivialAugmentWide": (v1.TrivialAugmentWide(), PIL, 37),
    "on tensors": (v2.TrivialAugmentWide(), TENSOR, 37),
    "timm": (timm.rand_augment_transform("rand-m9-n1-p1-inc1", {"interpolation": 2}), PIL, 37),
    "timm, with random interpolation": (timm.rand_augment_transform("rand-m9-n1-p1", {}), PIL, 46),
    "GaussianBlur": (v2.GaussianBlur((5, 9)), PIL, 7),
    "MotionBlur": (A.MotionBlur(p=1), ARRAY, 6),
    "RandomErasing": (v1.RandomErasing(value=(1, 2, 3)), TENSOR, 2),
    "CoarseDropout": (A.CoarseDropout((1, 12)), ARRAY, 4),
}
DRAWN_ON_THE_CARD = {
    "GaussNoise": (A.GaussNoise(p=1), ARRAY, 9),
    "random fill": (A.Erasing(fill="random"), ARRAY, 3),
}


def batch(device, count=256):
    return Images(torch.from_numpy(NOISE[:count]).movedim(3, 1).to(device, copy=True))


@pytest.mark.parametrize("name", STEPS)
def test_the_card_gives_the_cpus_pixels_under_autocast_and_a_default_device(name):
    step, value, _ = STEPS[name]
    chain, results = recognise([step], Example(value))[0], []
    for device in ("cpu", "cuda"):
        images = batch(device, 96)
        torch.manual_seed(0)
        with torch.autocast(device), torch.device("cuda"):
            results.append(chain(images).pixels.cpu().int())
    is_off = (results[0] - results[1]).abs() > 1
    assert is_off.float().mean((1, 2, 3)).quantile(0.9) == 0  # but for ties in a warp
    assert is_off.float().mean() < 1e-3


def test_noise_on_the_card_has_the_deviation_asked_for():
    chain, _ = recognise([A.GaussNoise((0.04, 0.04), (0.1, 0.1), p=1)], Example(ARRAY))
    noise = chain(batch("cuda", 16)).pixels.float() - batch("cuda", 16).pixels
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((25, 10.2), abs=0.3)


@pytest.mark.parametrize("name", STEPS | DRAWN_ON_THE_CARD)
def test_a_batch_takes_few_launches_and_no_wait(name, counts):
    step, value, most = (STEPS | DRAWN_ON_THE_CARD)[name]
    torch.manual_seed(0)
    chain, images = recognise([step], Example(value))[0], batch("cuda")
    chain(batch("cuda"))  # uploads the tables
    with counts() as asked:
        chain(images)
    assert asked.launches <= most
    assert asked.syncs == 0
    assert asked.upload_bytes < NOISE.size / 4
