"""Finding the batched versions of the libraries' colour steps and conversions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from nbgpu._augment.colour import tones
from nbgpu._augment.colour.blends import Arithmetic, Blender
from nbgpu._augment.colour.channels import Grey, ShuffleChannels
from nbgpu._augment.colour.conversions import Convert, Normalize, Unchanged
from nbgpu._augment.colour.jitter import HUE, Jitter
from nbgpu._augment.draws import Array
from nbgpu._augment.policies.choices import Chain, OneOf, Sometimes
from nbgpu._augment.step import Form, Step, library_of
from nbgpu._augment.tensors import as_floats
from nbgpu._compact import Scaled

_DTYPES = (torch.uint8, torch.float32)


def recognise(step: Any, form: Form) -> Step | None:
    """The batched version of one of a library's steps, if it has one with these settings."""
    match library_of(step):
        case "albumentations":
            return _albumentations_conversion(step, form) or _albumentations_colour(step, form)
        case None:
            return None
    return _torchvision_conversion(step, form) or _torchvision_colour(step, form)


def _torchvision_colour(step: Any, form: Form) -> Step | None:
    if form.kind == "array" or form.dtype not in _DTYPES or form.channels not in (1, 3):
        return None
    arithmetic: Arithmetic = "pil"
    if form.kind == "tensor":
        arithmetic = "v1" if library_of(step) == "v1" else "v2"
    elif form.dtype != torch.uint8:
        return None
    blender = Blender(arithmetic, form.dtype)
    match type(step).__name__:
        case "ColorJitter":
            return _jitter(_ranges(step, form), blender)
        case "RandomPhotometricDistort" if form.channels == 3:
            brightness, contrast, saturation, hue = (
                Sometimes(Jitter({part: each}, blender), step.p)
                for part, each in _ranges(step, form).items()
            )
            orders = Chain([contrast, saturation, hue]), Chain([saturation, hue, contrast])
            return Chain([brightness, OneOf(orders, [1, 1]), Sometimes(ShuffleChannels(), step.p)])
        case "RandomChannelPermutation":
            return ShuffleChannels()
        case "Grayscale":
            return Grey(step.num_output_channels, arithmetic)
        case "RandomGrayscale":
            return Sometimes(Grey(form.channels, arithmetic), step.p)
    return None


def _albumentations_colour(step: Any, form: Form) -> Step | None:
    if form.dtype not in _DTYPES:
        return None
    is_bytes, is_rgb = form.dtype == torch.uint8, form.channels == 3
    match type(step).__name__:
        case "ColorJitter" if is_bytes and form.channels in (1, 3):
            # It skips a part that would change nothing. Going to HSV and back does change pixels.
            ranges = _ranges(step, form).items()
            used = {part: each for part, each in ranges if set(each) != {0 if part == HUE else 1}}
            return _jitter(used, Blender("opencv", form.dtype))
        case "ToGray" if form.channels == 1:
            return Unchanged()
        case "ToGray" if is_bytes and is_rgb and step.method == "weighted_average":
            return Grey(step.num_output_channels, "opencv")
        case "RandomBrightnessContrast" if not step.ensure_safe_range:
            limits = step.contrast_limit, step.brightness_limit
            return tones.BrightnessContrast(*limits, by_max=step.brightness_by_max)
        case "HueSaturationValue" if is_bytes and is_rgb:
            shifts = [step.hue_shift_limit, step.sat_shift_limit, step.val_shift_limit]
            return tones.HsvShift(*shifts) if np.any(shifts) else Unchanged()
        case "RandomGamma":
            return tones.Gamma(step.gamma_limit)
        case "RGBShift" if is_rgb:
            return tones.ChannelShift(*step.noise_params["ranges"])
        case "ChannelShuffle":
            return ShuffleChannels()
    return None


def _ranges(step: Any, form: Form) -> dict[int, Sequence[float]]:
    of_colour = [step.saturation, step.hue] if form.channels == 3 else []
    ranges = enumerate([step.brightness, step.contrast, *of_colour])
    return {part: each for part, each in ranges if each is not None}


def _jitter(ranges: dict[int, Sequence[float]], blender: Blender) -> Step:
    return Jitter(ranges, blender) if ranges else Unchanged()


def _torchvision_conversion(step: Any, form: Form) -> Step | None:
    """The batched version of one of torchvision's or timm's conversions."""
    is_bytes, is_tensor = form.dtype == torch.uint8, form.kind == "tensor"
    match type(step).__name__:
        case "PILToTensor" | "MaybePILToTensor" | "ToImage" | "ToPureTensor" | "Identity":
            return Unchanged()
        case "ToTensor" | "MaybeToTensor":
            return _divide(255) if is_bytes and not is_tensor else Unchanged()
        case "ToPILImage" if form.channels in (1, 3) and step.mode in (None, "L", "RGB"):
            if is_bytes:
                return Unchanged()
            return Convert(_to_bytes) if form.dtype == torch.float32 else None
        case "ConvertImageDtype" if is_tensor and library_of(step) == "v1":
            return _convert_v1(form, step.dtype)
        case "ConvertImageDtype" if is_tensor:
            return _convert_v2(form, step.dtype, scale=True, mask_dtype=step.dtype)
        case "ToDtype" if is_tensor:
            return _to_dtype(step, form)
        case "Normalize" if is_tensor and form.dtype.is_floating_point:
            mean, std = np.asarray(step.mean), np.asarray(step.std)  # timm gives tensors
            fits = {mean.size, std.size} <= {1, form.channels}
            return Normalize(mean, std, form.dtype) if fits else None
    return None


def _albumentations_conversion(step: Any, form: Form) -> Step | None:
    is_bytes = form.dtype == torch.uint8
    match type(step).__name__:
        case "ToTensorV2" | "NoOp":
            return Unchanged()
        case "ToFloat" if is_bytes:
            return _divide(step.max_value or 255)
        case "ToFloat" if form.dtype == torch.float32:
            return Unchanged()
        case "Normalize" if getattr(step, "normalization", "standard") == "standard":
            # It works these out once, and does not look at `mean` or `std` again.
            mean, scale = (_for_each(v, form.channels) for v in (step.mean_np, step.denominator))
            return Normalize(mean, 1 / scale, torch.float32)
    return None


def _for_each(values: ArrayLike, channels: int) -> Array:
    """A value for each channel, or one for all.

    Albumentations drops spare values, and makes do with the first of too few. Albumentations drops
    spare values, and makes do with the first of too few.
    """
    flat = np.asarray(values, float).ravel()
    return flat[: channels if len(flat) >= channels else 1]


def _divide(divisor: int) -> Step:
    return Convert(partial(_decoded, Scaled(torch.float32, divisor)), divisor)


def _decoded(codec: Scaled, pixels: torch.Tensor) -> torch.Tensor:
    return codec.decode(as_floats(pixels))


def _to_bytes(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.mul(255).to(torch.uint8)


def _convert_v1(form: Form, dtype: torch.dtype) -> Step:
    from torchvision.transforms.functional import convert_image_dtype

    if (form.dtype, dtype) == (torch.uint8, torch.float32):
        return _divide(255)
    return Convert(partial(convert_image_dtype, dtype=dtype))


def _convert_v2(
    form: Form, dtype: torch.dtype, scale: bool, mask_dtype: torch.dtype | None = None
) -> Step:
    from torchvision.transforms.v2.functional import to_dtype_image

    divisor = (255 if scale else 1) if (form.dtype, dtype) == (torch.uint8, torch.float32) else None
    convert = partial(to_dtype_image, dtype=dtype, scale=scale)
    return Convert(convert, divisor, mask_dtype if form.has_masks else None)


def _to_dtype(step: Any, form: Form) -> Step:
    from torchvision import tv_tensors

    if not isinstance(step.dtype, dict):
        return _convert_v2(form, step.dtype, step.scale)
    others = step.dtype.get("others")
    # A form does not say which kind of tensor it is. A wrong guess shows in the result's dtype.
    dtype = step.dtype.get(tv_tensors.Image, step.dtype.get(torch.Tensor, others))
    mask_dtype = step.dtype.get(tv_tensors.Mask, others)
    return _convert_v2(form, dtype or form.dtype, step.scale, mask_dtype)
