"""Takes a batch apart into samples, and each sample into what is fixed and what is drawn."""

import numpy as np

FIXED = ("structure", "x", "label", "shade")
DRAWN = ("draw", "crop", "flip")


def samples_of(batch, names):
    """A dict of comparable values for each sample."""
    is_unstacked = isinstance(batch, list) and isinstance(batch[0], tuple | dict)
    first = _by_name(batch[0] if is_unstacked else batch, names)
    structure = repr(
        [type(batch).__name__, is_unstacked and type(batch[0]).__name__]
        + [_kind(name, value, is_unstacked) for name, value in first.items()]
    )
    if is_unstacked:
        rows = [{k: np.asarray(v) for k, v in _by_name(item, names).items()} for item in batch]
    else:
        columns = [np.asarray(column) for column in first.values()]
        rows = [dict(zip(first, row, strict=True)) for row in zip(*columns, strict=True)]
    return [_sample(row) | {"structure": structure} for row in rows]


def _by_name(values, names):
    return values if isinstance(values, dict) else dict(zip(names, values, strict=True))


def _kind(name, value, is_one):
    shape = tuple(getattr(value, "shape", ()))[not is_one :]
    return f"{name}: {type(value).__name__} {getattr(value, 'dtype', '')} {shape}"


def _sample(row):
    sample = {name: value.tolist() for name, value in row.items() if name != "image"}
    if "image" in row:
        shade, columns, rows = row["image"]
        sample["pixels"] = hash(row["image"].tobytes())
        # Rounded, since a batched Normalize may differ in the last bit.
        sample["shade"] = round(float(shade.min()), 3), round(float(shade.max()), 3)
        sample["crop"] = round(float(columns.min()), 3), round(float(rows.min()), 3)
        sample["flip"] = bool(columns[0, 0] > columns[0, -1])
    return sample
