"""The batched colour steps give the libraries' pixels, by parameters with their distribution."""

import pickle

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import chi2_contingency, ks_2samp
from timm.data.transforms import MaybePILToTensor, MaybeToTensor
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from nbgpu._augment.colour import hues
from nbgpu._augment.colour.recognising import recognise
from nbgpu._augment.images import Images
from nbgpu._augment.recognising import Example, run
from nbgpu._augment.recognising import recognise as recognise_all
from nbgpu._augment.values import as_planes, copy_of

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PARTS = "brightness", "contrast", "saturation", "hue"
SMALL, LARGE = (45, 24), (100, 96)  # OpenCV's vectors leave some of these columns over
KINDS = {
    "pil": Image.fromarray,
    "grey pil": lambda array: Image.fromarray(array).convert("L"),
    "bytes": lambda array: torch.from_numpy(array).permute(2, 0, 1).contiguous(),
    "floats": v1.ToTensor(),
    "normalized": v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)]),
    "array": np.array,
    "grey array": lambda array: array[..., 1].copy(),
    "float array": lambda array: array / np.float32(255),
}


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(scope="module")
def photos(real_data):
    paths = sorted((real_data / "flowers").rglob("*.jpg"))
    opened = [Image.open(path).convert("RGB") for path in paths[:: len(paths) // 24][:24]]
    arrays = {size: [np.array(each.resize(size)) for each in opened] for size in (SMALL, LARGE)}
    return lambda kind, size=SMALL: [KINDS[kind](array.copy()) for array in arrays[size]]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stacked(values, device="cpu"):
    return torch.stack([as_planes(value) for value in values]).to(device)


def batched(step, values):
    return pickle.loads(pickle.dumps(recognise(step, Example(values[0]).form)))


def own(step, value):
    return run(step, value, by_name=isinstance(step, A.BasicTransform), force=True)


def levels_apart(ours, values):
    theirs = stacked(values)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return float((ours.cpu().float() - theirs).abs().max()) * (
        255 if theirs.is_floating_point() else 1
    )


def jittered(library, value, parts, factors):
    for part, factor in zip(parts, factors.tolist(), strict=True):
        if library is A:
            value = A.ColorJitter().transforms[part](copy_of(value), factor)
        else:
            value = getattr(library.functional, f"adjust_{PARTS[part]}")(value, factor)
    return value


@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])
@pytest.mark.parametrize(
    "settings",
    [(0.4, 0.4, 0.4, 0.5), ((1.2, 1.2), (0.7, 0.7), (1.5, 1.5), (-0.1, -0.1)), (0, 0.8, 0.3, 0)],
    ids=["wide", "pinned", "two parts"],
)
@pytest.mark.parametrize(
    ("library", "kind", "most"),
    [
        (v1, "pil", 0),
        (v2, "pil", 0),
        (v1, "grey pil", 0),
        (v1, "bytes", 3),
        (v2, "bytes", 3),
        (v2, "floats", 0.01),
        (v1, "normalized", 0.01),
        (A, "array", 0),
        (A, "grey array", 0),
    ],
)
def test_jitter_gives_the_originals_pixels(photos, device, library, kind, most, settings, size):
    values = photos(kind, size)
    jitter = batched(library.ColorJitter(*settings), values)
    parts, factors = jitter.draw(len(values))
    ours = jitter.apply(stacked(values, device), parts, factors)
    theirs = [jittered(library, *each) for each in zip(values, parts, factors, strict=True)]
    assert levels_apart(ours, theirs) <= most
    # torchvision's float error in hue now and then moves a byte by 1, which later parts enlarge.
    apart = (ours.cpu().float() - stacked(theirs)).abs()
    assert (apart >= 1).float().mean() < 1e-3
    assert (apart > 2).float().mean() < 1e-5


@pytest.mark.parametrize(("library", "arithmetic"), [(v1, "pil"), (A, "opencv")])
def test_hue_is_exact_for_colours_from_all_over_the_cube(device, library, arithmetic):
    turns = np.array([-0.5, -0.21, 0.001, 0.037, 0.33, 0.5])
    arrays = torch.randint(256, (len(turns), 256, 252, 3), dtype=torch.uint8).numpy()
    values = [Image.fromarray(array) if library is v1 else array for array in arrays]
    ours = stacked(values, device).float().contiguous()
    hues.turn(ours, turns, arithmetic, is_bytes=True)
    theirs = [jittered(library, v, [3], t[None]) for v, t in zip(values, turns, strict=True)]
    assert levels_apart(ours.byte(), theirs) == 0


@pytest.mark.parametrize("library", [v2, A])
def test_factors_and_orders_have_the_originals_distribution(photos, library):
    step = library.ColorJitter(0.4, (0.5, 1.1), 1.3, (-0.1, 0.3))
    if library is A:
        step.set_random_seed(0)
    draws = [
        list((step.get_params() if library is A else step.make_params([])).values())
        for _ in range(2000)
    ]
    orders = np.array([np.asarray(each.pop(-1 if library is A else 0)) for each in draws])
    parts, factors = batched(step, photos("array" if library is A else "pil")).draw(2000)
    for part in range(4):
        assert ks_2samp(factors[parts == part], np.array(draws)[:, part]).pvalue > 0.001
    counts = [np.unique(each, axis=0, return_counts=True)[1] for each in (parts, orders)]
    assert len(counts[0]) == 24
    assert chi2_contingency(counts).pvalue > 0.001


def pinned(*values):
    return [(value, value) for value in values]


@pytest.mark.parametrize(
    ("step", "kinds", "most"),
    [
        (v1.Grayscale(), ["pil", "bytes", "floats", "grey pil"], 0.01),
        (v2.Grayscale(3), ["pil", "grey pil"], 0),
        (v2.RandomGrayscale(1), ["bytes", "floats"], 1),
        (A.ToGray(), ["array"], 0),
        (A.ToGray(1), ["array"], 0),
        (A.RandomBrightnessContrast(*pinned(0.13, -0.3)), ["array", "float array"], 0.01),
        (A.RandomBrightnessContrast(*pinned(-0.2, 0.4), False), ["array", "float array"], 1),
        (A.RandomBrightnessContrast(*pinned(0.2, 0.1)), ["grey array"], 1),
        (A.HueSaturationValue(*pinned(-17.3, 25.6, -12.7)), ["array"], 0),
        (A.HueSaturationValue(*pinned(8.5, -30.9, 19.2)), ["array"], 0),
        (A.HueSaturationValue(0, 0, 0), ["array"], 0),
        (A.RandomGamma((73, 73)), ["array", "grey array", "float array"], 0.01),
        (A.RGBShift(*pinned(-12.5, 19.5, 0.1)), ["array", "float array"], 0.01),
    ],
)
def test_with_pinned_ranges_a_step_gives_the_originals_pixels(photos, device, step, kinds, most):
    for values in map(photos, kinds):
        ours = batched(step, values)(Images(stacked(values, device))).pixels
        assert levels_apart(ours, [own(step, value) for value in values]) <= most


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (v1.ColorJitter(0.4, 0.4, 0.4, 0.1), "pil"),
        (v1.RandomGrayscale(0.3), "pil"),
        (v2.RandomPhotometricDistort(), "pil"),
        (v2.RandomChannelPermutation(), "floats"),
        (A.RandomBrightnessContrast((-0.1, 0.3), 0.4), "array"),
        (A.HueSaturationValue(10, (-60, 20), 30), "array"),
        (A.RandomGamma(), "array"),
        (A.RGBShift(10, 30, (0, 50)), "array"),
        (A.ChannelShuffle(), "array"),
    ],
)
def test_results_have_the_originals_distribution(photos, step, kind):
    if isinstance(step, A.BasicTransform):
        step.set_random_seed(0)
    values = photos(kind)[-1:] * 500
    ours = batched(step, values)(Images(stacked(values))).pixels
    theirs = stacked([own(step, value) for value in values])

    def summary(images):
        images = images.double()
        return *images.mean((2, 3)).T, images.std((1, 2, 3)), images.std(1).mean((1, 2))

    for a, b in zip(summary(ours), summary(theirs), strict=True):
        assert ks_2samp(a.round(decimals=6), b.round(decimals=6)).pvalue > 0.001


@pytest.mark.parametrize(
    ("steps", "kind", "most"),
    [
        ([v1.ToTensor()], "pil", 0),
        ([MaybeToTensor(), MaybeToTensor()], "grey pil", 0),
        ([MaybePILToTensor(), v1.ConvertImageDtype(torch.float16)], "pil", 0),
        ([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()], "array", 0),
        ([v1.ToPILImage(), v1.PILToTensor()], "floats", 0),
        ([A.ToFloat(), A.ToTensorV2()], "array", 0),
        ([v1.ToTensor(), v1.Normalize(MEAN, STD)], "pil", 1e-5),
        ([v1.Normalize(torch.tensor(MEAN), torch.tensor(STD))], "floats", 1e-5),
        ([v1.Normalize(0.5, 0.25)], "floats", 1e-5),
        ([v2.ToDtype(torch.float32), v2.Identity(), v2.Normalize([99], [60])], "bytes", 1e-5),
        ([v1.ConvertImageDtype(torch.float64), v1.Normalize(MEAN, STD)], "bytes", 1e-12),
        ([A.Normalize(), A.ToTensorV2()], "array", 1e-5),
        ([A.Normalize()], "grey array", 1e-5),
    ],
)
def test_conversions_give_the_originals_values(photos, device, steps, kind, most):
    values = photos(kind, LARGE) * 2  # more than Normalize takes at once
    chain, _ = recognise_all(steps, Example(values[0]))
    ours = chain(Images(stacked(values, device))).pixels
    for step in steps:
        values = [own(step, value) for value in values]
    torch.testing.assert_close(ours.cpu(), stacked(values), rtol=0, atol=most)


def test_bytes_become_a_contiguous_normalized_batch_in_one_step(photos):
    values = photos("pil")
    chain, _ = recognise_all([v1.ToTensor(), v1.Normalize(MEAN, STD)], Example(values[0]))
    interleaved = stacked(values).contiguous(memory_format=torch.channels_last)
    assert len(chain.steps) == 1
    assert chain(Images(interleaved)).pixels.is_contiguous()


def test_masks_get_their_own_dtype(photos):
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    steps = [v2.ToImage(), v2.ToDtype(dtypes, scale=True), v2.Normalize(MEAN, STD)]
    values = photos("bytes")
    chain, _ = recognise_all(steps, Example(values[0], has_masks=True))
    masks = stacked(values)[:, :1] // 64
    ours = chain(Images(stacked(values), [masks]))
    theirs = v2.Compose(steps)(values[0], tv_tensors.Mask(masks[0]))
    torch.testing.assert_close((ours.pixels[0], ours.masks[0][0]), (theirs[0].data, theirs[1].data))


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (A.ColorJitter(), "float array"),
        (A.RandomBrightnessContrast(ensure_safe_range=True), "array"),
        (A.ToGray(method="pca"), "array"),
        (A.Normalize(normalization="image"), "array"),
        (v2.ColorJitter(0.4), "array"),
        (v1.ToPILImage("HSV"), "bytes"),
    ],
)
def test_other_settings_are_declined(photos, step, kind):
    assert batched(step, photos(kind)) is None


@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("kind", ["pil", "bytes"])
def test_autocast_and_the_default_device_change_nothing(photos, device, kind, size):
    values = photos(kind, size)
    steps = [v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.RandomGrayscale(0.5), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    chain, _ = recognise_all(steps, Example(values[0]))
    first, second = stacked(values, device), stacked(values, device)
    torch.manual_seed(1)
    plain = chain(Images(first)).pixels
    torch.manual_seed(1)
    with torch.autocast(device), torch.device("meta"):
        assert torch.equal(chain(Images(second)).pixels, plain)
