"""Where items are kept: in a table on any device if they are alike, else packed in RAM."""

from typing import Any, Protocol

import torch


class Store(Protocol):
    """Items by row number. What it hands out is a copy, safe to edit in place."""

    @property
    def device(self) -> torch.device: ...

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]: ...

    def __len__(self) -> int: ...

    def item(self, row: int) -> Any: ...
