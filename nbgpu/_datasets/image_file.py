"""Decodes an image file to upright 8-bit grey or RGB pixels."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from nbgpu._datasets.opening import damaged
from nbgpu._errors import NbgpuError

MAX_PIXELS = 120_000_000
Issues = dict[str, list[str]]  # {what deserves a warning: the files that it is true of}

# Not every format that Pillow knows: for some it starts another program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")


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
