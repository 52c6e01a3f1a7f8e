"""`nbgpu demo`: digits in a folder of PNGs, trained before and after the one-line fix."""

import runpy
import shutil
import socket
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

from PIL import Image

from nbgpu._datasets import load
from nbgpu._errors import NbgpuError
from nbgpu._run import compare, files, runs
from nbgpu._show import markup

MAX_IMAGES = 6_000
NETWORK_TIMEOUT = 8


def demo(page: Path) -> None:
    script = Path(__file__).with_name("train_digits.py")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        credit = _write_digits(Path(folder))
        shutil.copy(script, folder)  # outside the package, the verdict takes it for the user's
        result = runpy.run_path(script.name, run_name="__main__")
    before, after = runs[-2:]
    comparison = compare(before, after)
    accuracy = f"Held-out accuracy: {result['before']:.1%} before, {result['after']:.1%} after."
    print(f"{comparison}\n{accuracy}")
    blocks = [each._repr_html_() for each in (comparison, before, after)]
    files.write(page, markup.page("nbgpu demo", *blocks, markup.block(f"{accuracy} {credit}")))
    print(f"Wrote {page}")


def _write_digits(root: Path) -> str:
    """Lays real digits out as people get them, a file each. Gives their credit."""
    socket.setdefaulttimeout(NETWORK_TIMEOUT)
    try:
        data = load("mnist", device="cpu")
        credit = "MNIST is by LeCun, Cortes and Burges (CC BY-SA 3.0)."
    except NbgpuError:
        print("MNIST cannot be downloaded (offline), so this uses scikit-learn's 8×8 digits.\n")
        data = load("digits", device="cpu", valid=0.2)
        credit = "The digits are by Alpaydin and Kaynak (CC BY 4.0), as shipped in scikit-learn."
    splits: dict[str, Any] = {"train": data.train, "valid": data.valid}
    for split, dataset in splits.items():
        count = min(len(dataset), MAX_IMAGES if split == "train" else MAX_IMAGES // 6)
        for index in range(count):
            image, label = dataset[index]
            path = root / split / str(int(label)) / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((image[0] * 255).round().byte().numpy()).save(path)
    return credit
