"""`nbgpu demo`: digits in a folder of PNGs, trained before and after the one-line fix."""

import runpy
import shutil
import socket
import tempfile
from contextlib import chdir
from pathlib import Path

from nbgpu import samples
from nbgpu._run import compare, runs, saving
from nbgpu._show import markup

NETWORK_TIMEOUT = 8


def demo(page: Path) -> None:
    socket.setdefaulttimeout(NETWORK_TIMEOUT)
    script, digits = Path(__file__).with_name("train_digits.py"), samples.digits().resolve()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        shutil.copytree(digits, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        shutil.copy(script, folder)  # outside the package, the verdict takes it for the user's
        result = runpy.run_path(script.name, run_name="__main__")
    before, after = runs[-2:]
    comparison = compare(before, after)
    accuracy = f"Held-out accuracy: {result['before']:.1%} before, {result['after']:.1%} after."
    print(f"{comparison}\n{accuracy}")
    blocks = [each._repr_html_() for each in (comparison, before, after)]
    footer = markup.block(f"{accuracy} The data: {samples.CREDITS[digits.name]}.")
    saving.write(page, markup.page("nbgpu demo", *blocks, footer))
    print(f"Wrote {page}")
