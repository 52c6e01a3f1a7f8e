"""Chooses each split's table among a folder's files, and opens it by its format."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from nbgpu._datasets.cells import is_data
from nbgpu._datasets.files import AUDIO, Files
from nbgpu._datasets.names import SPLITS, is_image, is_parquet, name_some, split_of, words
from nbgpu._datasets.table import Table
from nbgpu._datasets.text_table import sniff
from nbgpu._errors import NbgpuError


def open_table(
    files: Files, parts: list[str], accepts: Callable[[list[str]], bool] = is_data
) -> Table | None:
    """A parquet table's parts, or a text table; None if that has no row that `accepts` does."""
    if not is_parquet(parts[0]):
        return sniff(files.root / parts[0], accepts)
    from nbgpu._datasets.frames import open_parquet  # pandas is slow to import

    return open_parquet(*(files.root / name for name in parts))


def open_numbers(files: Files, parts: list[str], features_chosen: bool) -> Table:
    """Open a table of numbers. One that lists recordings or other files holds no samples."""
    table = open_table(files, parts)
    listing = table or open_table(files, parts, any)
    if listing and not (table and features_chosen):
        stems = {Path(name).stem: name for name in files.unreadable}
        for cells in map(listing.sample_cells, range(min(len(listing.names), 64))):
            names = [stems.get(cell, cell) for cell in cells[-4:]]
            if all(map(AUDIO.fullmatch, names)) and len(set(cells)) > len(cells) // 2:
                raise NbgpuError(
                    f"{listing.path} lists audio files, such as {names[0]}. Read it with pandas, "
                    "and pass the paths and labels to nbgpu.audio.Clips. To load only its "
                    "numbers, list their columns in features=."
                )
    if table is None:
        raise NbgpuError(
            f"{files.locate(parts[0])} has no rows of numbers, and lists no images in or under its "
            "folder. For text or other data, pass a Dataset to nbgpu.preload."
        )
    return table


def tables_by_split(files: Files) -> dict[str, list[str]]:
    """Choose each split's table, train first.

    Parquet files numbered alike are one table, and one named like a text table is its copy.
    """
    stems = {name.partition(".")[0] for name in files.tables if not is_parquet(name)}
    names = [n for n in files.data_tables if not (is_parquet(n) and n.partition(".")[0] in stems)]
    if not any(map(split_of, names)):
        names = [name for name in names if not name.lower().endswith(".txt")] or names
    tables: dict[object, list[str]] = {}
    for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(12), name)):
        folder, _, base = name.rpartition("/")
        unnumbered = (folder, re.sub(r"[0-9a-f]{8,}|\d+", "", base))
        tables.setdefault(unnumbered if is_parquet(name) else name, []).append(name)
    named = [(split, parts) for parts in tables.values() if (split := split_of(parts[0]))]
    named = named or [("train", parts) for parts in tables.values()]
    chosen, apart = dict(named), any(is_labels(parts[0]) for _, parts in named)
    if len(chosen) < len(named) or (len(tables) > 1 and (apart or "train" not in chosen)):
        raise NbgpuError(
            f"{files.path} holds several tables ({name_some(names, 6)}) that are not one each for "
            "train, valid and test. Pass the path of one, or join them with pandas and load the "
            "DataFrame."
        )
    return {split: chosen[split] for split in SPLITS if split in chosen}


def is_labels(name: str) -> bool:
    return not {"labels", "y", "targets"}.isdisjoint(words(name))


def lists_images(files: Files, name: str) -> bool:
    """Whether a table's first rows name images, judged without walking a vast folder."""
    parent = (files.root / name).parent
    with os.scandir(parent) as entries:
        near = [parent, *(Path(entry) for entry in entries if entry.is_dir())][:32]
    found = open_table(files, [name], any)
    if found is None or len(found.names) > 64:
        return False
    rows = [row for _, row in found.sample[:4]]
    # A bare number is an image's name only under a heading that says so.
    has_ids = any({"id", "image", "file"} & set(words(cell)) for cell in (*found.names, *rows[0]))
    stems = {cell for row in rows for cell in row[:4] if cell and (has_ids or not cell.isdigit())}
    return any(is_image(cell) for row in rows for cell in row) or any(
        os.path.exists(f"{folder}/{stem}.{suffix}")  # noqa: PTH110 - Path.exists can raise
        for folder in near
        for stem in stems
        for suffix in ("png", "jpg", "jpeg", "tif")
    )
