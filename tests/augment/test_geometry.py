"""Batched crops, resizes and warps give the libraries' pixels, with their distributions."""

import dataclasses
import pickle
import random
import warnings

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from timm.data.transforms import RandomResizedCropAndInterpolation as TimmCrop
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from nbgpu._augment.geometry import warping, warps, windows
from nbgpu._augment.geometry.recognising import recognise
from nbgpu._augment.images import Images
from nbgpu._augment.policies.choices import Chain, Sometimes
from nbgpu._augment.step import Form, library_of
from nbgpu._augment.values import as_planes

NEAREST, BILINEAR, BICUBIC = (InterpolationMode(m) for m in ("nearest", "bilinear", "bicubic"))
BY_CLASS = {tv_tensors.Mask: 255, "others": 9}
TIES = 1e-3  # of an image's pixels may be ties, where a warp takes the nearest pixel or the fill
with warnings.catch_warnings(action="ignore"):
    SHIFT_SCALE_ROTATE = A.ShiftScaleRotate(0.1, 0.2, 30, border_mode=1, p=1)


def torchvision_steps(t):
    yield from (t.RandomHorizontalFlip(1), t.RandomVerticalFlip(1))
    yield from (t.CenterCrop((51, 60)), t.CenterCrop((201, 60)), t.Pad([3, -2], fill=7))
    for mode in ("constant", "edge", "reflect", "symmetric"):
        yield t.Pad([1, 2, 3, 4], fill=200, padding_mode=mode)
    for mode in (NEAREST, BILINEAR, BICUBIC):
        yield from (t.Resize((36, 40), mode), t.Resize(150, mode))
    for mode in (NEAREST, BILINEAR):
        yield t.RandomRotation((-25, -25), mode)
        yield t.RandomRotation((70, 70), mode, center=(30, 41), fill=120)
        yield t.RandomAffine((9, 9), None, (0.83, 0.83), (11, 11, -6, -6), mode, fill=30)


def albumentations_steps():
    yield from (A.HorizontalFlip(p=1), A.VerticalFlip(p=1), A.CenterCrop(51, 60))
    yield A.CenterCrop(201, 60, pad_if_needed=True, pad_position="bottom_left", fill_mask=3)
    yield A.PadIfNeeded(None, None, 32, 25, position="top_right", fill=(1, 2, 3))
    for interpolation in (0, 1, 2):
        yield from (A.Resize(36, 40, interpolation), A.Resize(150, 99, interpolation))
        yield A.Rotate((25, 25), interpolation, fill=(9, 99, 199), fill_mask=255, p=1)
    scale, shear = {"x": (0.83, 0.83), "y": (1.1, 1.1)}, {"x": (11, 11), "y": (-6, -6)}
    for border in (0, 1, 2, 4):
        yield A.PadIfNeeded(301, 100, border_mode=border, fill=40, fill_mask=7)
        yield A.Affine(scale, (0.1, 0.1), None, (9, 9), shear, border_mode=border, fill=50, p=1)
    yield A.Affine(translate_px={"x": (4, 4), "y": (-9, -9)}, p=1)


PINNED = [
    *(("pil", step) for step in torchvision_steps(v1)),
    *(("bytes", step) for step in torchvision_steps(v1)),
    *((kind, step) for kind in ("bytes", "floats") for step in torchvision_steps(v2)),
    *(("array", step) for step in albumentations_steps()),
    ("pil", v1.RandomRotation((25, 25), BICUBIC, fill=(9, 99, 199))),
    ("pil", v2.RandomAffine((9, 9), None, (1.3, 1.3), (11, 11), BICUBIC)),
    ("pil", v1.RandomAffine(0, scale=(0.5, 0.5))),
    ("pil", v2.Resize((224, 224), NEAREST)),
    ("bytes", v2.Resize((36, 40), BICUBIC, antialias=False)),
    ("bytes", v2.RandomRotation((25, 25), BILINEAR, fill=BY_CLASS)),
    ("floats", v2.RandomRotation((25, 25), BILINEAR, fill=None)),
    ("floats", v1.Resize((224, 224), InterpolationMode.NEAREST_EXACT)),
]
RANDOM = [
    ("pil", v1.RandomCrop((30, 34), padding=(1, 2, 3, 9), fill=255)),
    ("pil", v1.RandomCrop((50, 34), pad_if_needed=True, padding_mode="reflect")),
    ("bytes", v2.RandomCrop((30, 60), padding=(1, 2, 3, 9), pad_if_needed=True)),
    ("pil", v1.RandomResizedCrop(24)),
    ("bytes", v2.RandomResizedCrop((20, 24), (0.7, 1), (1.5, 3))),
    ("pil", TimmCrop(24, (0.3, 0.6), interpolation="random")),
    ("pil", v1.RandomHorizontalFlip(0.2)),
    ("pil", v1.RandomRotation((-10, 60))),
    ("bytes", v2.RandomAffine(20, (0.1, 0.3), (0.7, 1.2), (-5, 30, 0, 10))),
    ("pil", v1.RandomPerspective(0.6, p=0.7)),
    ("array", A.RandomCrop(50, 34, pad_if_needed=True, pad_position="random")),
    ("array", A.RandomResizedCrop((20, 24), (0.2, 1))),
    ("array", A.Affine((0.8, 2), (-0.2, 0.1), None, (0, 20), (-9, 9), balanced_scale=True, p=1)),
    ("array", A.Affine((0.7, 1.4), translate_px=(-2, 5), keep_ratio=True, p=1)),
    ("array", A.Rotate((-10, 60), p=1)),
    ("array", SHIFT_SCALE_ROTATE),
]


def named(case):
    return case if isinstance(case, str) else f"{library_of(case)}.{type(case).__name__}"


@pytest.fixture(scope="module")
def photos(real_data):
    """Small ones of differing sizes, with hard edges and full contrast in a corner."""
    paths = sorted((real_data / "flowers").rglob("*.jpg"))[::70]
    sizes = (120, 90), (75, 113), (98, 98)
    small = [np.array(Image.open(p).resize(s)) for p, s in zip(paths, sizes, strict=False)]
    for photo in small:
        photo[:30, :30] = 255 * (photo[:30, :30] % 2)
    return small


def given(kind, photo):
    if kind in ("pil", "array"):
        return Image.fromarray(photo) if kind == "pil" else photo
    return as_planes(photo) / 255 if kind == "floats" else as_planes(photo)


def labels(step, photo):
    if library_of(step) == "albumentations":
        return photo[..., 0] // 2
    return photo[..., 0].astype(np.int64) - 100


def theirs(step, value, mask=None):
    if library_of(step) == "albumentations":
        result = step(image=value) if mask is None else step(image=value, mask=mask)
        return [as_planes(each) for each in result.values()]
    if mask is None:
        return [as_planes(step(value))]
    return [as_planes(each) for each in step(value, tv_tensors.Mask(mask[None]))]


def batched(step, kind, size=None, has_masks=False):
    dtype = torch.float32 if kind == "floats" else torch.uint8
    form = Form(kind if kind in ("pil", "array") else "tensor", dtype, 3, size, has_masks)
    return pickle.loads(pickle.dumps(recognise(step, form)))


def packed(*layers):
    sizes = np.array([as_planes(value).shape[1:] for value in layers[0]])
    stored = []
    for values in layers:
        flat = [as_planes(value).permute(1, 2, 0).flatten() for value in values]
        starts = np.cumsum([0, *map(len, flat[:-1])])
        stored.append((torch.cat(flat), starts, len(as_planes(values[0]))))
    return Images.packed(sizes, stored)


def assert_close(images, expected, ties=0.0):
    for row, wanted in enumerate(expected):
        one = images.select(np.array([row]))
        for n, (got, want) in enumerate(zip([one.pixels, *one.masks], wanted, strict=True)):
            assert (got[0].shape, got.dtype) == (want.shape, want.dtype)
            tolerance = 0 if n else 2 if want.dtype == torch.uint8 else 2 / 255
            wrong = ((got[0].double() - want.double()).abs() > tolerance).any(0)
            assert wrong.float().mean() <= ties


@pytest.mark.parametrize(("kind", "step"), PINNED, ids=named)
def test_equal_parameters_give_equal_pixels(kind, step, photos, kernels):
    has_masks = library_of(step) != "v1"
    ours = batched(step, kind, has_masks=has_masks)
    ties = TIES if isinstance(ours, warps.Warp) else 0
    alike = [photo[:89, :74] for photo in photos]
    for chosen in (photos, alike) if ours.takes_any_sizes else (alike,):
        layers = [[given(kind, photo) for photo in chosen]]
        layers += [[labels(step, photo) for photo in chosen]] * has_masks
        expected = [theirs(step, *each) for each in zip(*layers, strict=True)]
        assert_close(ours(packed(*layers)), expected, ties)
    pixels, *masks = (torch.stack([as_planes(value) for value in layer]) for layer in layers)
    assert_close(ours(Images(pixels, masks)), expected, ties)


@pytest.mark.parametrize("mode", [NEAREST, BILINEAR, BICUBIC])
@pytest.mark.parametrize("size", [(24, 20), (64, 80)])
def test_a_resized_crop_between_flips_is_pillows(mode, size, photos, kernels):
    steps = (
        v2.RandomVerticalFlip(1),
        v2.RandomResizedCrop(size, interpolation=mode),
        v2.RandomHorizontalFlip(1),
    )
    values, masks = [given("pil", photo) for photo in photos], [photo[..., 0] for photo in photos]
    boxes, expected = [], []
    for seed, (value, mask) in enumerate(zip(values, masks, strict=True)):
        torch.manual_seed(seed)
        torch.rand(1)  # the first flip's draw
        boxes.append(v1.RandomResizedCrop.get_params(value, steps[1].scale, steps[1].ratio))
        torch.manual_seed(seed)
        expected.append(theirs(v2.Compose(steps), value, mask))
    first, resize, last = (batched(step, "pil") for step in steps)
    chain = Chain(
        [first, dataclasses.replace(resize, place=lambda _: np.hsplit(np.array(boxes), 2)), last]
    )
    assert len(chain.steps) == 2
    assert_close(chain(packed(values, masks)), expected)


@pytest.mark.parametrize(
    ("kind", "mode"), [("pil", BILINEAR), ("pil", NEAREST), ("bytes", BILINEAR)]
)
def test_a_perspective_is_torchvisions(kind, mode, photos, kernels):
    corners, moved = [[0, 0], [70, 0], [70, 80], [0, 80]], [[9, 4], [61, 13], [66, 77], [2, 60]]
    values = [given(kind, photo) for photo in photos]
    expected = [
        [as_planes(v1.functional.perspective(v, corners, moved, mode, [7] * 3))] for v in values
    ]
    matrices = warps.perspective(np.array([corners] * 3), np.array([moved] * 3))
    sampling = batched(v1.RandomRotation(0, mode, fill=7), kind).sampling
    assert_close(warping.warp(packed(values), matrices, sampling), expected, TIES)


def test_a_cubic_warp_keeps_the_level_of_a_flat_area(kernels):
    torch.manual_seed(0)
    flat = torch.arange(256, dtype=torch.uint8).view(-1, 1, 1, 1).repeat(1, 3, 40, 40)
    warped = batched(v1.RandomAffine(30, (0.1, 0.1), interpolation=BICUBIC), "pil")(Images(flat))
    assert torch.equal(warped.pixels[..., 15:25, 15:25], flat[..., 15:25, 15:25])


def coordinates(height, width):
    ys, xs = np.mgrid[:height, :width]
    return np.stack([5 * ys + 5, 5 * xs + 5, 0 * xs + 99], 2).astype(np.uint8)


@pytest.mark.parametrize(("kind", "step"), RANDOM, ids=named)
def test_parameters_have_the_librarys_distribution(kind, step):
    """Each pixel holds its own place, so the results show where they were taken from."""
    torch.manual_seed(0)
    random.seed(0)
    if kind == "array":
        step.set_random_seed(0)
    value, count = given(kind, coordinates(40, 48)), 500
    expected = torch.stack([theirs(step, value)[0] for _ in range(count)])
    got = batched(step, kind)(Images(as_planes(value).repeat(count, 1, 1, 1))).pixels

    def summary(images):
        height, width = images.shape[2:]
        probes = images[:, :2, [height // 3, 2 * height // 3]][
            ..., [width // 3, 2 * width // 3]
        ].float()
        spans = (probes.diff(dim=dim).flatten(1) for dim in (2, 3))
        covered = (images[:, 2] == 99).float().mean((1, 2))
        return torch.column_stack([probes.flatten(1), *spans, covered]).T

    for a, b in zip(summary(got), summary(expected), strict=True):
        blur = torch.rand(2, count) * 4 * (a.max() > 1)  # hides a difference in rounding
        assert ks_2samp(a + blur[0], b + blur[1], method="asymp").pvalue > 1e-5  # of 144


@pytest.mark.parametrize(
    "step", [A.Transpose(p=0.3), A.RandomRotate90(p=0.8), A.D4(), A.SquareSymmetry()], ids=named
)
def test_symmetries_are_as_likely_as_in_albumentations(step, kernels):
    torch.manual_seed(0)
    step.set_random_seed(0)
    value = coordinates(3, 3)
    expected = torch.stack([theirs(step, value)[0] for _ in range(2000)])
    got = batched(step, "array", (3, 3))(Images(as_planes(value).repeat(2000, 1, 1, 1))).pixels
    (kinds, counts), (wanted, wanted_counts) = (
        t.unique(dim=0, return_counts=True) for t in (got, expected)
    )
    assert torch.equal(kinds, wanted)
    assert (counts - wanted_counts).abs().max() < 100


def test_timms_random_interpolation_gives_each_image_one_of_two(photos, kernels):
    torch.manual_seed(0)
    value = given("pil", photos[2])
    step = batched(TimmCrop(70, (1, 1), (1, 1), "random"), "pil")
    got = step(packed([value] * 40)).pixels.int()
    near = [
        (got - as_planes(value.resize((70, 70), mode))).abs().amax((1, 2, 3)) <= 2
        for mode in (2, 3)
    ]
    assert (near[0] ^ near[1]).all()
    assert 10 < near[0].sum() < 30


@pytest.mark.parametrize(
    "step",
    [v1.RandomHorizontalFlip(1), v1.RandomRotation((90, 90)), v1.Resize(30), v1.Pad(2)],
    ids=named,
)
def test_a_step_on_some_photos_leaves_the_others_and_the_store_alone(step, photos, kernels):
    torch.manual_seed(1)
    values = [given("pil", photo) for photo in photos * 3]
    images = packed(values)
    store = images.windows[0].memory
    before = store.clone()
    after = Sometimes(batched(step, "pil"), 0.5)(images)
    torch.manual_seed(1)
    expected = [
        theirs(step, v) if r < 0.5 else [as_planes(v)]
        for v, r in zip(values, torch.rand(9), strict=True)
    ]
    assert_close(after, expected, TIES)
    after.select(np.array([0])).pixels.zero_()
    assert torch.equal(store, before)


@pytest.mark.parametrize("kind", ["pil", "bytes", "floats"])
@pytest.mark.parametrize("mode", [BILINEAR, BICUBIC])
def test_small_images_are_resized_as_large_ones_are(kind, mode, photos):
    step = v1.Resize((20, 44), mode)
    values = [given(kind, photo[n : 40 - n, 9:39]) for n, photo in enumerate(photos)]
    assert_close(batched(step, kind)(packed(values)), [theirs(step, value) for value in values])


def test_a_crop_that_does_not_fit_says_so(photos):
    with pytest.raises(ValueError, match=r"does not fit in an image of 113 x 75.*pad_if_needed"):
        batched(v1.RandomCrop(80), "pil")(packed(photos))


@pytest.mark.parametrize(
    ("kind", "step"),
    [
        ("pil", v1.RandomRotation(9, expand=True)),
        ("pil", v1.Resize(9, InterpolationMode.LANCZOS)),
        ("pil", v1.Resize(9, max_size=12)),
        ("pil", v1.RandomCrop(9, 2, pad_if_needed=True, padding_mode="reflect")),
        ("bytes", v2.Pad(2, fill={tv_tensors.Image: 9, "others": 0})),
        ("array", A.RandomRotate90()),
        ("array", A.Rotate(crop_border=True)),
        ("array", A.Rotate(border_mode=3)),
        ("array", A.Rotate(mask_interpolation=1)),
        ("array", A.Affine(fit_output=True)),
        ("array", A.Resize(9, 9, area_for_downscale="image")),
    ],
    ids=named,
)
def test_other_settings_are_declined(kind, step):
    assert batched(step, kind, (20, 30), has_masks=True) is None


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
def test_masks_of_any_dtype_stay_on_their_grey_images(dtype, photos, kernels):
    steps = [
        v2.RandomRotation(30),
        v2.RandomCrop(100, pad_if_needed=True),
        v2.RandomHorizontalFlip(),
        v2.RandomResizedCrop(40, interpolation=NEAREST),
    ]
    label = {torch.int64: 2**40 + 1, torch.float32: 0.1}.get(dtype, 1)
    greys = [(as_planes(photo)[:1] > 99).to(torch.uint8) for photo in photos]
    masks = [(grey.to(dtype) * label).to(dtype) for grey in greys]
    form = Form("tensor", torch.uint8, 1, None, has_masks=True)
    after = Chain([recognise(step, form) for step in steps])(packed(greys, masks))
    assert after.masks[0].dtype == dtype
    assert after.pixels.any()
    assert (after.masks[0] != after.pixels.to(dtype) * label).float().mean() <= TIES


def test_many_small_windows_of_differing_sizes_are_read_within_their_memory():
    stored = torch.arange(40 * 48).view(40, 3, 4, 4)
    sizes, corners = np.full((40, 2), 4), np.zeros((40, 2), np.int64)
    sizes[[0, 7, 39]], corners[39] = 2, 2
    upside_down = (
        windows.Windows.of(stored).cropped(corners, sizes).flipped(np.array([True, False]))
    )
    for got, image, (top, left), (h, w) in zip(
        upside_down.read(), stored, corners, sizes, strict=True
    ):
        assert torch.equal(got[:, :h, :w], image[:, top : top + h, left : left + w].flip(1))
