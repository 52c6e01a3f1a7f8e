"""Finding the batched versions of the libraries' blurs, noise and erasing."""

from functools import partial
from typing import Any

import numpy as np
import torch

from nbgpu._augment.effects import blur, holes
from nbgpu._augment.effects.erasing import Erase, Noise
from nbgpu._augment.effects.noise import AddNoise
from nbgpu._augment.geometry.recognising import as_fill
from nbgpu._augment.step import Form, Step, library_of

_PIXEL_TYPES = (torch.uint8, torch.float32)
_RANDOM_FILLS = {
    "random": Noise(is_normal=False, is_per_pixel=True),
    "random_uniform": Noise(is_normal=False, is_per_pixel=False),
}


def recognise(step: Any, form: Form) -> Step | None:
    """The batched version of one of a library's steps, if it has one with these settings."""
    match library_of(step):
        case "v1" | "v2":
            return _torchvision(step, form)
        case "timm" if type(step).__name__ == "RandomErasing" and form.kind == "tensor":
            is_noise = step.per_pixel or step.rand_color
            fill = Noise(is_normal=True, is_per_pixel=step.per_pixel) if is_noise else (0.0,)
            area, counts = (step.min_area, step.max_area), (step.min_count, step.max_count)
            draw = partial(
                holes.first_that_fit, scale=area, log_ratio=step.log_aspect_ratio, counts=counts
            )
            return Erase(draw, fill, step.probability)
        case "albumentations" if form.dtype in _PIXEL_TYPES:
            return _albumentations(step, form)
    return None


def _torchvision(step: Any, form: Form) -> Step | None:
    match type(step).__name__:
        case "RandomErasing" if form.kind == "tensor":
            is_noise = step.value is None or isinstance(step.value, str)
            fill = Noise(is_normal=True, is_per_pixel=True) if is_noise else as_fill(step.value)
            is_v2 = library_of(step) == "v2"
            ratio = step._log_ratio.tolist() if is_v2 else np.log(step.ratio).tolist()
            scale = tuple(step.scale)
            draw = partial(holes.first_that_fit, scale=scale, log_ratio=ratio, counts=(1, 1))
            return Erase(draw, fill, step.p)
        case _ if form.kind == "array" or form.dtype not in _PIXEL_TYPES:
            return None
        case "GaussianBlur":
            (width, height), sigmas = step.kernel_size, tuple(step.sigma)
            return blur.Blur(partial(blur.gaussian, sigmas=sigmas, width=width, height=height))
        case "GaussianNoise" if step.clip or form.dtype.is_floating_point:
            return AddNoise((step.mean, step.mean), (step.sigma, step.sigma), step.clip)
    return None


def _albumentations(step: Any, form: Form) -> Step | None:
    match type(step).__name__:
        case "Erasing" if step.ratio[0] > 0:
            return _dropout(step, partial(holes.made_to_fit, scale=step.scale, ratio=step.ratio))
        case "CoarseDropout":
            sides = {"heights": step.hole_height_range, "widths": step.hole_width_range}
            return _dropout(step, partial(holes.coarse, counts=step.num_holes_range, **sides))
        case "GaussianBlur" if step.sigma_limit[1] > 0:
            ranges = {"sigmas": step.sigma_limit, "sizes": step.blur_limit}
            return blur.Blur(partial(blur.gaussian_of_any_size, **ranges), is_clipped=True)
        case "Blur":
            return blur.Blur(partial(blur.box, sizes=step.blur_limit))
        case "MotionBlur":
            lines = {"angles": step.angle_range, "directions": step.direction_range}
            draw = partial(blur.motion, sizes=step.blur_limit, shifts=step.allow_shifted, **lines)
            return blur.Blur(draw, is_clipped=True)
        case "GaussNoise" if step.noise_scale_factor == 1 and form.channels in (1, 3):
            return AddNoise(step.mean_range, step.std_range, is_per_channel=step.per_channel)
    return None


def _dropout(step: Any, draw_holes: partial[Any]) -> Step | None:
    fill = _RANDOM_FILLS.get(step.fill) if isinstance(step.fill, str) else as_fill(step.fill)
    mask_fill = None if step.fill_mask is None else as_fill(step.fill_mask)
    return None if fill is None else Erase(draw_holes, fill, step.p, mask_fill)
