"""Decodes image files to upright 8-bit grey or RGB pixels: one file, or many into one array."""

import io
import os
import struct
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from nbgpu._datasets.contents import Array, Contents, Request, Split
from nbgpu._datasets.files import Files, damaged, name_some
from nbgpu._errors import NbgpuError
from nbgpu._machine.host import usable_cores
from nbgpu._one_off import Progress

MAX_PIXELS = 120_000_000
Issues = dict[str, list[str]]  # {what deserves a warning: the files that it is true of}

# Not every format that Pillow knows: for some it starts another program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_TINY_BYTES = 60_000
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_PROBED = 16  # files looked at before allocating, to learn the size and whether there is colour
_BATCH = 32
_SLOW_FILE_SECONDS = 400e-6  # under this, threads lose more in passing the GIL than they gain


def decode(path: str, size: int | None, issues: Issues) -> Image.Image:
    """Decode a file as `L` or `RGB`, adding to `issues`."""
    try:
        data = Path(path).read_bytes()
        image, issue = _decode_bytes(data, size)
        if issue:
            issues.setdefault(issue, []).append(path)
        return image if size is None else fit(image, (size, size))
    except UnidentifiedImageError as error:
        raise damaged(path, "it is not an image" if data else "it is empty") from error
    except MemoryError as error:
        raise NbgpuError(f"{path} will not fit in RAM. Pass a smaller image_size=.") from error
    except Exception as error:  # Pillow's decoders raise almost anything on damaged files
        raise damaged(path, error) from error


def fit(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """The largest centred part of the right proportions, at the right size."""
    return image if image.size == size else ImageOps.fit(image, size, Image.Resampling.BILINEAR)


def _decode_bytes(data: bytes, size: int | None) -> tuple[Image.Image, str | None]:
    Image.init()
    opened = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    if opened.width * opened.height > MAX_PIXELS:
        raise ValueError(f"at {opened.width}×{opened.height} it is over {MAX_PIXELS:,} pixels")
    if opened.format == "PNG":  # decoding alone does not check the pixels' checksum
        Image.open(io.BytesIO(data), formats=["PNG"]).verify()
    # A phone's MPO is one photo and its previews.
    animated = opened.format != "MPO" and getattr(opened, "is_animated", False)
    if size:
        opened.draft(None, (2 * size, 2 * size))  # a JPEG decodes much faster at a smaller scale
    image, issue = plain(opened)
    return image, "have several frames, and only the first was read" if animated else issue


def plain(image: Image.Image) -> tuple[Image.Image, str | None]:
    """Turn an image upright in place, and give it as `L` or `RGB` with any issue to warn of."""
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return _to_8_bit(image) if image.mode.startswith(("I", "F")) else (_to_grey_or_rgb(image), None)


def _to_grey_or_rgb(image: Image.Image) -> Image.Image:
    """Convert an image. Alpha is dropped, as by torchvision, unless it is all there is."""
    if image.mode in ("L", "RGB"):
        return image
    grey = image.mode in ("1", "LA", "La")
    if image.mode == "P":
        colours = image.getpalette() or []
        grey = colours[0::3] == colours[1::3] == colours[2::3]
    full = image.convert("RGBA") if image.mode in ("P", "PA", "LA", "RGBA") else None
    if full is not None:
        *bands, alpha = (band.getextrema() for band in full.split())
        if alpha[0] != alpha[1] and all(low == high for low, high in bands):
            # A drawing in one ink on a clear ground: without its alpha it would be blank.
            ground = "white" if full.convert("L").tobytes()[0] < 128 else "black"
            full = Image.alpha_composite(Image.new("RGBA", full.size, ground), full)
    return (full or image).convert("L" if grey else "RGB")


def _to_8_bit(image: Image.Image) -> tuple[Image.Image, str | None]:
    """Scale 16-bit and float grey, which Pillow's own conversion would clip to white."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values run from {values.min()} to {values.max()}, not 0 to {white}")
    pixels = (values * np.float32(255 / white)).round().astype(np.uint8)
    dark = white > 1 and 0 < values.max() < 1024
    issue = "use few of their 16 bits, so are nearly black" if dark else None
    return Image.fromarray(pixels), issue


def decode_tiny_pngs(paths: list[str], channels: int, height: int, width: int) -> Array | None:
    """Decode plain 8-bit PNGs of this shape as one tall image, to NCHW; None if any is not one.

    For 28×28 images, a call for each file to Pillow, torchvision or OpenCV costs far more.
    """
    row = 1 + width * channels  # each row starts with the number of its filter
    if height * row > _TINY_BYTES:
        return None
    fields = b"IHDR" + struct.pack(">IIBB3x", width, height, 8, 0 if channels == 1 else 2)
    start = b"\x89PNG\r\n\x1a\n\0\0\0\r" + fields + zlib.crc32(fields).to_bytes(4)
    images = [b""]
    for path in paths:
        file = os.open(path, _READ_ONLY)
        try:
            data = os.read(file, _TINY_BYTES)
        finally:
            os.close(file)
        one_chunk = data[37:41] == b"IDAT" and len(data) == int.from_bytes(data[33:37]) + 57
        if not (one_chunk and data.startswith(start) and data.endswith(_PNG_END)):
            return None
        try:
            images.append(zlib.decompress(data[41:-16]))  # which checks the pixels' checksum
        except zlib.error:
            return None
        if len(images[-1]) != height * row:
            return None
    # A filter may refer to the row above, which for an image's first row must be black.
    rows = zlib.compress(bytes(row).join(images), level=0)
    mode = "L" if channels == 1 else "RGB"
    try:
        tall = Image.frombytes(mode, (width, len(paths) * (height + 1)), rows, "zip", mode)
    except ValueError:
        return None
    return np.asarray(tall).reshape(-1, height + 1, width, channels)[:, 1:].transpose(0, 3, 1, 2)


@dataclass
class Listing:
    """A split's image files in order, named as in `Files`, and their labels as text."""

    names: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)

    @property
    def folder(self) -> str:
        """The deepest folder that holds them all."""
        return os.path.commonprefix(self.names).rpartition("/")[0]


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
