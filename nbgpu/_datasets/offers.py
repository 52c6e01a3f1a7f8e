"""What could be loaded here, and roughly how large each would be, without reading it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nbgpu._datasets import named
from nbgpu._datasets.columns import assign_columns, is_data
from nbgpu._datasets.files import Files, walk
from nbgpu._datasets.image_file import decode
from nbgpu._datasets.text_table import sniff
from nbgpu._errors import NbgpuError
from nbgpu._units import plural

KAGGLE_INPUT = Path("/kaggle/input")
PHOTO_SIZE = 128  # for images that differ in size, and so cannot be loaded as they are

_MAX_FILES = 300_000  # listing more would keep the user waiting
_SAMPLED = 8


@dataclass(frozen=True)
class Offer:
    """A dataset for the picker to list, with its estimated size in memory."""

    source: str
    about: str = ""
    nbytes: int | None = None
    image_size: int | None = None


def offers() -> list[Offer]:
    """What is attached to this Kaggle notebook, then the named datasets."""
    return [offer(source) for source in (*map(str, _mounted()), *named.DATASETS)]


def offer(source: str) -> Offer:
    """Describe a named dataset or a folder."""
    if name := named.find(source):
        dataset = named.DATASETS[name]
        about = dataset.about + ("" if named.is_local(name) else ", to download")
        return Offer(source, about, dataset.nbytes)
    # Whatever is wrong with it, loading it will say.
    with suppress(NbgpuError, OSError):
        files = walk(Path(source).expanduser(), _MAX_FILES)
        return _image_offer(source, files) if files.images else _numeric_offer(source, files)
    return Offer(source)


def _mounted() -> list[Path]:
    """Kaggle's attached folders: `<name>`, `competitions/<name>` or `datasets/<owner>/<name>`."""
    found = []
    for folder in sorted(KAGGLE_INPUT.glob("*")):
        pattern = {"competitions": "*", "datasets": "*/*"}.get(folder.name)
        found += sorted(folder.glob(pattern)) if pattern else [folder]
    return [path for path in found if path.is_dir() and path.name not in ("models", "notebooks")]


def _image_offer(source: str, files: Files) -> Offer:
    sampled = files.images[:: max(1, len(files.images) // _SAMPLED)]
    images = [decode(files.locate(name), None, {}) for name in sampled]
    size = PHOTO_SIZE if len({image.size for image in images}) > 1 else None
    width, height = (size, size) if size else images[0].size
    each = width * height * max(len(image.getbands()) for image in images)
    about = f"{plural(len(files.images), 'image')}, {'resized to ' if size else ''}{width}×{height}"
    return Offer(source, about, len(files.images) * each, size)


def _numeric_offer(source: str, files: Files) -> Offer:
    """Estimate from the files' sizes, which is too low for compressed ones."""
    names = files.arrays or files.tables
    if not names:
        return Offer(source, "no images, tables or arrays")
    nbytes = sum((files.root / name).stat().st_size for name in names)
    if not files.arrays and (table := sniff(files.root / names[0], is_data)):
        cells = [cell for _, row in table.sample for cell in row]
        pixels = assign_columns(table).side
        nbytes = nbytes * len(cells) * (1 if pixels else 4) // len(",".join(cells))
    return Offer(source, plural(len(names), "array file" if files.arrays else "table"), nbytes)
