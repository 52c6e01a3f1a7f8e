"""What makes `preload`'s one reading quick changes nothing that it keeps or refuses."""

import os
import time

import numpy as np
import pytest
import torch
from PIL import Image

import nbgpu
from nbgpu._batches import same
from tests.feed.helpers import Items

pytestmark = pytest.mark.usefixtures("few_rereads")


def noise(index, *shape):
    return np.random.default_rng(index).integers(256, size=shape, dtype=np.uint8)


@pytest.mark.parametrize("capacity", [2**28, 50_000], ids=["on the tray", "partly piped"])
@pytest.mark.parametrize(
    "make",
    [
        lambda i: (torch.from_numpy(noise(i, 3, 90, 90)) / 7, noise(i, 5000), str(i)),
        lambda i: Image.fromarray(noise(i, 90 + i, 90, 3)),
        lambda i: torch.from_numpy(noise(i, 9000 + i)),
    ],
    ids=["table", "packed", "sequences"],
)
def test_items_from_workers_outlive_the_memory_that_they_came_in(monkeypatch, make, capacity):
    monkeypatch.setattr("nbgpu._stores.preload.filling.workers_for", lambda probe, seconds: 2)
    monkeypatch.setattr("nbgpu._stores.preload.item_plan._RUN_ITEMS", 2)
    monkeypatch.setattr("nbgpu._items.trays._CAPACITY", capacity)
    threads = torch.get_num_threads()
    kept = nbgpu.preload(Items(make, 40), device="cpu", freeze=True)  # which checks nothing itself
    assert all(same(kept[index], make(index)) for index in range(40))
    assert torch.get_num_threads() == threads


def test_a_few_slow_items_are_not_read_over_and_over(tmp_path):
    def slow(index):
        time.sleep(0.03)
        with (tmp_path / "log").open("a") as log:
            log.write(".")
        return torch.full((4,), index)

    nbgpu.preload(Items(slow, 16))
    assert 16 < len((tmp_path / "log").read_text()) <= 16 + 12


def test_slow_items_that_name_a_hidden_source_are_still_read_again_for_long():
    def rarely_random(index):
        time.sleep(0.006)
        return torch.tensor(list(os.urandom(8) if index in range(1, 17) else bytes(8)))

    with pytest.raises(nbgpu.NbgpuError, match="differs between readings"):
        nbgpu.preload(Items(rarely_random, 40))


@pytest.mark.parametrize(
    ("shape", "kind", "odd"),
    [
        ((9, 7), "PILImageBW", None),
        ((9, 7), "PILImage", None),
        ((9, 7, 3), "PILImage", None),
        ((9, 7, 3), "PILImageBW", None),
        ((9, 7, 3), "PILImage", "P"),
    ],
)
def test_fastais_tiny_pngs_are_what_fastai_reads(tmp_path, monkeypatch, shape, kind, odd):
    vision = pytest.importorskip("fastai.vision.all")
    for index in range(60):
        (folder := tmp_path / ("train" if index % 6 else "valid") / str(index % 5)).mkdir(
            parents=True, exist_ok=True
        )
        image = Image.fromarray(noise(index, *shape))
        image.convert(odd if index == 31 else None).save(folder / f"{index}.png")
    dls = vision.ImageDataLoaders.from_folder(
        tmp_path, img_cls=getattr(vision, kind), bs=50, num_workers=0, device="cpu"
    )
    opened, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened.append(path) or real(path))
    kept = nbgpu.preload(dls, freeze=True)
    is_plain = not odd and (len(shape), kind) != (3, "PILImageBW")
    assert (len(set(opened)) < 50) == is_plain
    for ours, theirs in zip(kept.loaders, dls.loaders, strict=True):
        assert same([*ours.new(shuffle=False)], [*theirs.new(shuffle=False)])
