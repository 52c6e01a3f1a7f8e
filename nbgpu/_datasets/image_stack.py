"""Decoding many image files into one array."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from nbgpu._datasets.contents import Array, Contents, Request, Split
from nbgpu._datasets.files import Files, name_some
from nbgpu._datasets.image_file import decode
from nbgpu._datasets.tiny_pngs import decode_tiny_pngs
from nbgpu._errors import NbgpuError
from nbgpu._feed.progress import Progress
from nbgpu._machine.host import usable_cores

_PROBED = 16  # files looked at before allocating, to learn the size and whether there is colour
_BATCH = 32
_SLOW_FILE_SECONDS = 400e-6  # under this, threads lose more in passing the GIL than they gain


@dataclass
class Listing:
    """A split's image files in order, named as in `Files`, and their labels as text."""

    names: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)


class _ColourFound(Exception):
    """A colour image has turned up among grey ones."""


def decode_splits(listings: dict[str, Listing], files: Files, request: Request) -> Contents:
    """The images of every split, at one size and with one number of channels."""
    names = [name for listing in listings.values() for name in listing.names]
    issues: dict[str, list[str]] = {}
    pixels = _stack(names, files, request, issues)
    splits = {}
    for name, listing in listings.items():
        labels = np.array(listing.labels, object) if listing.labels else None
        splits[name] = Split(pixels[: len(listing.names)], labels)
        pixels = pixels[len(listing.names) :]
    notes = [
        f"These images {why}: {name_some(sorted(set(found)))}." for why, found in issues.items()
    ]
    return Contents(splits, None, notes)


def _stack(names: list[str], files: Files, request: Request, issues: dict[str, list[str]]) -> Array:
    first = files.locate(names[0])
    width, height = decode(first, request.image_size, {}).size

    def pixels_of(path: str, channels: int) -> Array:
        image = decode(path, request.image_size, issues)
        if image.size != (width, height):
            raise NbgpuError(
                f"The images differ in size: {first} is {width}×{height}, and {path} is "
                f"{image.width}×{image.height}. Pass image_size=, such as image_size=64, "
                "to resize them all."
            )
        if image.mode == "L":
            return np.asarray(image)
        if channels == 1:
            raise _ColourFound
        return np.asarray(image).transpose(2, 0, 1)

    def attempt(channels: int) -> Array:
        for name in names[:: max(1, len(names) // _PROBED)]:
            pixels_of(files.locate(name), channels)
        request.ensure_room(len(names) * channels * height * width)
        stack = np.empty((len(names), channels, height, width), np.uint8)

        def fill(start: int, stop: threading.Event) -> None:
            paths = [files.locate(name) for name in names[start : start + _BATCH]]
            if (pixels := decode_tiny_pngs(paths, channels, height, width)) is not None:
                stack[start : start + _BATCH] = pixels
                return
            for index, path in enumerate(paths, start):
                if not stop.is_set():
                    stack[index] = pixels_of(path, channels)

        _run_in_batches(fill, len(names))
        return stack

    try:
        return attempt(channels=1)
    except _ColourFound:
        pass  # start again, once the grey array is freed: widening it would need both at once
    return attempt(channels=3)


def _run_in_batches(work: Callable[[int, threading.Event], None], count: int) -> None:
    """Alone while steps are quick; in threads for large images and slow disks."""
    stop = threading.Event()

    def run(start: int) -> int:
        work(start, stop)
        return min(_BATCH, count - start)

    starts = iter(range(0, count, _BATCH))
    with Progress(
        total=count, desc="Reading images", unit=" images", leave=False, delay=0.5
    ) as bar:
        slow_steps = 0
        for start in starts:
            began = time.perf_counter()
            bar.update(run(start))
            slow = time.perf_counter() - began > _BATCH * _SLOW_FILE_SECONDS
            slow_steps = slow_steps + 1 if slow else 0
            if slow_steps == 3:
                break
        with ThreadPoolExecutor(min(16, 2 * usable_cores()), "nbgpu-load") as pool:
            try:
                for done in pool.map(run, starts):
                    bar.update(done)
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
