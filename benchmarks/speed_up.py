"""`speed_up` on small versions of the five workloads, beside the original and the limit.

    python -m benchmarks.speed_up

It reads `flowers` and `long-audio` in NBGPU_TEST_DATA. Workloads 1 and 3 train their real
networks; in the others a sleep, a quarter as long as the original's fetch, stands in for the GPU.
"""

import os
import tempfile
import time
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from fastai.vision import all as vision
from torch import nn
from torch.utils.data import DataLoader, Dataset

import nbgpu
from benchmarks import cache, preload_epoch
from benchmarks.common import Targets, fashion_pngs, side_by_side
from benchmarks.photos import Photos, seconds_per_batch
from nbgpu._batches import same
from nbgpu._machine import host
from nbgpu._machine.devices import resolve_device
from nbgpu._machine.uploads import to_device
from nbgpu.audio import Clips

AUDIO = Path(os.environ.get("NBGPU_TEST_DATA", ".")) / "long-audio"
NOISE, SECONDS = 1.1, 5
DEVICE = resolve_device(None)


class Rows(Dataset):
    def __init__(self, path, length):
        np.save(path, np.random.default_rng(0).random((length, 1257), np.float32))
        self.path, self.length = path, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.array(np.load(self.path, mmap_mode="r")[index]), index % 2


def seeded(loader):
    vision.set_seed(0)
    return [to_device(batch, torch.device("cpu")) for batch in loader]


def report(targets, title, is_same, original, fast, limit=None, rounds=3):
    """The last three run an epoch. There is no limit for data that does not fit."""
    times = side_by_side({"original": original, "fast": fast}, rounds=2)
    print(f"{title}: {times['original']:.2f} s an epoch, then {times['fast']:.2f} s")
    targets.check("the same batches", int(is_same), at_least=1)
    targets.check("over the original", times["fast"] / times["original"], at_most=NOISE)
    if limit:
        times = side_by_side({"fast": fast, "limit": limit}, rounds)
        targets.check("over the limit", times["fast"] / times["limit"], at_most=1.25)
    print()


def plain_loop(targets, title, loader, step=None, is_right=None, ram=None):
    """With `ram`, nbgpu is told that the machine has so little."""
    space = host.Space(used=0, total=ram)
    with mock.patch.object(host, "ram", return_value=space) if ram else nullcontext():
        fast = nbgpu.speed_up(loader)
    pause = None if step else seconds_per_batch(loader) / 4

    def epoch(batches):
        for batch in batches:
            batch = to_device(batch, DEVICE)
            step(*batch) if step else time.sleep(pause)

    batches = seeded(fast)
    is_same = is_right(batches) if is_right else same(batches, seeded(loader))
    epochs = [loader, fast] if ram else [loader, fast, to_device(batches, DEVICE)]
    report(targets, title, is_same, *(partial(epoch, each) for each in epochs))


def digits(targets):
    files = sorted(fashion_pngs().rglob("*.png"))[::7]

    def build():
        vision.set_seed(0)
        blocks = vision.ImageBlock(vision.PILImageBW), vision.CategoryBlock
        options = {"get_y": vision.parent_label, "splitter": vision.GrandparentSplitter()}
        block = vision.DataBlock(blocks, batch_tfms=preload_epoch.flatten, **options)
        return block.dataloaders(files, bs=256)

    original, dls = build(), nbgpu.speed_up(build())
    batches = [seeded(dl) for dl in dls.loaders]
    is_same = same(batches, [seeded(dl) for dl in original.loaders])
    limit = vision.DataLoaders(*to_device(batches, DEVICE))
    epochs = (partial(preload_epoch.learner(each).fit, 1) for each in (original, dls, limit))
    report(targets, "1. Digits in a folder", is_same, *epochs, rounds=31)


def spectrograms(targets, folder):
    dataset = cache.Spectrograms(cache.write_tracks(AUDIO, folder, 64))
    plain_loop(targets, "2. Spectrograms", DataLoader(dataset, 16, shuffle=True, num_workers=2))


def rows(targets, folder):
    hidden = [layer for n in (1257, 512, 512) for layer in (nn.Linear(n, 512), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(512, 2)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x, y):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    loader = DataLoader(Rows(folder / "rows.npy", 4000), 100, shuffle=True, num_workers=8)
    plain_loop(targets, "3. Rows read from disk", loader, step)


def bird_calls(targets):
    paths = sorted(AUDIO.glob("*.ogg"))
    clips = Clips(
        paths * 20,
        list(range(len(paths))) * 20,
        seconds=SECONDS,
        sample_rate=32_000,
        return_start=True,
        exact=True,
    )
    loader = DataLoader(clips, 20, shuffle=True)
    labels = [label for _, label, _ in seeded(loader)]

    def is_right(batches):
        """Starts are fresh draws, so the clips are read again from the files, at those starts."""
        waves, numbers, starts = batches[0]
        again = Clips(
            [paths[n] for n in numbers], seconds=SECONDS, sample_rate=32_000, start=starts.tolist()
        )
        expected = torch.stack([again[index] for index in range(len(again))])
        in_order = same([label for _, label, _ in batches], labels)
        return in_order and torch.allclose(waves, expected, rtol=0, atol=1e-4)

    plain_loop(targets, "5. Bird calls that fit", loader, is_right=is_right)
    if DEVICE.type == "cpu":
        plain_loop(targets, "5. With room for half", loader, is_right=is_right, ram=45_000_000)


def main():
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with Targets() as targets, tempfile.TemporaryDirectory() as scratch:
        digits(targets)
        spectrograms(targets, Path(scratch))
        rows(targets, Path(scratch))
        plain_loop(targets, "4. Large photos", DataLoader(Photos(96, size=512), 8, shuffle=True))
        bird_calls(targets)


if __name__ == "__main__":
    main()
