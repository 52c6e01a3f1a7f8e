"""What the live chart costs a short loop, with JupyterLab open in Chromium on the same cores.

python -m benchmarks.chart
"""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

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


def main(targets, rounds=31):
    with (
        tempfile.TemporaryDirectory() as folder,
        running_lab(Path(folder), shutil.which("chromium")) as lab,
    ):
        lab.write("chart.ipynb", [SETUP, "measure()"])
        with lab.open("chart.ipynb", height=1400) as page:
            command(page, "notebook:run-cell-and-select-next", wait=True)
            measure(lab, page, False, 10)
            for epochs in (4, 20):
                # The machine's speed drifts, so each chart is set against its two neighbours.
                shows = [False, *[True, False] * rounds]
                seconds = np.array([measure(lab, page, show, epochs) for show in shows])
                before, chart, after = seconds[:-1:2], seconds[1::2], seconds[2::2]
                ratios = chart / ((before + after) / 2)
                label = f"a loop of {np.median(before):.1f} s with the chart, over show=False"
                targets.check(label, np.median(ratios), at_most=1.1)
                low, high = np.percentile(ratios, [25, 75])
                print(f"       the middle half of the runs: {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    with Targets() as targets:
        main(targets)
