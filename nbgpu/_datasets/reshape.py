"""What is done to a dataset after reading, whatever its format: resizing and splitting."""

import numpy as np
import torch
from torch.nn.functional import interpolate

from nbgpu._datasets.contents import Array, Contents, Request, Split, chunk_rows
from nbgpu._engine.order import permutation
from nbgpu._errors import NbgpuError
from nbgpu._units import plural


def resize(contents: Contents, request: Request) -> None:
    """Apply `image_size` to images that came as arrays; files are resized as they are decoded."""
    size = request.image_size
    if size is None:
        return
    if not all(split.holds_images for split in contents.splits.values()):
        raise NbgpuError(f"{request.source} holds no images to resize. Leave image_size= out.")
    todo = [split for split in contents.splits.values() if split.x.shape[2:] != (size, size)]
    if todo:
        request.ensure_room(sum(split.x[:, :, 0, 0].nbytes for split in todo) * size * size)
    for split in todo:
        split.x = _resized(split.x, size)


def _resized(images: Array, size: int) -> Array:
    count, channels, height, width = images.shape
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    squares = torch.from_numpy(images)[:, :, top : top + side, left : left + side]
    result = np.empty((count, channels, size, size), images.dtype)
    step = chunk_rows(4 * channels * max(side, size) ** 2)
    for start in range(0, count, step):
        piece = squares[start : start + step].float()
        piece = interpolate(piece, (size, size), mode="bilinear", antialias=True)
        result[start : start + step] = (
            piece.round_() if result.dtype == np.uint8 else piece
        ).numpy()
    return result


def assign_splits(contents: Contents, source: str, valid: float | None, seed: int) -> None:
    """A labelled held-out split is `valid`, an unlabelled one `test`; `valid=` makes another."""
    splits = contents.splits
    if "train" not in splits:
        first = splits.pop(name := "valid" if "valid" in splits else "test")
        splits["train" if first.labels is not None or splits or name == "valid" else "test"] = first
    if "train" in splits and splits["train"].labels is not None:
        if "valid" in splits and splits["valid"].labels is None and "test" not in splits:
            splits["test"] = splits.pop("valid")
        if "test" in splits and splits["test"].labels is not None and "valid" not in splits:
            splits["valid"] = splits.pop("test")
    if not valid:
        return
    if "train" not in splits or len(splits) == 3:
        has = "its own valid and test splits" if "train" in splits else "no training samples"
        raise NbgpuError(f"{source} has {has}, so valid={valid} cannot apply. Leave it out.")
    if "valid" in splits:
        splits["test"] = splits["valid"]
    total = len(splits["train"].x)
    held = round(total * valid)
    if not 0 < held < total:
        raise NbgpuError(
            f"valid={valid} would hold out {held} of the {plural(total, 'sample')} in {source}. "
            "Pass a share that leaves samples on both sides."
        )
    splits["train"], splits["valid"] = _hold_out(splits["train"], held, seed)


def _hold_out(split: Split, held: int, seed: int) -> tuple[Split, Split]:
    """Swap the chosen rows to the end and cut there, so that no second copy is ever needed."""
    total = len(split.x)
    cut = total - held
    generator = torch.Generator().manual_seed(int(seed))
    chosen = np.zeros(total, bool)
    chosen[permutation(total, generator)[:held].numpy()] = True
    leaving, coming = np.flatnonzero(chosen[:cut]), cut + np.flatnonzero(~chosen[cut:])
    arrays = [array for array in (split.x, split.labels) if array is not None]
    step = chunk_rows(split.x[0].nbytes)
    for start in range(0, len(leaving), step):
        front, back = leaving[start : start + step], coming[start : start + step]
        for array in arrays:
            array[front], array[back] = array[back], array[front]
    return Split(*(array[:cut] for array in arrays)), Split(*(array[cut:] for array in arrays))
