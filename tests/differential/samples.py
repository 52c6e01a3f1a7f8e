"""Takes a batch apart into samples, and each sample into what is fixed and what is drawn."""

import numpy as np

FIXED = ("structure", "x", "label", "shade", "alignment", "pinned", "pinned_mask")
DRAWN = ("draw", "crop", "flip", "free")
_PICTURES = ("image", "mask", "pinned", "pinned_mask", "free", "free_mask")
_LEVELS = 255 / 4  # of a byte, in a unit of a normalized image
_TOLERANCE = 4  # levels: 2 for each of two steps


class Near:
    """A normalized image, which equals those that batched steps may make of it."""

    def __init__(self, values):
        self.levels = (values + 2) * _LEVELS

    def __eq__(self, other):
        is_alike = isinstance(other, Near) and other.levels.shape == self.levels.shape
        return is_alike and abs(self.levels - other.levels).max() < _TOLERANCE + 0.5

    def __repr__(self):
        return f"an image of mean {self.levels.mean():.1f} and deviation {self.levels.std():.1f}"


def samples_of(batch, case):
    """A dict of comparable values for each sample."""
    names = case.field_names
    is_unstacked = isinstance(batch, list) and isinstance(batch[0], tuple | dict)
    first = _by_name(batch[0] if is_unstacked else batch, names)
    structure = repr(
        [type(batch).__name__, is_unstacked and type(batch[0]).__name__]
        + [_kind(name, value, is_unstacked, case.is_ragged) for name, value in first.items()]
    )
    if is_unstacked:
        rows = [{k: np.asarray(v) for k, v in _by_name(item, names).items()} for item in batch]
    else:
        columns = [np.asarray(column) for column in first.values()]
        rows = [dict(zip(first, row, strict=True)) for row in zip(*columns, strict=True)]
    for row in rows if case.is_ragged else ():  # its padding depends on the others in its batch
        row["x"], row["width"] = np.trim_zeros(row["x"]), np.array(len(row["x"]))
    return [_sample(row) | {"structure": structure} for row in rows]


def _by_name(values, names):
    return values if isinstance(values, dict) else dict(zip(names, values, strict=True))


def _kind(name, value, is_one, is_ragged):
    shape = tuple(getattr(value, "shape", ()))[not is_one :]
    shape = len(shape) if is_ragged and name == "x" else shape
    return f"{name}: {type(value).__name__} {getattr(value, 'dtype', '')} {shape}"


def _sample(row):
    sample = {name: value.tolist() for name, value in row.items() if name not in _PICTURES}
    if "image" in row:
        shade, columns, rows = row["image"]
        sample["pixels"] = hash(tuple(row[name].tobytes() for name in _PICTURES if name in row))
        # Rounded, since a batched Normalize may differ in the last bit.
        sample["shade"] = round(float(shade.min()), 3), round(float(shade.max()), 3)
        sample["crop"] = round(float(columns.min()), 3), round(float(rows.min()), 3)
        sample["flip"] = bool(columns[0, 0] > columns[0, -1])
    if "mask" in row:
        offsets = (columns + 16 * rows) * _LEVELS - row["mask"]  # see `outline`
        sample["alignment"] = round(4 * float(offsets.min())), round(4 * float(offsets.max()))
    if "pinned" in row:
        sample["pinned"] = Near(row["pinned"])
    if "pinned_mask" in row:
        sample["pinned_mask"] = row["pinned_mask"].tolist()
    if "free" in row:
        sample["free"] = hash(row["free"].tobytes())
    return sample
