"""Makes the fixtures in `0.1.0/`. It must be run on that release, never on later code.

Copy `tests/release` into a checkout of the release's commit, run `python -m tests.release.make`
there, and copy the result back. A fixture that stops working shows a fault: do not make it again.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import nn

import nbgpu
from nbgpu.audio import LogMel
from tests.explain.recordings import recording, site, t4
from tests.release import FIXTURES, batches, caches, loading, pickles

COMMIT = "ba8885b"
TRAINING_SCRIPT = """
import time
import nbgpu
from torch.utils.data import DataLoader

class Slow:
    def __len__(self):
        return 120

    def __getitem__(self, index):
        time.sleep(0.01)
        return index

train_dl = DataLoader(Slow(), batch_size=4)
with nbgpu.watch("cpu", show=False) as run:
    for batch in train_dl:
        pass
run.save("run.json")
"""


def ensure_release():
    package = Path(nbgpu.__file__).parent
    if subprocess.run(["git", "diff", "--quiet", COMMIT, "--", "."], cwd=package).returncode:
        sys.exit(f"{package} is not the code of {COMMIT}.")


def write_json(name, content):
    (FIXTURES / name).write_text(json.dumps(content, indent=1) + "\n")


def make_runs():
    """A real run on the CPU, and one on two cards whose figures are made up."""
    Path("train.py").write_text(TRAINING_SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(nbgpu.__file__).parents[1])}
    subprocess.run([sys.executable, "train.py"], env=environment, check=True)
    saved = Path("run.json").read_text()
    (FIXTURES / "run-cpu.json").write_text(saved.replace(f"{Path.cwd()}{os.sep}", ""))

    on_cuda = recording(
        site("item", cpu=60, source="image = Image.open(path)", libraries=["PIL"]),
        wait=60,
        name="cuda",
        gpus=[t4(0.3, throttled=0.5, throttle_reasons=["power"]), t4(0.0, index=1, used=False)],
        levels=lambda _: {"gpu0.utilization": 0.3, "gpu0.memory": 1e9, "allocated": 5e8},
    )
    on_cuda.points = on_cuda.points[24::25]
    nbgpu.Run._of(on_cuda).save(FIXTURES / "run-cuda.json")
    runs = {name: nbgpu.load_run(FIXTURES / f"run-{name}.json") for name in ("cpu", "cuda")}
    write_json("summaries.json", {name: run.summary() for name, run in runs.items()})


def make_caches():
    caches.write_files()
    for source in caches.SOURCES.values():
        caches.read_all(nbgpu.cache(source(), folder=FIXTURES / "cache"))
    versions = {library.__name__: library.__version__ for library in caches.LIBRARIES}
    write_json("versions.json", versions)


def make_load_entries():
    folder = loading.write_folder(Path("pets"))
    nbgpu.load(folder)
    shutil.copy(f"cache/decoded/{loading.entry_name(folder)}", FIXTURES / "pets.safetensors")

    def two_digits(folder, train, download=False):
        return SimpleNamespace(data=np.full((2, 2, 2), 255 * train, np.uint8), targets=[3, 7])

    online = mock.patch.dict(os.environ, NBGPU_OFFLINE="")
    with mock.patch("torchvision.datasets.MNIST", two_digits), online:
        nbgpu.load("mnist")
    shutil.copy("cache/named/mnist.safetensors", FIXTURES)


def make_models():
    from fastai.vision import all as fv  # late: it changes Pillow's images, and so their records

    def linear(inputs, outputs):
        return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))

    fv.set_seed(0)
    rows = fv.Datasets(list(torch.rand(4, 4)), [None, None], splits=[[0, 1], [2, 3]])
    watched = fv.Learner(
        rows.dataloaders(bs=2, num_workers=0),
        linear(4, 4),
        loss_func=nn.MSELoss(),
        cbs=nbgpu.GpuMonitorCallback(show=False),
    )
    loaded = fv.Learner(nbgpu.load(loading.write_folder(Path("pets"))).dls(2), linear(4, 2))
    for name, learn in {"watched": watched, "loaded": loaded}.items():
        learn.fit(1)
        with mock.patch("fasttransform.transform.__file__", "transform.py"):  # it is pickled
            learn.export(f"learner-{name}.pkl")
        shutil.copy(f"learner-{name}.pkl", FIXTURES)
    model = nn.Sequential(LogMel(8000, n_fft=32, n_mels=4), linear(20, 2))
    torch.save(model, FIXTURES / "log-mel.pt")
    write_json(
        "outputs.json",
        {
            "watched": watched.model(torch.ones(1, 4)).tolist(),
            "loaded": loaded.predict("pets/dog/3.png")[2].tolist(),
            "log-mel": model(torch.arange(64.0)[None] ** 2 % 17 / 17).tolist(),
        },
    )


def make_pickles():
    fixed = {name: make() for name, make in pickles.FIXED.items()}
    saved = {name: (pickle.dumps(each), pickles.served(each)) for name, each in fixed.items()}
    torch.save(saved, FIXTURES / "fixed.pt")


def main():
    ensure_release()
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    os.environ["NBGPU_CACHE"] = "cache"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make_runs()
        make_caches()
        make_load_entries()
        make_pickles()
        make_models()
    write_json("batches.json", {case: batches.batch_hash(case) for case in batches.CASES})


if __name__ == "__main__":
    main()
