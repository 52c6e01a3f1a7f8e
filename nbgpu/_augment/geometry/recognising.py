"""Finding the batched versions of the libraries' crops, flips, resizes and warps."""

from functools import partial
from typing import Any

import numpy as np
import torch

from nbgpu._augment.draws import Array
from nbgpu._augment.geometry import crops, warps
from nbgpu._augment.geometry.crops import Borders, Crop, Flip
from nbgpu._augment.geometry.resampling import Filter, Rule, pillow_goes_down_first
from nbgpu._augment.geometry.resizing import Resize, random_window
from nbgpu._augment.geometry.warping import Sampling
from nbgpu._augment.geometry.windows import Border, Interpolation, Mode
from nbgpu._augment.policies.choices import Sometimes
from nbgpu._augment.step import Form, Step, library_of

Fill = tuple[float, ...]
_TURNS = [(0, 0, 0), (0, 1, 1), (1, 1, 0), (1, 0, 1)]
_MIRRORS = [(0, 1, 0), (1, 0, 0), (0, 0, 1), (1, 1, 1)]
_OPENCV_MODES: dict[int, Mode] = {0: "constant", 1: "edge", 2: "symmetric", 4: "reflect"}
_OPENCV_INTERPOLATIONS: dict[int, Interpolation] = {0: "nearest", 1: "bilinear", 2: "bicubic"}
INTERPOLATIONS: dict[int | str, Interpolation] = {  # by name, or by Pillow's number
    "nearest": "nearest",
    "nearest-exact": "nearest",
    "bilinear": "bilinear",
    "bicubic": "bicubic",
    0: "nearest",
    2: "bilinear",
    3: "bicubic",
}


def recognise(step: Any, form: Form) -> Step | None:
    """The batched version of one of a library's steps, if it has one with these settings."""
    library = library_of(step)
    try:
        if library == "albumentations":
            found = _albumentations(step, form)
        else:
            found = _torchvision(step, form) if library else None
    except LookupError:  # a setting that is not reproduced here
        return None
    return found if found and (found.is_cheap or _can_interpolate(form)) else None


def _can_interpolate(form: Form) -> bool:
    if form.kind == "pil":  # Pillow weighs colours by their alpha
        return form.dtype == torch.uint8 and form.channels in (1, 3)
    return form.dtype in (torch.uint8, torch.float32)


def _torchvision(step: Any, form: Form) -> Step | None:
    name = type(step).__name__
    if library_of(step) == "timm" and name != "RandomResizedCropAndInterpolation":
        return None
    match name:
        case "RandomHorizontalFlip":
            return Flip([(0, 1, 0)], step.p)
        case "RandomVerticalFlip":
            return Flip([(1, 0, 0)], step.p)
        case "CenterCrop":
            return Crop(partial(crops.centre_crop, _pair(step.size)), Borders(), is_random=False)
        case "RandomCrop" | "Pad":
            return _padding_crop(step, form)
        case "Resize" if step.max_size is None:
            sides = np.ravel(step.size).tolist()
            return Resize(sides[0] if len(sides) == 1 else _pair(sides), _filter(step, form))
        case "RandomResizedCrop" | "RandomResizedCropAndInterpolation":
            place = partial(random_window, _pair(step.scale), _pair(step.ratio))
            return Resize(_pair(step.size), _filter(step, form), place)
        case "RandomRotation" if not step.expand:
            low, high = step.degrees
            rotation = warps.TorchvisionAffine((-low, -high), step.center and _pair(step.center))
            return warps.Warp(rotation, sampling_of(step, form))
        case "RandomAffine":
            shear = [*(step.shear or ()), 0, 0, 0, 0]
            affine = warps.TorchvisionAffine(
                _pair(step.degrees),
                step.center and _pair(step.center),
                _pair(step.translate or 0),
                _pair(step.scale or 1),
                (_pair(shear[:2]), _pair(shear[2:4])),
            )
            return warps.Warp(affine, sampling_of(step, form))
        case "RandomPerspective":
            draw = partial(warps.random_perspective, step.distortion_scale)
            return Sometimes(warps.Warp(draw, sampling_of(step, form)), step.p)
    return None


def _padding_crop(step: Any, form: Form) -> Crop | None:
    fill, mask_fill = _fills(step, form, default=(0,))
    borders = Borders(Border(step.padding_mode, fill or (0,)), Border(step.padding_mode, mask_fill))
    padding, is_pad = _padding(step.padding or 0), type(step).__name__ == "Pad"
    if library_of(step) == "v2" and not is_pad:  # it keeps left, right, top, bottom
        padding = np.resize(step.padding or 0, (2, 2)).T[:, ::-1]
    is_mirrored = step.padding_mode in ("reflect", "symmetric")
    # The border would follow an earlier cut, or an earlier border, and not the image's own edge.
    if padding.min() < 0 and step.padding_mode != "constant":
        return None
    if is_pad:
        return Crop(partial(crops.pad, padding), borders, is_random=False, evens_sizes=False)
    if step.pad_if_needed and (padding.min() < 0 or (is_mirrored and padding.any())):
        return None
    return Crop(partial(crops.random_crop, _pair(step.size), padding, step.pad_if_needed), borders)


def _filter(step: Any, form: Form) -> Filter:
    modes, is_pil = step.interpolation, form.kind == "pil"
    names = list(map(_name, modes if isinstance(modes, tuple | list) else [modes]))
    interpolations = tuple(INTERPOLATIONS[name] for name in names)
    is_exact = "nearest-exact" in names  # whether masks then get it too depends on the version
    if (is_exact and form.has_masks) or ("nearest" in interpolations and len(names) > 1):
        raise LookupError(names)
    rule: Rule = "pillow" if is_pil else "exact" if is_exact else "torch"
    antialias = is_pil or bool(getattr(step, "antialias", True))
    in_bytes = is_pil or (library_of(step) == "v2" and form.dtype == torch.uint8)
    return Filter(interpolations, antialias, rule, in_bytes, is_pil and pillow_goes_down_first())


def sampling_of(step: Any, form: Form) -> Sampling:
    """That of one of torchvision's warps. Raises `LookupError` if it is not reproduced."""
    interpolation = INTERPOLATIONS[_name(step.interpolation)]
    fill, mask_fill = _fills(step, form, None if interpolation == "bilinear" else (0,))
    return Sampling(form.kind, interpolation, fill, mask_fill)


def _name(interpolation: Any) -> Any:
    return getattr(interpolation, "value", interpolation)


def _fills(step: Any, form: Form, default: Fill | None) -> tuple[Fill | None, Fill]:
    """For the image and for masks. v2 may have one for each class, and `form` names no class."""
    given = getattr(step, "_fill", {"others": step.fill})
    fills = {_class(key): default if fill is None else as_fill(fill) for key, fill in given.items()}
    others = fills.get("others", default)
    classes = (
        ["PIL.Image", "others"] if form.kind == "pil" else ["torchvision.Image", "torch.Tensor"]
    )
    fill, alternative = (fills.get(name, others) for name in classes)
    if fill != alternative:
        raise LookupError(classes)
    return fill, fills.get("torchvision.Mask", others) or (0,)


def _class(key: type | str) -> str:
    return key if isinstance(key, str) else f"{key.__module__.split('.')[0]}.{key.__name__}"


def _albumentations(step: Any, form: Form) -> Step | None:
    name = type(step).__name__
    can_turn = form.size is None or form.size[0] == form.size[1]
    match name:
        case "HorizontalFlip":
            return Flip([(0, 1, 0)], step.p)
        case "VerticalFlip":
            return Flip([(1, 0, 0)], step.p)
        case "Transpose" if can_turn:
            return Flip([(0, 0, 1)], step.p)
        case "RandomRotate90" if can_turn:
            return Flip(_TURNS, step.p)
        case "D4" | "SquareSymmetry" if can_turn:
            return Flip(_TURNS + _MIRRORS, step.p)
        case "Rotate" if not step.crop_border:
            return _opencv_warp(step, form, warps.AlbumentationsAffine(_pair(step.limit)))
        case "Affine" | "ShiftScaleRotate" if not step.fit_output:
            shift = step.translate_px or step.translate_percent or {"x": 0, "y": 0}
            affine = warps.AlbumentationsAffine(
                _pair(step.rotate),
                _ranges(shift),
                _ranges(step.scale),
                _ranges(step.shear),
                shifts_in_pixels=bool(step.translate_px),
                keeps_ratio=step.keep_ratio,
                is_balanced=step.balanced_scale,
            )
            return _opencv_warp(step, form, affine)
        case "RandomResizedCrop":
            place = partial(random_window, _pair(step.scale), _pair(step.ratio))
            return Resize(_pair(step.size), _opencv_filter(step, form), place)
        case "Resize":
            return Resize((step.height, step.width), _opencv_filter(step, form))
        case "RandomCrop" | "CenterCrop":
            pad_position = step.pad_position if getattr(step, "pad_if_needed", False) else None
            position = "random" if name == "RandomCrop" else "center"
            place = partial(crops.crop_or_pad, (step.height, step.width), position, pad_position)
            borders = _opencv_borders(step) if pad_position else Borders()
            return Crop(place, borders, is_random="random" in (position, pad_position))
        case "Pad":
            place = partial(crops.pad, _padding(step.padding))
            return Crop(place, _opencv_borders(step), is_random=False, evens_sizes=False)
        case "PadIfNeeded":
            least = step.min_height or 0, step.min_width or 0
            divisors = step.pad_height_divisor or 1, step.pad_width_divisor or 1
            place = partial(crops.pad_if_needed, least, divisors, step.position)
            return Crop(place, _opencv_borders(step), step.position == "random", evens_sizes=False)
    return None


def _opencv_borders(step: Any) -> Borders:
    mode = _OPENCV_MODES[step.border_mode]
    return Borders(Border(mode, as_fill(step.fill)), Border(mode, as_fill(step.fill_mask or 0)))


def _opencv_interpolation(step: Any, form: Form) -> Interpolation:
    if getattr(step, "area_for_downscale", None) or (form.has_masks and step.mask_interpolation):
        raise LookupError(step.mask_interpolation)
    return _OPENCV_INTERPOLATIONS[step.interpolation]


def _opencv_filter(step: Any, form: Form) -> Filter:
    return Filter((_opencv_interpolation(step, form),), False, "opencv", clips_between=False)


def _opencv_warp(step: Any, form: Form, affine: warps.AlbumentationsAffine) -> Step:
    pixels, masks = _opencv_borders(step)
    interpolation = _opencv_interpolation(step, form)
    return warps.Warp(
        affine, Sampling("array", interpolation, pixels.fill, masks.fill, pixels.mode)
    )


def _padding(sides: Any) -> Array:
    """((top, left), (bottom, right)), from one number, or two, or left, top, right and bottom."""
    return np.resize(sides, (2, 2))[:, ::-1]


def _pair(values: Any) -> tuple[Any, Any]:
    first, second = np.resize(values, 2).tolist()
    return first, second


def _ranges(by_axis: dict[str, Any]) -> warps.Ranges:
    return _pair(by_axis["x"]), _pair(by_axis["y"])


def as_fill(values: Any) -> Fill:
    return tuple(np.ravel(values).tolist())
