"""What people put in their pipelines beside the libraries' own steps, and what they are told."""

import random
import warnings
from functools import partial

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.transforms import v2

import nbgpu
from tests.feed.helpers import Items, pixels

FIXES = pytest.mark.parametrize(
    "fix", [nbgpu.preload, nbgpu.prefetch, partial(nbgpu.cache, gpu="1MB")]
)


def loader_of(*steps, mode="RGB"):
    pipeline = T.Compose(list(steps))
    return DataLoader(Items(lambda i: pipeline(Image.fromarray(pixels(i)).convert(mode)), 9), 4)


def flip():
    """It draws, and yet its result is known."""
    return T.RandomHorizontalFlip(1)


def assert_serves_the_original(fixed, original):
    for _ in range(2):
        torch.testing.assert_close(list(fixed), list(original), check_device=False)


@FIXES
@pytest.mark.parametrize(
    "steps",
    [
        [T.Lambda(lambda x: x * 2 - 1)],
        [v2.Lambda(lambda x: x.repeat(3, 1, 1)), T.Normalize([0.1, 0.2, 0.3], [1, 2, 3])],
        [lambda x: x.expand(3, -1, -1), T.Normalize([0.1, 0.2, 0.3], [1, 2, 3])],
        [lambda x: x.mul_(255).transpose(1, 2), flip()],
        [torch.nn.Sequential(T.RandomVerticalFlip(1), T.Normalize([0.5], [2]))],
    ],
)
def test_simple_functions_and_a_sequential_are_batched(fix, steps):
    original = loader_of(flip(), T.ToTensor(), *steps, mode="L")
    assert_serves_the_original(fix(original, batch_augment=True), original)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + random.random(),
        lambda x, draw=random.random: x + draw(),
        (lambda draw: lambda x: x + draw())(random.random),
        lambda x: x / x.max(),
        lambda x: x + x,
        lambda x: x * 2 if x[0, 0, 0] > 0.5 else x,
    ],
)
def test_a_function_that_draws_or_looks_at_the_values_is_not(function):
    with pytest.raises(nbgpu.NbgpuError, match="Lambda has no batched version"):
        nbgpu.preload(loader_of(flip(), T.ToTensor(), T.Lambda(function)), batch_augment=True)


def half_turn(degrees):
    return 180.0 + float(torch.randint(1, (1,)))


@pytest.mark.parametrize("how", ["hook", "instance", "class"])
def test_a_step_that_was_made_to_do_something_else_still_does_it(how, monkeypatch, capsys):
    step = T.RandomRotation(1e-6 if how == "hook" else 30)
    if how == "hook":
        step.register_forward_hook(lambda _, __, image: image.point(lambda value: 255 - value))
    elif how == "instance":
        step.get_params = half_turn
    else:
        monkeypatch.setattr(T.RandomRotation, "get_params", staticmethod(half_turn))
    original = loader_of(step, T.ToTensor())
    assert_serves_the_original(nbgpu.preload(original), original)
    assert "RandomRotation has a hook or a method of yours" in capsys.readouterr().out


class GaussianBlur:
    def __call__(self, image):
        return image


def arrays(step, dtype, shape=(8, 8)):
    pipeline = A.Compose([A.HorizontalFlip(), step])
    return DataLoader(Items(lambda i: pipeline(image=np.full(shape, i, dtype))["image"], 9), 4)


@pytest.mark.parametrize("fix", [nbgpu.preload, partial(nbgpu.cache, gpu="1MB")])
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: loader_of(flip(), GaussianBlur(), T.ToTensor()), "your GaussianBlur has no"),
        (lambda: loader_of(flip(), T.ToTensor(), mode="RGBA"), "a PIL image of mode RGBA"),
        (lambda: arrays(A.ToFloat(), "uint16"), "they get uint16 values"),
        (lambda: arrays(A.Rotate(), "float64"), "Rotate has no batched version for float64"),
        (lambda: arrays(A.Transpose(p=1), "uint8", (8, 6)), r"Transpose .* of shape \(8, 6\)"),
    ],
)
def test_the_cause_is_named_where_the_docs_list_the_step(fix, make, words):
    with pytest.raises(nbgpu.NbgpuError, match=words):
        fix(make(), batch_augment=True)


@pytest.mark.parametrize("widen", [0, 1])
@pytest.mark.parametrize("turn", [A.Transpose(), A.RandomRotate90(), A.D4()])
def test_oblong_images_are_turned_before_a_resize(turn, widen):
    pipeline = A.Compose([turn, A.Resize(4, 4, interpolation=0)], seed=0)
    dataset = Items(lambda i: pipeline(image=pixels(i, (4, 8 + 4 * i * widen, 3)))["image"], 3)
    for seed in range(4):  # the draws made while recognising must not decide
        torch.manual_seed(seed)
        loader = nbgpu.preload(DataLoader(dataset, 3), batch_augment=True)
    ours = {image.cpu().numpy().tobytes() for _ in range(150) for image in next(iter(loader))}
    assert ours == {dataset[index].tobytes() for _ in range(150) for index in range(3)}


def test_a_rare_draw_that_is_wound_back_is_not_frozen():
    pipeline = T.Compose([T.RandomHorizontalFlip(0.03), T.ToTensor()])

    def pair(index):
        image = Image.fromarray(pixels(index))
        with torch.random.fork_rng(devices=[]):
            first = pipeline(image)
        return first, pipeline(image)

    with pytest.raises(nbgpu.NbgpuError, match="Ways out"):
        nbgpu.preload(DataLoader(Items(pair, 200), 100))


def test_taking_turns_is_said_once():
    loader = nbgpu.prefetch(DataLoader(Items(lambda _: torch.rand(1), 12), 2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            for _ in loader:
                torch.rand(1)
    assert len(caught) == 1
