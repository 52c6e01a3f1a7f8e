"""The colour steps again, with the kernels that a GPU gets."""

import albumentations as A
import pytest
from torchvision import transforms as v1
from torchvision.transforms import v2

from nbgpu._augment.images import Images
from tests.augment.test_colour import (  # noqa: F401
    batched,
    photos,
    seeded,
    stacked,
    test_autocast_and_the_default_device_change_nothing,
    test_conversions_give_the_originals_values,
    test_hue_is_exact_for_colours_from_all_over_the_cube,
    test_jitter_gives_the_originals_pixels,
    test_with_pinned_ranges_a_step_gives_the_originals_pixels,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return "cuda"


@pytest.mark.parametrize(
    ("library", "kind"), [(v1, "pil"), (v1, "bytes"), (v2, "bytes"), (v2, "floats"), (A, "array")]
)
def test_jitter_takes_few_launches_and_never_waits(counts, photos, library, kind):  # noqa: F811
    values = photos(kind)
    jitter = batched(library.ColorJitter(0.4, 0.4, 0.4, 0.1), values)
    jitter(Images(stacked(values, "cuda")))  # sends the tables
    images = Images(stacked(values * 20, "cuda"))
    with counts() as asked:
        jitter(images)
    assert asked.launches <= 87
    assert (asked.uploads, asked.syncs) == (3, 0)
