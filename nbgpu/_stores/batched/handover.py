"""Batches in two halves: workers stack the items' fixed parts, and the device finishes them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from nbgpu._batches import Structure, as_tensor, flatten
from nbgpu._items.parts import Internal
from nbgpu._items.source import Collate, Item
from nbgpu._machine.uploads import to_device
from nbgpu._stores.base import Batch
from nbgpu._stores.batched.rest import BatchedRest
from nbgpu._stores.preload.table import Irregular, joined
from nbgpu._stores.preload.table_writer import layouts


class Unfinished(NamedTuple):
    """The plain fields of one item or of a batch, whose pipelines have yet to run."""

    fields: Any


class Mixed(NamedTuple):
    """A batch of which some items were finished by themselves. `order` joins the two parts."""

    fields: Any
    finished: Batch
    order: np.ndarray[Any, Any]


class Handover(Internal):
    """For items whose fixed parts are like `sample`, and which end up like `items`.

    Raises `NotBatched`.
    """

    def __init__(self, sample: Sequence[Item], items: list[Item], stack: Collate) -> None:
        self.rest, self._stack = BatchedRest(sample), stack
        leaves, self._structure = flatten(self.rest.inputs(sample[0]))
        self.example, self._layout = leaves, layouts(items, stack)[1]

    def fields(self, fixed: Item) -> list[Any] | None:
        """What a worker sends of an item. None if it would not stack with the others."""
        with suppress(Irregular):
            leaves, structure = flatten(self.rest.inputs(fixed))
            if _form(leaves, structure) == _form(self.example, self._structure):
                # A dataset may read each image into the same array.
                return [leaf.clone() if type(leaf) is torch.Tensor else leaf for leaf in leaves]
        return None

    def collate(self, entries: list[Item], stack: Collate = default_collate) -> Batch:
        """A batch of `Unfinished` entries, which `stack` joins, and of any finished items."""
        is_finished = [not isinstance(entry, Unfinished) for entry in entries]
        if all(is_finished):
            return self._stack(entries)
        fields = stack([entry.fields for entry in entries if isinstance(entry, Unfinished)])
        if not any(is_finished):
            return Unfinished(fields)
        finished = self._stack([entry for entry in entries if not isinstance(entry, Unfinished)])
        return Mixed(fields, finished, np.argsort(np.argsort(is_finished, kind="stable")))

    def finish(self, batch: Batch, device: torch.device) -> Batch:
        """The batch that the loader would have given, from what `collate` gave."""
        if not isinstance(batch, Unfinished | Mixed):
            return batch
        fields = self.rest.finish(_plain(batch.fields, device))
        if isinstance(batch, Mixed):
            others = _plain(flatten(batch.finished, self._structure or False)[0], device)
            fields = joined(fields, others, torch.from_numpy(batch.order), device)
        return self._layout.arrange(fields)


def _form(leaves: list[Any], structure: Structure) -> object:
    return structure, [(type(x), getattr(x, "dtype", 0), getattr(x, "shape", 0)) for x in leaves]


def _plain(fields: list[Any], device: torch.device) -> list[Any]:
    return [to_device(as_tensor(x), device) if torch.is_tensor(x) else x for x in fields]
