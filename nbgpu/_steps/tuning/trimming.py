"""Cutting off the last columns of a batch, where they hold nothing but padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbgpu._batches import Structure, as_tensor, flatten, is_dense, unflatten

_LEAST_WIDTH = 16
_LEAST_CUT = 0.05  # of the columns, on average
MOST_WIDTHS = 8  # that batches are cut to under CUDA graphs, since each width needs its own


@dataclass(frozen=True)
class Trimming:
    """The fields of a batch that are padded together, by their places among its leaves.

    A column is cut only if it is padding in every row of every one of them. Whether the model
    ignores it is for a trial to show.
    """

    parts: object  # the batch's keys and nesting; fastai makes a tuple of a loader's list
    pads: dict[int, float]
    lengths: tuple[int, ...]  # fields that may list the rows' lengths, which no cut goes below

    @classmethod
    def learnt(cls, batches: Sequence[Any]) -> "Trimming | None":
        """How to trim such batches, if their longest fields end in columns of one value."""
        leaves, structure = flatten(batches[0])
        tensors = {place: as_tensor(leaf) for place, leaf in enumerate(leaves) if is_dense(leaf)}
        sequences = {p: t for p, t in tensors.items() if t.ndim in (2, 3) and t.numel()}
        shape = max((t.shape[:2] for t in sequences.values()), key=lambda s: s[1], default=(0, 0))
        if shape[1] < _LEAST_WIDTH:
            return None
        pads = {p: _commonest(t[:, -1]) for p, t in sequences.items() if t.shape[:2] == shape}
        ends = _ends([tensors[place] for place in pads], list(pads.values()))
        columns = {p: t for p, t in tensors.items() if t.shape == shape[:1] and _is_integer(t)}
        lengths = (p for p, t in columns.items() if ((ends <= t) & (t <= shape[1])).all())
        trimming = cls(structure and structure[1:], pads, tuple(lengths))
        kept = [trimming.share_kept(batch) for batch in batches]
        return trimming if sum(kept) <= (1 - _LEAST_CUT) * len(kept) else None

    def cut(self, batch: Any, *, in_few_widths: bool = False) -> Any:
        leaves, structure = flatten(batch)
        needed, width = self._widths(leaves, structure)
        if in_few_widths and width:
            needed += -needed % -(-width // MOST_WIDTHS)
        if needed >= width:
            return batch
        for place in self.pads:
            leaves[place] = leaves[place][:, :needed].contiguous()
        return unflatten(structure, iter(leaves))

    def share_kept(self, batch: Any) -> float:
        needed, width = self._widths(*flatten(batch))
        return needed / width if needed < width else 1.0

    def _widths(self, leaves: list[Any], structure: Structure) -> tuple[int, int]:
        """The columns that are needed, and that there are: both 0 for a batch of another form."""
        is_alike = (structure and structure[1:]) == self.parts
        fields = [leaves[place] for place in self.pads] if is_alike else []
        shapes = {field.shape[:2] if is_dense(field) and field.ndim > 1 else () for field in fields}
        if len(shapes) != 1 or not all(shapes) or not fields[0].numel():
            return 0, 0
        ends = _ends(fields, list(self.pads.values()))
        for place in self.lengths:
            ends = ends.maximum(as_tensor(leaves[place]).to(ends.device))
        return max(1, int(ends.max())), fields[0].shape[1]


def _ends(fields: list[torch.Tensor], pads: list[float]) -> torch.Tensor:
    """For each row, the column from which on every field has only its pad."""
    rows, width = fields[0].shape[:2]
    real = torch.zeros(rows, width, dtype=torch.bool, device=fields[0].device)
    for field, pad in zip(fields, pads, strict=True):
        real |= (as_tensor(field) != pad).reshape(rows, width, -1).any(2).to(real.device)
    return (real * torch.arange(1, width + 1, device=real.device)).amax(1)


def _commonest(values: torch.Tensor) -> float:
    kinds, counts = values.cpu().unique(return_counts=True)
    commonest: float = kinds[counts.argmax()].item()
    return commonest


def _is_integer(values: torch.Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex() or values.dtype == torch.bool)
