"""A dataset in main memory, and the steps that every format shares: size and splits."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import interpolate

from nbgpu._engine.order import permutation
from nbgpu._errors import NbgpuError
from nbgpu._stores.budget import ensure_fits
from nbgpu._units import plural

Array = NDArray[Any]

CHUNK_BYTES = 4_000_000  # readers work in chunks of about this size, so memory stays flat


@dataclass
class Split:
    """One split's samples and labels. `x` is float32, or uint8 for pixels to divide by 255."""

    x: Array
    labels: Array | None = None
    origin: str = ""  # the file, folder or arrays that it was read from

    @property
    def holds_images(self) -> bool:
        return self.x.ndim == 4


@dataclass
class Contents:
    """A dataset in main memory. On every load, `notes` become warnings and `roles` the repr."""

    splits: dict[str, Split]
    classes: list[str] | None = None
    notes: list[str] = field(default_factory=list)
    roles: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """The arguments of one call of `load` that bear on reading."""

    source: str
    device: torch.device
    image_size: int | None = None
    label: str | int | None = None
    decimal: str | None = None
    features: tuple[str | int, ...] | None = None
    task: str | None = None

    def ensure_room(self, nbytes: int, on_the_way: int = 0) -> None:
        """Refuse, before allocating, what the device or main memory on the way cannot hold."""
        way_out = (
            "Load a part of it, pass a smaller image_size= for images, "
            "or keep it on disk behind a DataLoader."
        )
        needs = {self.device: nbytes, torch.device("cpu"): nbytes + on_the_way}
        for device, size in needs.items():
            ensure_fits(size, device, f"the data of {self.source}", way_out)


def row_chunks(count: int, row_bytes: int) -> list[slice]:
    """Slices that cut so many rows into chunks of about `CHUNK_BYTES`."""
    step = max(1, CHUNK_BYTES // max(1, row_bytes))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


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
        count, channels, height, width = split.x.shape
        side = min(height, width)
        top, left = (height - side) // 2, (width - side) // 2
        squares = torch.from_numpy(split.x)[:, :, top : top + side, left : left + side]
        split.x = np.empty((count, channels, size, size), split.x.dtype)
        for rows in row_chunks(count, 4 * channels * max(side, size) ** 2):
            chunk = interpolate(squares[rows].float(), size, mode="bilinear", antialias=True)
            split.x[rows] = (chunk.round_() if split.x.dtype == np.uint8 else chunk).numpy()


def assign_splits(contents: Contents, source: str, valid: float | None, seed: int) -> None:
    """Call a labelled held-out split `valid` and an unlabelled one `test`, and apply `valid=`."""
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
    origin = splits["train"].origin
    splits["train"], splits["valid"] = _hold_out(splits["train"], held, seed)
    splits["train"].origin, splits["valid"].origin = origin, f"train, by valid={valid}"


def _hold_out(split: Split, held: int, seed: int) -> tuple[Split, Split]:
    """Swap the chosen rows to the end and cut there, so that no second copy is ever needed."""
    total = len(split.x)
    cut = total - held
    generator = torch.Generator().manual_seed(int(seed))
    chosen = np.zeros(total, bool)
    chosen[permutation(total, generator)[:held].numpy()] = True
    leaving, coming = np.flatnonzero(chosen[:cut]), cut + np.flatnonzero(~chosen[cut:])
    arrays = [array for array in (split.x, split.labels) if array is not None]
    for rows in row_chunks(len(leaving), split.x[0].nbytes):
        front, back = leaving[rows], coming[rows]
        for array in arrays:
            array[front], array[back] = array[back], array[front]
    return Split(*(array[:cut] for array in arrays)), Split(*(array[cut:] for array in arrays))
