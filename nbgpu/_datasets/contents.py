"""What every reader is given, and what it gives back."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nbgpu._stores.budget import ensure_fits

Array = np.ndarray[Any, Any]

CHUNK_BYTES = 16_000_000  # readers work in pieces of about this size, so memory stays flat


@dataclass
class Split:
    """`x` is uint8 only for images, which are then served divided by 255; otherwise float32."""

    x: Array
    labels: Array | None = None

    @property
    def holds_images(self) -> bool:
        return self.x.ndim == 4


@dataclass
class Contents:
    """A dataset in main memory. `notes` become warnings on every load, cached or not."""

    splits: dict[str, Split]
    classes: list[str] | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    """One call of `load`."""

    source: str
    device: torch.device
    image_size: int | None = None
    label: str | int | None = None
    decimal: str | None = None

    def ensure_room(self, nbytes: int) -> None:
        """Refuse, before allocating, what the device or main memory on the way cannot hold."""
        way_out = (
            "Load a part of it, pass a smaller image_size= for images, "
            "or keep it on disk behind a DataLoader."
        )
        for device in dict.fromkeys((self.device, torch.device("cpu"))):
            ensure_fits(nbytes, device, f"the data of {self.source}", way_out)


def chunk_rows(row_bytes: int) -> int:
    """How many rows of this size make one piece of work."""
    return max(1, CHUNK_BYTES // max(1, row_bytes))
