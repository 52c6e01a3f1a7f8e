"""What `load` was asked for, and the dataset in main memory that its readers make of that."""

from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray

from nbgpu._stores.budget import ensure_fits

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
