"""`%gpu load`: choose a dataset, and one button loads it."""

import base64
import io
import itertools
import keyword
import sys
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from pathlib import Path

import ipywidgets as widgets
import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display
from PIL import Image

from nbgpu._datasets import load, named
from nbgpu._datasets.cells import as_bytes
from nbgpu._datasets.files import Files, walk
from nbgpu._datasets.image_file import decode
from nbgpu._datasets.loaded import Loaded
from nbgpu._datasets.names import is_parquet
from nbgpu._datasets.table_files import open_table
from nbgpu._errors import NbgpuError
from nbgpu._machine import host
from nbgpu._machine.devices import resolve_device
from nbgpu._stores.budget import budget_on
from nbgpu._units import format_bytes, plural

KAGGLE_INPUT = Path("/kaggle/input")
PHOTO_SIZE = 128  # for images that differ in size, and so cannot be loaded as they are

_MAX_FILES = 300_000  # listing more would keep the user waiting
_PIXEL_COLUMNS = 784  # a table of bytes this wide is probably images
_SAMPLES = 8  # that are shown, or measured


@dataclass(frozen=True)
class Offer:
    """A dataset for the picker to list, with its estimated size in memory."""

    source: str
    about: str = ""
    nbytes: int | None = None
    image_size: int | None = None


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
    sampled = files.images[:: max(1, len(files.images) // _SAMPLES)]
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
    if not files.arrays and (table := open_table(files, names[:1])):
        cells = [cell for _, row in table.sample for cell in row]
        each = 1 if len(table.names) >= _PIXEL_COLUMNS and as_bytes(cells) else 4
        if is_parquet(names[0]):
            first = (files.root / names[0]).stat().st_size
            nbytes = nbytes * max(table.counts()) * len(table.names) * each // first
        else:
            nbytes = nbytes * len(cells) * each // len(",".join(cells))
    return Offer(source, plural(len(names), "array file" if files.arrays else "table"), nbytes)


def pick(shell: InteractiveShell, argument: str) -> None:
    """Load the name or path at once; with none, show what there is to load."""
    variable = _free_name(shell)
    if argument:
        quoted = argument[0] == argument[-1] and argument[0] in "'\""
        _load(shell, offer(argument[1:-1] if quoted else argument), variable)
        if variable != "data":
            print("# The name `data` was taken, and still holds what it did.")
        return
    device = resolve_device(None)
    budget = budget_on(device)
    place = "RAM is free (no usable GPU)" if device.type == "cpu" else "GPU memory is free"
    heading = f"{format_bytes(budget.free)} of {place}."
    offers = [offer(source) for source in (*map(str, _mounted()), *named.DATASETS)]
    choices = {_describe(each, budget.free, budget.room): each for each in offers}
    listing = "\n".join(
        [heading, *(f"{text}\n    {_code(each, variable)}" for text, each in choices.items())]
    )
    if getattr(shell, "kernel", None) is None or host.in_kaggle_batch():
        print(listing)
        return
    panel = _panel(shell, heading, choices, variable)
    view = {"model_id": panel.model_id, "version_major": 2, "version_minor": 0}
    # A front end without widgets, and a saved notebook, show the listing instead.
    display({"application/vnd.jupyter.widget-view+json": view, "text/plain": listing}, raw=True)


def _panel(
    shell: InteractiveShell, heading: str, choices: dict[str, Offer], variable: str
) -> widgets.VBox:
    wide = widgets.Layout(width="auto", max_width="60em")
    menu = widgets.Select(options=list(choices.items()), rows=min(len(choices), 12), layout=wide)
    name = widgets.Text(variable, description="Variable", layout=widgets.Layout(width="16em"))
    button = widgets.Button(description="Load", button_style="primary")
    output = widgets.Output()

    def on_click(_: widgets.Button) -> None:
        button.disabled, button.description = True, "Loading…"
        output.clear_output()
        with output:
            try:
                _load(shell, menu.value, name.value.strip())
            except NbgpuError as error:
                print(error, file=sys.stderr)
            finally:
                button.disabled, button.description = False, "Load"

    button.on_click(on_click)
    return widgets.VBox([widgets.Label(heading), menu, widgets.HBox([name, button]), output])


def _describe(each: Offer, free: int, room: int) -> str:
    size = "size unknown"
    if each.nbytes is not None:
        share = each.nbytes / max(1, free)
        against = "under 1%" if share < 0.01 else f"{share:.0%}"
        verdict = f"{against} of what is free" if each.nbytes <= room else "too large to fit"
        size = f"about {format_bytes(each.nbytes)}, {verdict}"
    return " · ".join(filter(None, (each.source, each.about, size)))


def _free_name(shell: InteractiveShell) -> str:
    """The first of `data`, `data2` and so on that may be used."""
    names = itertools.chain(["data"], (f"data{number}" for number in itertools.count(2)))
    return next(name for name in names if _is_free(shell, name))


def _is_free(shell: InteractiveShell, name: str) -> bool:
    """Whether a name holds nothing, or an earlier load, which a rerun cell must replace."""
    return name not in shell.user_ns or isinstance(shell.user_ns[name], Loaded)


def _code(each: Offer, variable: str) -> str:
    resize = f", image_size={each.image_size}" if each.image_size else ""
    return f"{variable} = nbgpu.load({each.source!r}{resize})"


def _load(shell: InteractiveShell, each: Offer, variable: str) -> None:
    if not variable.isidentifier() or keyword.iskeyword(variable):
        raise NbgpuError(f"{variable!r} cannot be a variable's name. Choose another, such as data.")
    if not _is_free(shell, variable):
        raise NbgpuError(
            f"`{variable}` already holds something else. Type another name, such as "
            f"{_free_name(shell)}, or run `del {variable}` first."
        )
    instead = ", in place of the dataset that it held" if variable in shell.user_ns else ""
    data = shell.user_ns[variable] = load(each.source, image_size=each.image_size)
    display(_preview(data), raw=True)
    print(f"Loaded as `{variable}`{instead}. This code does the same:\n\nimport nbgpu")
    print(_code(each, variable))


def _preview(data: Loaded) -> dict[str, str]:
    """The summary and a few samples, as text: notebooks keep the objects that they show."""
    split = data.train if data.train is not None else data.test
    assert split is not None
    figures = ""
    for index in range(0, len(split), len(split) // _SAMPLES + 1):
        x, *labels = split[index]
        body = _picture(x) if x.ndim == 3 else escape(_numbers(x))
        caption = "".join(data.classes[int(y)] if data.classes else _numbers(y) for y in labels)
        figures += f'<div style="text-align:center">{body}<br><b>{escape(caption)}</b></div>'
    row = f'<div style="display:flex;flex-wrap:wrap;gap:8px 12px">{figures}</div>'
    return {"text/plain": repr(data), "text/html": f"<pre>{escape(repr(data))}</pre><br>{row}"}


def _numbers(values: torch.Tensor) -> str:
    first = ", ".join(f"{value:.4g}" for value in values.flatten()[:4].tolist())
    return f"{first}, …" if values.numel() > 4 else first


def _picture(x: torch.Tensor) -> str:
    channels = x[:3] if len(x) >= 3 else x[:1]
    pixels = (channels.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).squeeze(2).cpu()
    image = Image.fromarray(pixels.numpy())
    width = max(1, min(320, 80 * image.width // image.height))
    filter_ = Image.Resampling.NEAREST if image.height < 80 else Image.Resampling.BILINEAR
    image.resize((width, 80), filter_).save(png := io.BytesIO(), "PNG")
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="A sample" src="data:image/png;base64,{encoded}">'
