"""Which of the libraries' steps are served here."""

from typing import Any

import numpy as np

from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.crops import Borders, Crop, Flip, anywhere
from nbgpu._augment.geometry.windows import Border
from nbgpu._augment.step import Form, Step, library_of


def recognise(step: Any, form: Form) -> Step | None:
    """The batched equal of one of a library's steps, if it has one with these settings."""
    library = library_of(step)
    if library not in ("v1", "v2", "albumentations"):
        return None
    match type(step).__name__:
        case "RandomHorizontalFlip" | "HorizontalFlip":
            return Flip([(0, 1, 0)], step.p)
        case "RandomVerticalFlip" | "VerticalFlip":
            return Flip([(1, 0, 0)], step.p)
        case "CenterCrop" if library != "albumentations":
            size = np.array(step.size)

            def middle(sizes: Array) -> tuple[Array, Array]:
                spare = (sizes - size) / 2
                return np.where(spare < 0, np.ceil(spare), spare.round()).astype(int), size

            return Crop(middle, is_random=False)
        case "RandomCrop" if library == "albumentations" and not step.pad_if_needed:
            size, none = np.array((step.height, step.width)), np.array(0)
            return Crop(lambda sizes: (anywhere(tuple(size), none, none, sizes), size))
        case "RandomCrop" if not step.pad_if_needed and not isinstance(step.fill, dict):
            sides = np.resize(step.padding or 0, 4)
            before, after = sides[[[2, 0], [3, 1]] if library == "v2" else [[1, 0], [3, 2]]]
            size = np.array(step.size)
            border = Border(step.padding_mode, tuple(np.ravel(step.fill or 0).tolist()))
            return Crop(
                lambda sizes: (anywhere(tuple(size), before, after, sizes), size),
                Borders(border, border),
            )
    return None
