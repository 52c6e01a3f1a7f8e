"""Finds images' splits and classes in the names of their folders."""

import re
from posixpath import basename, dirname

from nbgpu._datasets.files import Files
from nbgpu._datasets.image_stack import Listing
from nbgpu._datasets.names import SPLITS, name_some, split_in_name, words
from nbgpu._errors import NbgpuError

Folder = tuple[str, ...]

# A lone folder with such a name holds images without saying what they show.
_NO_CLASS = {"images", "image", "imgs", "img", "photos", "pictures", "data", "files", "unknown"}
_NO_CLASS |= {"png", "jpg", "jpeg", "all", "dummy", "none", "nolabel"}
_MASK = re.compile(
    r"[-_. ]?(?<![a-z])(masks?|seg|segmentations?|annotations?|labels?|trimaps?|gt|ground.?truth)"
    r"(?![a-z])([-_]\d$)?",
    re.IGNORECASE,
)


def find_masks(images: list[str]) -> set[str]:
    """The images named as masks of others: `a_mask.png` or `masks/a.png` for `images/a.jpg`."""
    folders = set(map(dirname, images))
    of_masks = {folder for folder in folders if _MASK.search(basename(folder))}
    stems = [(name, dirname(name), basename(name).rpartition(".")[0]) for name in images]
    suspects = [(n, f, s) for n, f, s in stems if f in of_masks or _MASK.search(s)]
    if not suspects:
        return set()
    # Class folders such as mask/ and no_mask/ may number their files alike, and are no pairs.
    plain = {f for f in folders - of_masks if all(map(_is_generic, words(basename(f))))}
    twins = {(None if f in plain else f, s) for _, f, s in stems if f not in of_masks}
    return {
        name
        for name, folder, stem in suspects
        for twin in [_MASK.sub("", stem)]
        if (None, twin) in twins or (twin != stem and (folder, twin) in twins)
    }


def _is_generic(word: str) -> bool:
    return word in _NO_CLASS or bool(split_in_name(word))


def listings_from_folders(files: Files) -> tuple[dict[str, Listing], list[str]]:
    """Read `class/`, `split/class/` and `class/split/`, however deeply they are wrapped."""
    grouped: dict[str, list[str]] = {}
    for name in files.images:
        grouped.setdefault(name.rpartition("/")[0], []).append(name)
    images = {tuple(filter(None, folder.split("/"))): names for folder, names in grouped.items()}
    depth = _split_depth(list(images))
    if depth is None:
        return {"train": _by_class(images, set(), files)}, []
    parts: dict[str, dict[Folder, list[str]]] = {}
    outside: list[str] = []
    for folder, names in images.items():
        if len(folder) > depth and split_in_name(folder[depth]):
            parts.setdefault(folder[depth], {})[folder[:depth] + folder[depth + 1 :]] = names
        else:
            outside += names
    notes = files.left_out(outside, "outside the train, valid and test folders")
    listings: dict[str, Listing] = {}
    for split, name in _split_folders(list(parts), files, notes).items():
        known = set(listings["train"].labels) if "train" in listings else set()
        listings[split] = _by_class(parts[name], known, files)
    return listings, notes


def _split_depth(folders: list[Folder]) -> int | None:
    """How deep the split folders lie. One `train` among `bus` and `car` is a class."""
    for depth in range(max(map(len, folders))):
        deep = [folder for folder in folders if len(folder) > depth]
        names = {folder[depth] for folder in deep}
        splits = {name: split for name in names if (split := split_in_name(name))}
        kinds = set(splits.values())
        inside = {f[depth + 1] for f in deep if f[depth] in splits and len(f) > depth + 1}
        if len(kinds) == 1 and len(set(filter(None, map(split_in_name, inside)))) > 1:
            continue  # a wrapper around the real splits
        # `test tube` and `steam train` are splits only if nothing else fits.
        bare = {split for name, split in splits.items() if name.isalnum()}
        mostly_bare = len(bare) > 1 and len(names) <= 2 * len(splits)
        if len(inside) > 1 or mostly_bare or len(kinds) == len(names):
            return depth
    return None


def _split_folders(names: list[str], files: Files, notes: list[str]) -> dict[str, str]:
    """Choose each split's folder, train first."""
    chosen: dict[str, str] = {}
    for name in names:
        other = chosen.setdefault(split := split_in_name(name) or "train", name)
        if other != name:
            raise NbgpuError(
                f"{files.path} has both {other} and {name}, and only one can be the {split} "
                "split. Rename or move one, or pass the path of the one that you want."
            )
    if extra := chosen.pop("extra", None):
        if "test" in chosen and "valid" not in chosen:
            chosen["valid"] = chosen.pop("test")
        if chosen.setdefault("test", extra) != extra:
            notes += files.left_out([extra], "there are three splits without it")
    return {split: chosen[split] for split in SPLITS if split in chosen}


def _by_class(images: dict[Folder, list[str]], known: set[str], files: Files) -> Listing:
    """List one split. Its classes are the first folders that differ; deeper ones are theirs."""
    [folder, *others] = images
    generic = not folder or any(map(_is_generic, words(folder[-1])))
    if not others and generic and not known & set(folder):
        return Listing(images[folder])
    levels = [set(names) for names in zip(*images, strict=False)]
    depth = next(
        (at for at, names in enumerate(levels) if len(names) > 1 or names <= known), len(levels)
    )
    depth = depth if others else min(depth, len(folder) - 1)
    listing = Listing()
    for folder, names in images.items():
        if len(folder) <= depth:
            raise NbgpuError(
                f"In {files.path}, {name_some(names)} lie beside the class folders, in none "
                "of them. Move each into its class's folder, or out of the dataset."
            )
        if known and folder[depth] not in known:
            raise NbgpuError(
                f"{files.locate(names[0])} is in the class {folder[depth]!r}, which the training "
                f"images lack (they have {name_some(sorted(known), 10)}). Rename or remove its "
                "folder, or pass the path of the training folder."
            )
        listing.names += names
        listing.labels += [folder[depth]] * len(names)
    return listing
