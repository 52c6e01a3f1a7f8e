"""Which of the libraries' steps are served here."""

from functools import partial
from typing import Any

import numpy as np
import torch

from nbgpu._augment.colour.conversions import Convert, Normalize, Unchanged
from nbgpu._augment.step import Form, Step, library_of
from nbgpu._compact import Scaled


def recognise(step: Any, form: Form) -> Step | None:
    """The batched equal of one of a library's steps, if it has one with these settings."""
    match library_of(step):
        case "albumentations":
            return _albumentations(step, form)
        case None:
            return None
    return _torchvision(step, form)


def _torchvision(step: Any, form: Form) -> Step | None:
    """timm's few steps are among these."""
    is_bytes, is_tensor = form.dtype == torch.uint8, form.kind == "tensor"
    match type(step).__name__:
        case "PILToTensor" | "MaybePILToTensor" | "ToImage" | "ToPureTensor" | "Identity":
            return Unchanged()
        case "ToNumpy" if is_bytes and form.kind == "pil":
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
            return Normalize(step.mean, step.std, form.dtype)
    return None


def _albumentations(step: Any, form: Form) -> Step | None:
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
            return Normalize(step.mean_np, 1 / np.asarray(step.denominator, float), torch.float32)
    return None


def _divide(divisor: int) -> Step:
    return Convert(Scaled(torch.float32, divisor).decode, divisor)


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
