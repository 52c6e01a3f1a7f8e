import os
import threading

import pytest
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import nbgpu
from nbgpu._datasets import files, image_stack
from tests.datasets.helpers import greys, load, load_warned, refusal, served, write

TRAIN = [(1, "cat"), (2, "dog")]
PETS = {"train/cat/a.png": 1, "train/dog/a.png": 2}

LAYOUTS = {
    "classes": ({"cat/a.PNG": 1, "dog/a.bmp": 2}, {}),
    "wrapped": ({"pets/all/cat/a.png": 1, "pets/all/dog/a.png": 2}, {}),
    "deeper": ({"cat/2020/a.png": 1, "dog/a.png": 2}, {}),
    "only train": (PETS, {}),
    "val lacks a class": (PETS | {"val/dog/a.png": 3}, {"valid": [(3, "dog")]}),
    "labelled test is valid": (PETS | {"Testing/dog/a.png": 3}, {"valid": [(3, "dog")]}),
    "flat test": (PETS | {"test1/a.png": 3}, {"test": [(3, None)]}),
    "test in a dummy class": (PETS | {"test/unknown/a.png": 3}, {"test": [(3, None)]}),
    "all three": (
        PETS | {"validation/dog/a.png": 3, "test/cat/a.png": 4},
        {"valid": [(3, "dog")], "test": [(4, "cat")]},
    ),
    "doubled folders": (
        {
            "seg_train/seg_train/cat/a.png": 1,
            "seg_train/seg_train/dog/a.png": 2,
            "seg_test/seg_test/dog/a.png": 3,
            "seg_pred/seg_pred/a.png": 4,
        },
        {"valid": [(3, "dog")], "test": [(4, None)]},
    ),
    "splits inside classes": (
        {"cat/train/a.png": 1, "dog/train/a.png": 2, "dog/val/a.png": 3},
        {"valid": [(3, "dog")]},
    ),
    "litter": (
        PETS
        | {"train/cat/Thumbs.db": b"x", "train/cat/._a.png": b"x", "train/.DS_Store": b"x"}
        | {"__MACOSX/train/cat/a.png": b"x", "train/.ipynb_checkpoints/a.png": 9}
        | {"README.txt": "Pets", "train/dog/desktop.ini": "x", "notes.txt": 'a "b', "m/x.pth": "x"},
        {},
    ),
    "table of class numbers": (
        {"cat/0.png": 1, "dog/1.png": 2, "l.csv": "ClassId,Name\n1,a\n0,a\n"},
        {},
    ),
    "table agrees": (PETS | {"l.csv": "path,label\ntrain/dog/a.png,1\ntrain/cat/a.png,0\n"}, {}),
}


@pytest.mark.parametrize(("tree", "held_out"), LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(tmp_path, tree, held_out):
    data = load(write(tmp_path, tree))
    assert data.classes == ["cat", "dog"]
    assert greys(data) == {"train": TRAIN, **held_out}


@pytest.mark.parametrize("prefix", ["", "train/"])
@pytest.mark.parametrize(
    "names",
    [
        ["bus", "train"],
        ["bus", "car", "dev", "fox", "train"],
        ["license", "steam train", "test tube"],
        ["bullet_train", "freight_train"],
    ],
)
def test_a_class_may_be_called_train(tmp_path, prefix, names):
    data = load(write(tmp_path, {f"{prefix}{name}/a.png": 1 for name in names}))
    assert (data.classes, data.valid) == (names, None)


def test_unsorted_images_have_no_labels(tmp_path):
    data = load(write(tmp_path, {"images/a.png": 1, "images/b.png": 2}))
    assert (greys(data), data.classes) == ({"train": [(1, None), (2, None)]}, None)
    with pytest.raises(nbgpu.NbgpuError, match="no labels"):
        data.dls()


@pytest.mark.parametrize(
    ("tree", "named"),
    [
        (PETS | {"train/loose.png": 1}, "loose.png"),
        (PETS | {"val/Cat/a.png": 1, "val/dog/a.png": 1}, "'Cat'"),
        (PETS | {"val/bird/a.png": 1}, "'bird'"),
        (PETS | {"val/cat/a.png": 1, "valid/cat/a.png": 1}, "val and valid"),
        (PETS | {"train/dog/b.jpg": b""}, "b.jpg cannot be read: it is empty"),
        (PETS | {"train/dog/b.jpg": "<html>"}, "b.jpg cannot be read: it is not an image"),
        ({"a/x.wav": "x"}, "x.wav"),
        ({".hidden": "x"}, "holds no dataset"),
    ],
)
def test_refusals_name_the_file(tmp_path, tree, named):
    assert named in refusal(write(tmp_path, tree))


@pytest.mark.parametrize(
    "extra",
    [
        {"banner.png": 9},
        {"extra/cat/b.png": 9},
        {"train/cat/b.heic": b"x"},
        {"val/cat/a.png": 1, "misc/b.png": 9},
    ],
)
def test_what_is_left_out_is_named_on_every_load(tmp_path, extra):
    write(tmp_path, PETS | extra)
    for _ in range(2):
        assert greys(load_warned(tmp_path, list(extra)[-1]))["train"] == TRAIN


def test_links_are_followed_but_not_round_in_circles(tmp_path):
    write(tmp_path, {"data/cat/a.png": 1, "elsewhere/a.png": 2})
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/loop").symlink_to(tmp_path / "data")
    assert greys(load(tmp_path / "data")) == {"train": TRAIN}
    (tmp_path / "data/cat/gone.png").symlink_to(tmp_path / "nothing")
    assert "gone.png" in refusal(tmp_path / "data")


def test_names_need_not_be_utf8(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    write(tmp_path, {f"{name}/a.png": 1, "猫/a.png": 2})
    assert load(tmp_path).classes == load(tmp_path).classes == [name, "猫"]


def test_too_many_files(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 3)
    assert "over 3 files" in refusal(write(tmp_path, PETS))


def test_real_photos_match_torchvision(real_data):
    assert "image_size=" in refusal(real_data / "flowers")
    data = load(real_data / "flowers", image_size=48)
    steps = v2.Compose([v2.Resize(48), v2.CenterCrop(48), v2.PILToTensor()])
    theirs = ImageFolder(real_data / "flowers/val", steps)
    x, labels = served(data.valid)
    assert (len(data.train), data.classes, labels.tolist()) == (160, theirs.classes, theirs.targets)
    assert (x - torch.stack([image for image, _ in theirs]) / 255).abs().mean() < 0.025


def test_threads_keep_the_order_and_end_with_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(image_stack, "_SLOW_FILE_SECONDS", 0)
    write(tmp_path, {f"images/{n:03}.png": n for n in range(250)})
    assert [grey for grey, _ in greys(load(tmp_path))["train"]] == list(range(250))
    assert "201.png" in refusal(write(tmp_path, {"images/201.png": b"x"}))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("nbgpu-load")]
