"""Decodes many tiny PNGs at once."""

import os
import struct
import zlib

import numpy as np
from PIL import Image

from nbgpu._datasets.contents import Array

_TINY_BYTES = 60_000
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)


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
