"""Finds how much of a batch is padding, from the values that it has on the host."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from nbgpu._batches import as_tensor, is_dense
from nbgpu._user_code.padding import PaddingCode, read_padding_code

IGNORED_LABEL = -100  # which torch's losses skip

_LEAST_WIDTH = 16
_MOST_VALUES = 2**22  # that are read of one field
_FEATURES = 8  # that are read of each position
_LEAST_SYMBOLS = 4  # kinds of token, as DNA has
_LEAST_LENGTHS = 3  # different ones in a batch that has no mask
_STRAYS = 0.02  # of the real positions, that may look like padding
_TOKENIZERS_FIELDS = ("input_ids", "ids", "token_type_ids", "offset_mapping", "special_tokens_mask")

Path = tuple[str | int, ...]
Fields = dict[Path, torch.Tensor]


@dataclass
class PaddedBatch:
    """The lengths in one batch."""

    rows: int
    width: int  # that they are padded to
    longest: int
    mean: float


@dataclass
class Trimming:
    """The fields to cut, each as the source of its key."""

    within: str  # leads from the batch to their container
    mask: str
    fields: list[str]
    labels: list[str]  # those of them whose padding the loss ignores
    is_tuple: bool  # the container, which then cannot be changed


@dataclass
class Padding:
    """The padding in the batches that were studied."""

    batches: list[PaddedBatch] = field(default_factory=list)
    is_masked: bool = False
    has_lengths: bool = False  # the batches list them, which only a model that packs needs
    trimming: Trimming | None = None  # if a mask shows that it would cut nothing else
    code: PaddingCode = field(default_factory=PaddingCode)


def with_batch(so_far: Padding | None, batch: object) -> Padding | None:
    """What is known of a loader's padding after one more batch."""
    fields = dict(_fields(batch))
    if not (found := _real_positions(fields)):
        return so_far
    mask, real = found
    first, end = _extents(real)
    lengths, (rows, width) = end - first, real.shape
    studied = PaddedBatch(rows, width, int(lengths.max()), float(lengths.float().mean()))
    trimming = _trimming(batch, fields, mask, real) if mask and not first.any() else None
    padding = so_far or Padding(trimming=trimming, code=read_padding_code())
    return replace(
        padding,
        batches=[*padding.batches, studied],
        is_masked=mask is not None,
        has_lengths=any(f.shape == lengths.shape and (f == lengths).all() for f in fields.values()),
        trimming=trimming if trimming == padding.trimming else None,
    )


def _fields(value: object, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    """A batch's host tensors, each with the keys that lead to it."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf" and value.size <= _MOST_VALUES:
            yield path, as_tensor(value)
    elif isinstance(value, torch.Tensor):
        if is_dense(value) and value.is_cpu and not value.is_complex():
            yield path, as_tensor(value)
    elif isinstance(value, Mapping | tuple | list) and len(path) < 2 and len(value) < 32:
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _fields(part, (*path, key))


def _real_positions(fields: Fields) -> tuple[Path | None, torch.Tensor] | None:
    """Where the batch's largest field is not padding, by row, and the mask that says so if any.

    Padding in a smaller one, such as an image's caption, costs little.
    """
    size = max((values.numel() for values in fields.values()), default=0)
    largest = [values for values in fields.values() if values.numel() == size]
    if not size or largest[0].ndim not in (2, 3):
        return None
    # Token ids count even beside wider notes on each token, such as its offsets.
    ids = [f for f in fields.values() if f.shape == largest[0].shape[:2] and _is_integer(f)]
    for values in {id(each): each for each in [*ids, *largest]}.values():
        for sequences in _as_sequences(values):
            for path, mask in fields.items():
                if _is_mask_of(mask, sequences):
                    return path, mask.bool()
            if (real := _unmasked(sequences)) is not None:
                return None, real
    return None


def _as_sequences(values: torch.Tensor) -> Iterator[torch.Tensor]:
    """The ways to read a field as (row, position, feature), with a few of its features."""
    if values.ndim == 2:
        layouts = [values[..., None]]
    else:
        layouts = [values, values.transpose(1, 2)] if values.is_floating_point() else []
    for layout in layouts:
        sequences = layout[..., :: -(-layout.shape[2] // _FEATURES)]
        if layout.shape[1] >= _LEAST_WIDTH and sequences.numel() <= _MOST_VALUES:
            yield sequences


def _is_integer(values: torch.Tensor) -> bool:
    return values.dtype in (torch.int16, torch.int32, torch.int64)


def _is_mask_of(mask: torch.Tensor, sequences: torch.Tensor) -> bool:
    """Whether each row has one run of ones, outside which the sequences have a single value."""
    if mask.shape != sequences.shape[:2] or not (_is_binary(mask[0]) and _is_binary(mask)):
        return False
    real = mask.bool()
    first, end = _extents(real)
    is_run = bool((real.sum(1) == end - first).all()) and not real.all()
    return is_run and _is_constant(sequences[~real]) and _is_varied(sequences[real])


def _unmasked(sequences: torch.Tensor) -> torch.Tensor | None:
    """The real positions, if the ends hold a value that the sequences themselves hardly do."""
    if sequences.is_floating_point():
        # A picture's black border is at the top too, and a sparse row has zeros throughout.
        ends_in_zeros = not sequences[:, -1].any(1).all()
        pads = [0] if ends_in_zeros and sequences[:, 0].any(1).float().mean() > 0.9 else []
    else:
        ends = sequences[:, -1, 0], sequences[:, 0, 0]
        pads = [pad for end in ends if (end == (pad := int(end.mode().values))).sum() > 1]
    for pad in pads if sequences.dtype != torch.uint8 else ():
        real = (sequences != pad).any(2)
        first, end = _extents(real)
        lengths, content = end - first, sequences[real]
        strays = int(lengths.sum() - real.sum()) + int((content == pad).sum()) / content.shape[1]
        # A table's empty last columns are alike in every row.
        is_ragged = len(lengths.unique()) >= _LEAST_LENGTHS and not real.all()
        if is_ragged and strays <= _STRAYS * len(content) and _is_varied(content):
            return real
    return None


def _extents(real: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's first real position, and the one after its last."""
    marks = real.byte()
    return marks.argmax(1), (real.shape[1] - marks.flip(1).argmax(1)) * real.any(1)


def _is_binary(values: torch.Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _is_constant(values: torch.Tensor) -> bool:
    return bool((values == values[:1]).all())


def _is_varied(values: torch.Tensor) -> bool:
    return len(values.flatten()[:1000].float().unique()) >= _LEAST_SYMBOLS


def _trimming(batch: object, fields: Fields, mask: Path, real: torch.Tensor) -> Trimming | None:
    """How to cut the columns that are all padding, unless the loss or the model may read them."""
    wide = {path: values for path, values in fields.items() if real.shape[1] in values.shape[1:]}
    labels = []
    for path, values in wide.items():
        is_beside_mask = path[:-1] == mask[:-1] and values.shape[:2] == real.shape
        if not is_beside_mask or not _is_constant(padded := values[~real]):
            return None
        if values.ndim == 2 and (padded == IGNORED_LABEL).all():
            labels.append(path)
        elif not _is_input(path, values, fields[mask], wide):
            return None
    container = batch[mask[0]] if len(mask) > 1 else batch  # type: ignore[index]
    is_tuple = type(container) is tuple and len(mask) == 1
    if not is_tuple and not hasattr(container, "__setitem__"):
        return None
    return Trimming(
        "".join(f"[{key!r}]" for key in mask[:-1]),
        repr(mask[-1]),
        [repr(path[-1]) for path in wide],
        [repr(path[-1]) for path in labels],
        is_tuple,
    )


def _is_input(path: Path, values: torch.Tensor, mask: torch.Tensor, wide: Fields) -> bool:
    """Whether a field is one of a tokenizer's, not a second sequence or a target for each token."""
    if isinstance(path[-1], str):
        return values is mask or path[-1] in _TOKENIZERS_FIELDS
    return values is mask or path == next(iter(wide)) or not values.any()
