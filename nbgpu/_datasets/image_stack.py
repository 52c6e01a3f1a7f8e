"""Decodes a dataset's image files into one array."""

import posixpath
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from nbgpu._datasets.contents import Array, Contents, Request, Split
from nbgpu._datasets.files import Files
from nbgpu._datasets.image_file import MAX_PIXELS, Issues, decode
from nbgpu._datasets.names import name_some
from nbgpu._datasets.tiny_pngs import decode_tiny_pngs
from nbgpu._errors import NbgpuError
from nbgpu._machine.host import usable_cores
from nbgpu._one_off import Progress

_PROBED = 16  # files looked at before allocating, to learn the size and whether there is colour
_BATCH = 32
_SLOW_FILE_SECONDS = 400e-6  # under this, threads lose more in passing the GIL than they gain


@dataclass
class Listing:
    """A split's image files in order, named as in `Files`, and their labels as text."""

    names: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)

    @property
    def folder(self) -> str:
        """The deepest folder that holds them all."""
        return posixpath.commonpath([*{posixpath.dirname(name) for name in self.names}])


class _ColourFound(Exception):
    """A colour image has turned up among grey ones."""


def decode_splits(listings: dict[str, Listing], files: Files, request: Request) -> Contents:
    """Decode the images of every split, at one size and with one number of channels."""
    names = [name for listing in listings.values() for name in listing.names]
    issues: Issues = {}
    pixels = None
    with suppress(_ColourFound):
        pixels = _stack(files, names, 1, request, issues)
    if pixels is None:  # start again, now that the grey array is freed: widening it needs both
        pixels = _stack(files, names, 3, request, issues)
    splits = {}
    for name, listing in listings.items():
        labels = np.array(listing.labels, object) if listing.labels else None
        splits[name] = Split(pixels[: len(listing.names)], labels, listing.folder)
        pixels = pixels[len(listing.names) :]
    notes = [f"These images {why}: {name_some(sorted(set(issues[why])))}." for why in issues]
    return Contents(splits, None, notes)


def _stack(
    files: Files, names: list[str], channels: int, request: Request, issues: Issues
) -> Array:
    """Decode files into one NCHW array."""
    first = files.locate(names[0])
    if size := request.image_size:  # before decoding: even one image may be too large
        if size**2 > MAX_PIXELS:
            raise NbgpuError(
                f"image_size={size} will not fit: an image may have {MAX_PIXELS:,} pixels. "
                "Pass the side in pixels, such as image_size=224."
            )
        request.ensure_room(len(names) * channels * size**2)
    width, height = decode(first, request.image_size, {}).size

    def pixels_of(path: str) -> Array:
        image = decode(path, request.image_size, issues)
        if image.size != (width, height):
            raise NbgpuError(
                f"The images differ in size: {first} is {width}×{height}, and {path} is "
                f"{image.width}×{image.height}. Pass image_size=, such as image_size=64, "
                "to resize them all."
            )
        if image.mode == "RGB" and channels == 1:
            raise _ColourFound
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def fill(rows: slice, stop: threading.Event) -> None:
        paths = [files.locate(name) for name in names[rows]]
        if (pixels := decode_tiny_pngs(paths, channels, height, width)) is not None:
            stack[rows] = pixels
            return
        for index, path in enumerate(paths, rows.start):
            if not stop.is_set():
                stack[index] = pixels_of(path)

    for name in names[:: max(1, len(names) // _PROBED)]:
        pixels_of(files.locate(name))
    request.ensure_room(len(names) * channels * height * width)
    stack = np.empty((len(names), channels, height, width), np.uint8)
    _run_in_batches(fill, len(names))
    return stack


def _run_in_batches(work: Callable[[slice, threading.Event], None], count: int) -> None:
    """Do each batch's work: here while batches are quick, in threads for large or slow files."""
    stop = threading.Event()

    def run(start: int) -> int:
        work(slice(start, start + _BATCH), stop)
        return min(_BATCH, count - start)

    starts = iter(range(0, count, _BATCH))
    with Progress(total=count, desc="Reading", unit=" images", leave=False, delay=0.5) as bar:
        slow_batches = 0
        for start in starts:
            began = time.perf_counter()
            bar.update(run(start))
            slow = time.perf_counter() - began > _BATCH * _SLOW_FILE_SECONDS
            slow_batches = slow_batches + 1 if slow else 0
            if slow_batches == 3:
                break
        with ThreadPoolExecutor(min(16, 2 * usable_cores()), "nbgpu-load") as pool:
            try:
                for done in pool.map(run, starts):
                    bar.update(done)
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
