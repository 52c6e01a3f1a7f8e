"""Batched policies draw what the libraries draw, and then do to each image what they do."""

import copy
import random

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import chi2_contingency, ks_2samp
from timm.data import auto_augment as timm
from timm.data import create_transform
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.transforms import autoaugment, v2

import nbgpu
from nbgpu._augment.images import Images
from nbgpu._augment.policies import recognising
from nbgpu._augment.policies.operations import Op
from nbgpu._augment.step import Form
from nbgpu._augment.values import as_planes

HEIGHT, WIDTH = 46, 62
BILINEAR = v1.InterpolationMode.BILINEAR
BLENDS = (Op.BRIGHTNESS, Op.COLOUR, Op.CONTRAST, Op.SHARPNESS)


def of_timm(config, **settings):
    make = timm.rand_augment_transform if "rand" in config else timm.auto_augment_transform
    return make(config, {"translate_const": 20, "img_mean": (124, 116, 104), **settings})


@pytest.fixture(scope="module")
def photos(real_data):
    paths = sorted((real_data / "flowers" / "val").glob("*/*"))[:10]
    small = [Image.open(path).convert("RGB").resize((WIDTH, HEIGHT)) for path in paths]
    dull = [photo.point(lambda level: 40 + level // 3) for photo in small[:3]]
    nearly_flat = Image.new("RGB", (WIDTH, HEIGHT), (9, 90, 200))
    nearly_flat.putpixel((3, 3), (9, 20, 250))
    return [*small, *dull, nearly_flat]


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def op_named(name):
    name = name.replace("_", "").upper().removesuffix("REL").removesuffix("ABS")
    names = {op.name.replace("_", ""): op for op in Op}
    return {**names, "COLOR": Op.COLOUR, "INVERT": Op.SOLARIZE}[name]


def watched(step, values, monkeypatch, *, runs=True):
    """The library's results, and each image's operations as (op, amount)."""
    step, calls = copy.deepcopy(step), []

    def torchvision_call(apply, white):
        def call(image, name, amount, **settings):
            op, ours = op_named(name), amount
            if op in (Op.TRANSLATE_X, Op.TRANSLATE_Y):
                ours = -int(amount)
            calls[-1].append((op, ours * (white if op == Op.SOLARIZE else 1) + (op in BLENDS)))
            return apply(image, name, amount, **settings) if runs else image

        return call

    def timm_call(apply):
        def call(image, *amount, **settings):
            side = {"x_rel": WIDTH, "y_rel": HEIGHT}.get(apply.__name__[-5:], 1)
            calls[-1].append((op_named(apply.__name__), sum(amount) * side))
            return apply(image, *amount, **settings) if runs else image

        return call

    if isinstance(step, v2.Transform):
        apply = step._apply_image_or_video_transform
        step._apply_image_or_video_transform = torchvision_call(apply, 255)
    elif isinstance(step, torch.nn.Module):
        monkeypatch.setattr(autoaugment, "_apply_op", torchvision_call(autoaugment._apply_op, 1))
    else:
        for entry in np.ravel(step.ops if hasattr(step, "ops") else step.policy):
            entry.aug_fn = timm_call(entry.aug_fn)
    results = []
    for value in values:
        calls.append([])
        results.append(step(value))
    return results, calls


def form_of(value):
    kind = {torch.Tensor: "tensor", np.ndarray: "array"}.get(type(value), "pil")
    return Form(kind, torch.uint8, len(as_planes(value)))


def stacked(values):
    return torch.stack([as_planes(value) for value in values])


def shown_as(kind, photos):
    convert = {"L": lambda p: p.convert("L"), "tensor": v1.PILToTensor(), "array": np.array}
    return list(map(convert.get(kind, copy.copy), photos))


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (v1.TrivialAugmentWide(), "RGB"),
        (v1.TrivialAugmentWide(fill=77), "L"),
        (v1.TrivialAugmentWide(interpolation=BILINEAR), "tensor"),
        (v2.TrivialAugmentWide(interpolation=BILINEAR, fill=(1, 99, 200)), "RGB"),
        (v2.TrivialAugmentWide(interpolation=BILINEAR, fill={"others": (1, 99, 200)}), "tensor"),
        (v2.TrivialAugmentWide(), "tensor"),
        (of_timm("rand-n1-p1-m9-mstd3-inc1", interpolation=Image.BICUBIC), "RGB"),
        (of_timm("rand-n1-p1-m20-mmax20-mstd101", interpolation=Image.BILINEAR), "RGB"),
    ],
)
def test_each_operation_gives_the_originals_pixels(step, kind, photos, monkeypatch, kernels):
    values = shown_as(kind, photos) * 12
    results, calls = watched(step, values, monkeypatch)
    policy, (ops, amounts) = recognising.recognise(step, form_of(values[0])), np.transpose(calls)
    assert len(np.unique(ops)) >= 14
    ours = policy.apply(Images(stacked(values)), ops, amounts)
    wrong = ((ours.int() - stacked(results)).abs() > 1).float().mean((1, 2, 3))
    has_ties = (ops[0] >= Op.SHEAR_X) & (policy.samplings[0].interpolation == "nearest")
    assert not np.any(wrong.numpy()[~has_ties]), (ops[0, wrong > 0], wrong[wrong > 0])
    assert wrong.mean() < 0.002


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_layers_run_in_order_and_each_image_keeps_its_place(photos, memory_format, monkeypatch):
    step, values = v1.RandAugment(3), photos * 8
    results, calls = watched(step, values, monkeypatch)
    policy, (ops, amounts) = recognising.recognise(step, form_of(values[0])), np.transpose(calls)
    pixels = stacked(values).contiguous(memory_format=memory_format)
    ours = policy.apply(Images(pixels), ops, amounts)
    wrong = (ours != stacked(results)).float().mean((1, 2, 3))
    assert not wrong[(ops < Op.SHEAR_X).all(0)].any()
    assert wrong.median() == 0


@pytest.mark.parametrize(
    "step",
    [
        v1.TrivialAugmentWide(),
        v2.TrivialAugmentWide(5),
        v1.RandAugment(),
        v2.RandAugment(3, 20),
        v1.AutoAugment(v1.AutoAugmentPolicy.CIFAR10),
        v2.AutoAugment(),
        of_timm("rand-m9-mstd0.5-inc1"),
        of_timm("rand-m15-mmax20-mstd101-n3-p0.8"),
        of_timm("original-mstd0.5"),
        of_timm("v0r"),
    ],
)
def test_operations_and_amounts_have_the_originals_distribution(step, photos, monkeypatch):
    _, calls = watched(step, photos[:1] * 1500, monkeypatch, runs=False)
    policy = recognising.recognise(step, form_of(photos[0]))
    drawn = np.transpose(policy.draw(6000, HEIGHT, WIDTH))
    ours, theirs = (
        [[c for c in each if c[0] != Op.IDENTITY] for each in s] for s in (drawn, calls)
    )
    openings = [[str([int(op) for op, _ in each[:2]]) for each in side] for side in (ours, theirs)]
    counts = [
        [side.count(key) for key in sorted({*openings[0], *openings[1]})] for side in openings
    ]
    assert chi2_contingency(counts).pvalue > 1e-3
    ours, theirs = (np.array([call for each in side for call in each]) for side in (ours, theirs))
    for op in np.unique(theirs[:, 0]):
        amounts = (side[side[:, 0] == op, 1].round(4) for side in (ours, theirs))
        assert ks_2samp(*amounts, method="asymp").pvalue > 1e-4, Op(op).name


def test_timm_draws_an_interpolation_for_each_warp(photos, kernels):
    step = timm.RandAugment([timm.AugmentOp("Rotate", prob=1)], num_layers=1)
    batch = recognising.recognise(step, form_of(photos[0]))(Images(stacked(photos[:1] * 40))).pixels
    theirs = stacked([step(photos[0]) for _ in range(40)]).unique(dim=0)
    assert len(batch.unique(dim=0)) == len(theirs) == 4
    assert (batch[:, None].int() - theirs).abs().amax((2, 3, 4)).amin(1).max() <= 2


@pytest.mark.parametrize("kind", ["RGB", "L", "tensor"])
@pytest.mark.parametrize("module", [v1, v2])
def test_torchvisions_lone_curves_change_their_share_of_the_images(module, kind, photos):
    values = shown_as(kind, photos[10:13])
    for step in (
        module.RandomPosterize(3, p=1),
        module.RandomSolarize(70.5, p=1),
        module.RandomInvert(p=1),
        module.RandomAutocontrast(p=1),
        module.RandomEqualize(p=1),
        module.RandomAdjustSharpness(3, p=1),
    ):
        before, after = stacked(values * 60), stacked(list(map(step, values)) * 60)
        step.p = 0.3
        ours = recognising.recognise(step, form_of(values[0]))(Images(before.clone())).pixels
        changed = (ours != before).flatten(1).any(1)
        assert 0.18 < changed.float().mean() < 0.42
        assert (ours.int() - after)[changed].abs().max() <= (kind == "tensor")


@pytest.mark.parametrize(
    "step", [A.Posterize((2, 5), p=0.7), A.Solarize((0.4, 0.41), p=1), A.InvertImg(p=0.3)]
)
def test_albumentations_curves_give_the_same_images_as_often(step, photos):
    image = np.array(photos[0].resize((16, 16)))
    step.set_random_seed(0)
    theirs = stacked([step(image=image)["image"] for _ in range(400)])
    ours = recognising.recognise(step, form_of(image))(Images(stacked([image] * 400))).pixels
    (seen, counts), (expected, their_counts) = (
        batch.unique(dim=0, return_counts=True) for batch in (ours, theirs)
    )
    assert torch.equal(seen, expected)
    assert chi2_contingency([counts, their_counts]).pvalue > 1e-3


@pytest.mark.parametrize("step", [v1.RandomAutocontrast(1), v1.RandomEqualize(1)])
def test_curves_that_adapt_to_the_image_are_exactly_pillows(step, photos, kernels):
    ranges = np.sort(np.random.randint(256, size=(200, 2, 3)), axis=1)
    ranges[:3] = np.reshape([(0, 0), (255, 255), (0, 255)], (3, 2, 1))
    noise = [np.random.randint(low, high + 1, (HEIGHT, WIDTH, 3), np.uint8) for low, high in ranges]
    values = [*photos, *map(Image.fromarray, noise)]
    ours = recognising.recognise(step, form_of(values[0]))(Images(stacked(values))).pixels
    assert torch.equal(ours, stacked(map(step, values)))


class Photos(torch.utils.data.Dataset):
    def __init__(self, photos, transform):
        self.photos, self.transform = photos, transform

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return self.transform(self.photos[index % 10].copy())


def test_timms_training_transform_is_served_whole(photos):
    settings = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    transform = create_transform(32, is_training=True, interpolation="random", **settings)
    plain = DataLoader(Photos(photos, transform), 100)
    fixed = nbgpu.preload(plain, device="cpu", batch_augment=True)
    ours, theirs = (torch.cat(list(loader)).flatten(1) for loader in (fixed, plain))
    for measure in (torch.mean, torch.std, torch.amax):
        assert ks_2samp(*(measure(x, 1).round(decimals=4) for x in (ours, theirs))).pvalue > 1e-3


def test_what_is_not_reproduced_is_declined():
    pil, altered = Form("pil", torch.uint8, 3), of_timm("rand-m9")
    altered.ops[3].aug_fn = lambda image, *_, **__: image
    for step in (of_timm("3a"), of_timm("rand-t3a"), altered, of_timm("rand-tweights")):
        assert recognising.recognise(step, pil) is None
    assert recognising.recognise(v2.RandAugment(), Form("tensor", torch.float32, 3)) is None
