"""Crops, resizes and warps on the card: the CPU's pixels, in few launches and bounded memory."""

import numpy as np
import pytest
import torch
from torchvision import transforms as v1

from nbgpu._augment import tensors
from nbgpu._augment.geometry.recognising import recognise
from nbgpu._augment.images import Images
from nbgpu._augment.policies.choices import Chain
from nbgpu._augment.step import Form

pytestmark = pytest.mark.gpu
BILINEAR, BICUBIC = v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC
FLIP = v1.RandomHorizontalFlip()
CENTRE = v1.CenterCrop(32)
PIPELINES = {  # with the most launches, for images of one size and for those that differ
    "crop": ([v1.RandomCrop(32), FLIP], 3, 3),
    "padded crop": ([v1.RandomCrop(32, 9), FLIP], 8, 14),
    "reflected crop": ([v1.RandomCrop(32, 9, padding_mode="reflect"), FLIP], 9, 20),
    "resized crop": ([v1.RandomResizedCrop(32), FLIP], 20, 20),
    "bicubic resize": ([FLIP, v1.Resize((24, 30), BICUBIC)], 24, 24),
    "rotation": ([v1.RandomRotation(30, fill=9), CENTRE], 13, 20),
    "bilinear affine": ([v1.RandomAffine(30, shear=9, interpolation=BILINEAR), CENTRE], 15, 28),
    "bicubic rotation": ([v1.RandomRotation(30, BICUBIC, fill=9), CENTRE], 22, 35),
}


def stored(sizes, device, masks=0):
    ends = np.cumsum(sizes.prod(1))
    starts, noise = ends - sizes.prod(1), np.random.default_rng(0)
    pixels = torch.from_numpy(noise.integers(256, size=3 * ends[-1], dtype=np.uint8)).to(device)
    layers = [(pixels, 3 * starts, 3), *[(pixels.long(), starts, 1)] * masks]
    return Images.packed(sizes, layers)


def chain(steps):
    return Chain([recognise(step, Form("pil", torch.uint8, 3)) for step in steps])


def sizes_of(count, differ):
    return 40 + differ * np.random.default_rng(0).integers(20, size=(count, 2))


@pytest.mark.parametrize("differ", [False, True])
@pytest.mark.parametrize("name", PIPELINES)
def test_the_card_gives_the_cpus_pixels_under_autocast_and_a_default_device(name, differ):
    results = []
    for device in ("cpu", "cuda"):
        images = stored(sizes_of(6, differ), device, masks=1)
        torch.manual_seed(0)
        with torch.autocast(device), torch.device("cuda"):
            after = chain(PIPELINES[name][0])(images)
            results.append([layer.cpu().long() for layer in (after.pixels, *after.masks)])
    for on_cpu, on_card, tolerance in zip(*results, (2, 0), strict=True):
        assert ((on_cpu - on_card).abs() > tolerance).float().mean() < 1e-3


@pytest.mark.parametrize("differ", [False, True])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_batch_takes_few_launches_and_no_wait(name, differ, counts):
    steps, *limits = PIPELINES[name]
    step, images = chain(steps), stored(sizes_of(64, differ), "cuda")
    step(images)  # uploads the tables
    with counts() as asked:
        pixels = step(images).pixels
    assert asked.launches <= limits[differ]
    assert asked.syncs == 0
    assert asked.upload_bytes < 512 * len(pixels)


@pytest.mark.parametrize(
    "step", [v1.Resize((32, 32)), v1.RandomRotation(9, BILINEAR), v1.RandomRotation(9, BICUBIC)]
)
def test_scratch_memory_is_bounded(step, monkeypatch):
    monkeypatch.setattr(tensors, "scratch_floats", lambda _: 1_000_000)
    images = stored(sizes_of(128, differ=True) + 60, "cuda")
    torch.cuda.reset_peak_memory_stats()
    after = chain([step])(images)
    assert len(after) == 128
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1.5 * 4_000_000
