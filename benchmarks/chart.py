"""What the live chart costs a short loop, with JupyterLab open in Chromium on the same cores.

python -m benchmarks.chart
"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.common import Targets
from tests.lab import command, running_lab

SETUP = """\
import pathlib, time, torch, nbgpu
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

rows = TensorDataset(torch.rand(20_000, 784), torch.randint(10, [20_000]))
loader = nbgpu.preload(DataLoader(rows, 256, shuffle=True))
model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.SGD(model.parameters(), 0.01)

def measure():
    show, epochs = map(int, pathlib.Path("asked").read_text().split())
    began = time.perf_counter()
    with nbgpu.watch(show=bool(show)):
        for epoch in range(epochs):
            for x, y in loader:
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
    pathlib.Path("seconds").write_text(str(time.perf_counter() - began))"""
# A control: two sides that are the same show what the machine's noise alone reads as.
SIDES = {"hidden": False, "chart": True, "control": False}


def measure(lab, page, show, epochs):
    """One run of the last cell. The page is left alone meanwhile, as a user would leave it."""
    (lab.root / "asked").write_text(f"{show:d} {epochs}")
    (result := lab.root / "seconds").write_text("")
    command(page, "notebook:run-cell")
    while not (seconds := result.read_text()):
        time.sleep(0.1)
    if show:
        page.locator(".nbgpu img").first.wait_for()
    time.sleep(0.5)
    return float(seconds)


def main(targets, rounds=15):
    with (
        tempfile.TemporaryDirectory() as folder,
        running_lab(Path(folder), shutil.which("chromium")) as lab,
    ):
        lab.write("chart.ipynb", [SETUP, "measure()"])
        with lab.open("chart.ipynb", height=1400) as page:
            command(page, "notebook:run-cell-and-select-next", wait=True)
            measure(lab, page, False, 10)
            for epochs in (4, 20):
                seconds = {side: [] for side in SIDES}
                for _ in range(rounds):
                    for side, show in SIDES.items():
                        seconds[side].append(measure(lab, page, show, epochs))
                hidden, chart, control = map(statistics.median, seconds.values())
                label = f"a loop of {hidden:.1f} s with the chart, over show=False"
                targets.check(label, chart / hidden, at_most=1.1)
                print(f"       show=False against itself: {control / hidden:.3g}")


if __name__ == "__main__":
    with Targets() as targets:
        main(targets)
