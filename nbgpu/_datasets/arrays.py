"""Reads arrays: which are samples or labels, and which samples are images."""

import math

import numpy as np

from nbgpu._datasets.array_file import StoredArray, arrays_in
from nbgpu._datasets.contents import Array, Contents, Request, Split
from nbgpu._datasets.files import Files
from nbgpu._datasets.labels import encode_labels
from nbgpu._datasets.names import name_some, split_of, words
from nbgpu._errors import NbgpuError

_ROLE_WORDS = {
    "classes": {"classes", "names", "classnames", "vocab"},
    "labels": {"y", "label", "labels", "lbl", "lbls", "target", "targets", "class"},
    "samples": {"x", "image", "images", "img", "imgs", "data"}
    | {"features", "input", "inputs", "samples"},
}
_SMALLEST_IMAGE = 8  # smaller squares of plain numbers are more likely matrices

Roles = dict[str, dict[str, StoredArray]]  # {role: {split: array}}


def read_arrays(files: Files, request: Request) -> Contents:
    """Read every split. Images are kept as uint8 only if all of them hold pixels."""
    roles, unused = _assign_roles(files, request)
    samples, labels = roles["samples"], roles["labels"]
    shapes = [_served_shape(array) for array in samples.values()]
    if len({shape[1:] for shape in shapes}) > 1:
        each = name_some(f"{array} is {array.shape}" for array in samples.values())
        raise NbgpuError(f"The splits' samples differ in shape: {each}. Load them one by one.")
    if labels and "train" in samples and "train" not in labels:
        raise NbgpuError(f"{samples['train']} has no labels, unlike the other splits. Add them.")
    values = sum(map(math.prod, shapes))
    unpacked = max(0 if array.mapped else array.nbytes for array in samples.values())
    if pixels := len(shapes[0]) == 4:
        request.ensure_room(values, unpacked)  # the least they could take, before reading them
        pixels = all(map(_holds_pixels, samples.values()))
    request.ensure_room(values * (1 if pixels else 4), unpacked)
    splits = {}
    for split, array in samples.items():
        raw_labels = _read_labels(labels[split], array) if split in labels else None
        origin = " and ".join(each[split].key for each in (samples, labels) if split in each)
        splits[split] = Split(_read_samples(array, pixels), raw_labels, origin)
    notes = files.left_out(unused, "neither samples nor labels; features= and label= choose those")
    label = "none, since no array is named like y or labels (label= chooses it)"
    label = f"array {name_some(array.key for array in labels.values())}" if labels else label
    contents = encode_labels(Contents(splits, None, notes, {"label": label}), request)
    if "train" in roles["classes"] and contents.classes:
        names = [str(name) for name in roles["classes"]["train"].read()]
        if contents.classes == [str(n) for n in range(len(contents.classes))][: len(names)]:
            contents.classes = names
            contents.roles["label"] += f", named by {roles['classes']['train'].key}"
    return contents


def _assign_roles(files: Files, request: Request) -> tuple[Roles, list[str]]:
    """Each array's role and split, from names such as `x_train`; and the unused arrays."""
    arrays = {
        f"{name}/{array.key}" if array.member else name: array
        for name in files.arrays
        for array in arrays_in(files.root / name)
    }
    keys = [array.key for array in arrays.values()]
    for asked in (request.label, *(request.features or ())):
        if asked is not None and asked not in keys:
            known = name_some(map(repr, keys), 12)
            raise NbgpuError(f"{files.path} has no array {asked!r}. Pass one of: {known}.")
    roles: Roles = {role: {} for role in _ROLE_WORDS}
    unnamed: dict[str, list[StoredArray]] = {}
    for name, array in arrays.items():
        split, role = split_of(name) or "train", _named_role(array, request)
        if role is None or (len(arrays) == 1 and not request.features):
            unnamed.setdefault(split, []).append(array)
        elif not _is_duplicate(other := roles[role].setdefault(split, array), array):
            raise NbgpuError(
                f"{other} and {array} could both be the {split} {role}. "
                "Choose with features= for the samples, and label= for the labels."
            )
    for split, rest in unnamed.items():
        rest.sort(key=lambda array: -math.prod(array.shape))
        if split not in roles["samples"] and not request.features and _stands_out(*rest):
            roles["samples"][split] = rest.pop(0)
            # np.savez(file, images, labels) calls them arr_0 and arr_1.
            if rest and rest[0].key.startswith("arr_") and split not in roles["labels"]:
                roles["labels"][split] = rest.pop()
    if not roles["samples"] or {*roles["labels"], *roles["classes"]} - set(roles["samples"]):
        each = name_some((f"{name} {array.shape}" for name, array in arrays.items()), 6)
        raise NbgpuError(
            f"{files.path} does not say which arrays are the samples: it has {each or 'none'}. "
            "Name them with features= and label=, or call them x_train, y_train and so on."
        )
    return roles, [array.key for rest in unnamed.values() for array in rest]


def _named_role(array: StoredArray, request: Request) -> str | None:
    if array.key == request.label:
        return "labels"
    if array.key in (request.features or ()):
        return "samples"
    # The file's name speaks for an .npz only where its array has none: train-labels.npz/arr_0.
    said = set(words(array.path.stem.lower() if array.key == "arr_0" else array.key))
    role = next((role for role, spellings in _ROLE_WORDS.items() if said & spellings), None)
    if role == "classes" and (array.dtype.kind not in "US" or said & {"feature", "file", "image"}):
        return None
    chosen = {"labels": request.label, "samples": request.features}
    return role if chosen.get(role or "") is None else None


def _is_duplicate(first: StoredArray, second: StoredArray) -> bool:
    """Whether two are one array, as in IDX folders that hold each file packed and unpacked."""
    names = [[word for word in words(array.key) if word != "gz"] for array in (first, second)]
    alike = names[0] == names[1] and (first.shape, first.dtype) == (second.shape, second.dtype)
    return first is second or (alike and np.array_equal(first.read(), second.read()))


def _stands_out(largest: StoredArray, *others: StoredArray) -> bool:
    """Whether an array must be the samples: it is alone, or beside a smaller one as long."""
    smaller = all(math.prod(other.shape) < math.prod(largest.shape) for other in others)
    return len(others) < 2 and smaller and all(o.shape[:1] == largest.shape[:1] for o in others)


def _served_shape(array: StoredArray) -> tuple[int, ...]:
    """The shape in which samples are served, which for images is NCHW."""
    shape = array.shape
    if not shape or 0 in shape:
        raise NbgpuError(f"{array} has shape {shape}, so no samples. Save one row for each.")
    if len(shape) == 3 and (shape[1] == shape[2] >= _SMALLEST_IMAGE or array.dtype == np.uint8):
        return (shape[0], 1, *shape[1:])
    if _is_channels_last(shape):
        return (shape[0], shape[3], *shape[1:3])
    return (*shape, 1) if len(shape) == 1 else shape


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[3] in (1, 3, 4) and shape[1] not in (1, 3)


def _holds_pixels(array: StoredArray) -> bool:
    """Whether the values are whole numbers from 0 to 255, whatever type they were saved in."""
    if array.dtype == np.uint8 or array.dtype.kind not in "iuf":
        return array.dtype == np.uint8
    brightest = 0
    for chunk in array.chunks():
        if not (chunk.min() >= 0 and chunk.max() <= 255 and (chunk == chunk.round()).all()):
            return False
        brightest = max(brightest, chunk.max())
    return brightest > 1


def _read_samples(array: StoredArray, pixels: bool) -> Array:
    result = np.empty(_served_shape(array), np.uint8 if pixels else np.float32)
    start, channels_last = 0, _is_channels_last(array.shape)
    for chunk in array.chunks():
        _check_numbers(array, chunk, start)
        rows = result[start : start + len(chunk)]
        rows[:] = np.moveaxis(chunk, 3, 1) if channels_last else chunk.reshape(rows.shape)
        start += len(chunk)
    if result.ndim == 4 and not pixels and array.dtype.str[1:] == "u2":
        result /= 65535
    return result


def _read_labels(array: StoredArray, samples: StoredArray) -> Array:
    if array.shape[:1] != samples.shape[:1]:
        raise NbgpuError(
            f"{array} has shape {array.shape}, but {samples} has {samples.shape[0]:,} samples. "
            "Save one label for each sample."
        )
    labels = array.read()
    if labels.dtype.kind != "U":
        _check_numbers(array, labels, 0)
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def _check_numbers(array: StoredArray, chunk: Array, start: int) -> None:
    if chunk.dtype.kind not in "biuf":
        raise NbgpuError(f"{array} holds {chunk.dtype}, not plain numbers. Save it as float32.")
    if chunk.dtype.kind == "f" and not (usable := np.abs(chunk) <= np.finfo(np.float32).max).all():
        raise NbgpuError(
            f"{array} has NaN, infinity or a number too large for float32 in row "
            f"{start + np.argwhere(~usable)[0, 0]:,}. Fill it in or remove the row; "
            "nbgpu.preload takes arrays as they are."
        )
