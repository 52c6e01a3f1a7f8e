"""The fields that a padded batch can have, each gathered from ragged storage with no waiting."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpu._machine.peaks import empty_data
from nbgpu._stores.preload.sequences import Sequences, Strand, Values
from nbgpu._stores.preload.table import Numbers


class Frame(NamedTuple):
    """How sequences lie in a padded field. Its width is the longest, rounded up, or `least`."""

    strand: int  # whose lengths they have
    multiple: int
    least: int
    pads_left: bool
    is_batch_first: bool


class Picked:
    """The rows of one batch, on the host and as `placed` on a device, and what its fields share."""

    def __init__(self, storage: Sequences, rows: Numbers, placed: torch.Tensor) -> None:
        self.storage, self.rows, self.placed = storage, rows, placed
        self._spans: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._grids: dict[Frame, tuple[torch.Tensor, torch.Tensor]] = {}

    def span(self, strand: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Where each row starts, and its length."""
        if strand not in self._spans:
            offsets = self._resident(self.storage.strands[strand].offsets)
            starts = offsets.index_select(0, self.placed)
            self._spans[strand] = starts, offsets[1:].index_select(0, self.placed).sub_(starts)
        return self._spans[strand]

    def grid(self, frame: Frame) -> tuple[torch.Tensor, torch.Tensor]:
        """For each place in a padded field, where its value is stored and whether it is padding."""
        if frame not in self._grids:
            longest = int(self.storage.strands[frame.strand].lengths(self.rows).max())
            width = max(frame.least, -(-longest // frame.multiple) * frame.multiple)
            starts, lengths = self.span(frame.strand)
            places = torch.arange(width, device=starts.device)
            if frame.is_batch_first:
                starts, lengths = starts[:, None], lengths[:, None]
            else:
                places = places[:, None]
            if frame.pads_left:
                places = places + (lengths - width)
            is_padding = places < 0 if frame.pads_left else places >= lengths
            self._grids[frame] = (starts + places).masked_fill_(is_padding, 0), is_padding
        return self._grids[frame]

    def take(self, strand: int, places: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        stored = self.storage.strands[strand]
        if stored.is_constant:
            return torch.full_like(places, stored.values[0].item(), dtype=dtype)
        values = self._resident(stored.values).take(places)
        return (values.view(torch.uint16) if stored.values.dtype == np.uint16 else values).to(dtype)

    def _resident(self, array: Values) -> torch.Tensor:
        key, uploads = (id(array), device := self.placed.device), self.storage.uploads
        if key not in uploads:  # torch can convert uint16, but not gather it
            own = torch.from_numpy(array.view(np.int16) if array.dtype == np.uint16 else array)
            is_there = own.device == device
            uploads[key] = own if is_there else empty_data(own.shape, own.dtype, device).copy_(own)
        return uploads[key]


Recipe = Callable[[Picked], Any]


def recipes(examples: list[tuple[Picked, Any]]) -> Iterator[Recipe]:
    """The ways in which a field may have been made, given its values in some batches."""
    picked, field = examples[0]
    strands = list(enumerate(picked.storage.strands))
    measures = {id(s.offsets): n for n, s in strands if s.form.dtype is not None and s.form.ndim}
    if type(field) in (list, tuple):
        yield from (partial(_listed_lengths, type(field), n) for n in measures.values())
        yield from (partial(_listed, type(field), n) for n, s in strands if not _is_sequence(s))
    if type(field) is not torch.Tensor or field.requires_grad or field.ndim not in (1, 2):
        return
    numeric = [(n, s) for n, s in strands if s.form.dtype is not None]
    if field.shape in ((len(picked.rows),), (len(picked.rows), 1)):
        shape = (-1, *field.shape[1:])
        yield from (partial(_stacked, n, field.dtype, shape) for n, s in numeric if not s.form.ndim)
        yield from (partial(_lengths, n, field.dtype, shape) for n in measures.values())
    for key, measure in measures.items() if field.ndim == 2 else ():
        for frame, inner, pad in _frames(examples, measure):
            own = (n for n, s in numeric if s.form.ndim and id(s.offsets) == key)
            yield partial(_mask, frame, inner, pad, field.dtype)
            yield from (partial(_padded, n, frame, pad, field.dtype) for n in own)


def _frames(examples: list[tuple[Picked, Any]], strand: int) -> Iterator[tuple[Frame, Any, Any]]:
    """Each frame that gives the examples' shapes, with a value from inside it and its padding."""
    longest = np.array([p.storage.strands[strand].lengths(p.rows).max() for p, _ in examples])
    for is_batch_first, pads_left in itertools.product((True, False), (False, True)):
        widths = np.array([field.shape[is_batch_first] for _, field in examples])
        multiple, least = max(1, int(np.gcd.reduce(widths))), int(widths.min())
        if not np.array_equal(widths, np.maximum(least, -(-longest // multiple) * multiple)):
            continue
        frame, found = Frame(strand, multiple, least, pads_left, is_batch_first), [0, 0]
        for picked, field in examples:
            if (is_padding := picked.grid(frame)[1]).shape != field.shape:
                break
            for side, values in enumerate((field[~is_padding], field[is_padding])):
                found[side] = values[0].item() if len(values) else found[side]
        else:
            yield frame, found[0], found[1]


def _is_sequence(strand: Strand) -> bool:
    return strand.form.dtype is not None and strand.form.ndim > 0


def _padded(strand: int, frame: Frame, pad: Any, dtype: torch.dtype, picked: Picked) -> Any:
    places, is_padding = picked.grid(frame)
    return picked.take(strand, places, dtype).masked_fill_(is_padding, pad)


def _mask(frame: Frame, inner: Any, pad: Any, dtype: torch.dtype, picked: Picked) -> Any:
    is_padding = picked.grid(frame)[1]
    return torch.full_like(is_padding, inner, dtype=dtype).masked_fill_(is_padding, pad)


def _stacked(strand: int, dtype: torch.dtype, shape: tuple[int, ...], picked: Picked) -> Any:
    return picked.take(strand, picked.placed, dtype).view(shape)


def _lengths(strand: int, dtype: torch.dtype, shape: tuple[int, ...], picked: Picked) -> Any:
    return picked.span(strand)[1].to(dtype, copy=True).view(shape)


def _listed(kind: type, strand: int, picked: Picked) -> Any:
    storage = picked.storage
    return kind(storage.value(storage.strands[strand], row) for row in picked.rows.tolist())


def _listed_lengths(kind: type, strand: int, picked: Picked) -> Any:
    return kind(picked.storage.strands[strand].lengths(picked.rows).tolist())
