"""Stamps each tutorial with its install cell and launch badges, runs it, and saves its outputs.

python notebooks/refresh.py [--no-run] [notebook ...]
"""

import argparse
import os
import re
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from nbgpu._address import ADDRESS

FOLDER = Path(__file__).parent
INSTALL = """\
from importlib.util import find_spec
from pathlib import Path

ADDRESS = {address}

# Installs from a checkout, from an uploaded wheel, or else from the project's address.
if not all(map(find_spec, ["nbgpu", "fastai", "librosa"])):
    places = [Path.cwd(), *Path("/kaggle/input").glob("*"), *Path("/kaggle/input").glob("d*/*/*")]
    found = [path.parents[1] for path in Path.cwd().parent.glob("nbgpu/_address.py")]
    found += [wheel for place in places for wheel in place.glob("nbgpu-*.whl")]
    source = found[0].as_uri() if found else ADDRESS and f"git+{{ADDRESS}}"
    if not source:
        raise FileNotFoundError("Upload nbgpu's wheel, from `make wheel`, and run this again.")
    options = "--no-deps" if "/kaggle/" in source else ""  # Kaggle has the rest, and may be offline
    %pip install -q {{options}} "nbgpu[tutorials] @ {{source}}"

%load_ext nbgpu
%gpu"""


def badges(path, address):
    """Markdown that opens the notebook at `path` on each host."""
    if not address:
        return ""
    repository, file = address.removeprefix("https://github.com/"), f"blob/main/{path}"
    colab, binder = "https://colab.research.google.com", "https://mybinder.org"
    hosts = {
        "Colab": (f"{colab}/assets/colab-badge.svg", f"{colab}/github/{repository}/{file}"),
        "Kaggle": (
            "https://kaggle.com/static/images/open-in-kaggle.svg",
            f"https://kaggle.com/kernels/welcome?src={address}/{file}",
        ),
        "Binder": (
            f"{binder}/badge_logo.svg",
            f"{binder}/v2/gh/{repository}/HEAD?urlpath=lab/tree/{path}",
        ),
    }
    return " ".join(f"[![Open in {host}]({icon})]({link})" for host, (icon, link) in hosts.items())


def with_badges(markdown, path, address):
    """They go below the title."""
    title, _, rest = re.sub(r"\[!\[Open in .*\n\n", "", markdown).partition("\n\n")
    return "\n\n".join(filter(None, [title, badges(path, address), rest]))


def stamp(notebook, name, address):
    title, install = notebook.cells[:2]
    title.source = with_badges(title.source, f"notebooks/{name}", address)
    install.source = INSTALL.format(address=f'"{address}"' if address else None)


def run(notebook, folder):
    """With no progress bars or widget state, which mean nothing once saved."""
    environment = os.environ | {"TQDM_DISABLE": "1"}
    client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}})
    client.record_timing = client.store_widget_state = False
    client.coalesce_streams = True
    client.execute(env=environment)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if _is_worth_saving(output)]


def _is_worth_saving(output):
    data = output.get("data", {})
    is_widget = "application/vnd.jupyter.widget-view+json" in data
    is_style = data.get("text/html", "").lstrip().startswith("<style>")  # fastai's progress bar
    return not (is_widget or is_style or output.get("name") == "stderr")  # warnings hold paths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-run", action="store_true", help="keep the saved outputs")
    parser.add_argument("paths", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    options = parser.parse_args()
    for path in options.paths:
        notebook = nbformat.read(path, 4)
        stamp(notebook, path.name, ADDRESS)
        if not options.no_run:
            with tempfile.TemporaryDirectory() as scratch:
                run(notebook, scratch)
            notebook = nbformat.reads(nbformat.writes(notebook).replace(scratch + os.sep, ""), 4)
        nbformat.write(notebook, path)
    readme, first = FOLDER.parent / "README.md", min(FOLDER.glob("*.ipynb"))
    readme.write_text(with_badges(readme.read_text(), f"notebooks/{first.name}", ADDRESS))


if __name__ == "__main__":
    main()
