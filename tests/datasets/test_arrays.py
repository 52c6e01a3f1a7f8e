import gzip
import pickle
import struct

import numpy as np
import pytest
import torch

from nbgpu._datasets import contents
from tests.datasets.helpers import load, load_warned, refusal, served, write

CHW = np.random.default_rng(0).integers(0, 256, (6, 3, 8, 8), np.uint8)
GREY, LABELS = CHW[:, 0], np.array([0, 1, 2, 0, 1, 2])


def idx(array):
    array = array.astype(np.uint8)
    return (
        struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
    )


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(contents, "CHUNK_BYTES", 300)


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (CHW, CHW / 255),
        (CHW.transpose(0, 2, 3, 1), CHW / 255),
        (np.asfortranarray(CHW), CHW / 255),
        (CHW.astype(">i4"), CHW / 255),
        (CHW.astype(float), CHW / 255),
        (CHW.transpose(0, 2, 3, 1) / 255, CHW / 255),
        (GREY, GREY[:, None] / 255),
        (GREY * np.uint16(257), GREY[:, None] / 255),
        (GREY[..., None], GREY[:, None] / 255),
        (GREY[0], GREY[0]),
        (GREY[0] > 99, GREY[0] > 99),
        (GREY[:, :5].astype(np.float16), GREY[:, :5]),
        (LABELS, LABELS[:, None]),
    ],
)
def test_one_array(tmp_path, saved, expected):
    np.save(tmp_path / "a.npy", saved)
    for _ in ("read", "cached"):
        [x] = served(load(tmp_path / "a.npy").train)
        torch.testing.assert_close(x, torch.tensor(expected, dtype=torch.float32))


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": GREY, "Y": LABELS.astype(float)},
        {"arr_0": GREY, "arr_1": LABELS},
        {"data": GREY, "target": np.eye(3)[LABELS]},
        {"train_images": GREY, "train_labels": LABELS[:, None].astype(np.uint8)},
        {"faces": GREY, "labels": np.array([b"a", b"b", b"c"])[LABELS]},
    ],
)
def test_names_of_arrays(tmp_path, arrays):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    x, labels = load(tmp_path / "a.npz").train.tensors
    assert np.array_equal(x[:, 0], GREY)
    assert (labels.tolist(), labels.dtype) == (LABELS.tolist(), torch.int64)


@pytest.mark.parametrize("layout", ["one npz", "npy each", "npz each", "npz a split"])
def test_splits(tmp_path, layout):
    arrays = {"x_train": GREY[:4], "y_train": LABELS[:4], "x_test": GREY[4:], "y_test": LABELS[4:]}
    if layout == "one npz":
        np.savez(tmp_path / "a", **arrays)
    for name, array in arrays.items():
        if layout.endswith("each"):
            (np.save if layout == "npy each" else np.savez)(tmp_path / name, array)
        elif layout == "npz a split" and name[0] == "x":
            np.savez(tmp_path / name[2:], x=array, y=arrays[f"y{name[1:]}"])
    data = load(tmp_path)
    assert np.array_equal(data.valid.tensors[0][:, 0], GREY[4:])
    assert (data.valid.tensors[1].tolist(), len(data.train), data.test) == ([1, 2], 4, None)


def test_class_names_extras_and_label(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=GREY, y=LABELS, class_names=list("abc"), age=LABELS / 2)
    assert load_warned(path, "age").classes == ["a", "b", "c"]
    assert load_warned(path, "y", label="age").train.tensors[1].tolist() == list(LABELS / 2)


@pytest.mark.parametrize(
    ("arrays", "named"),
    [
        ({"x": GREY, "y": LABELS[:5]}, "one label for each"),
        ({"cats": GREY, "dogs": GREY[:3]}, "which arrays are the samples"),
        ({"a": GREY, "b": GREY}, "which arrays are the samples"),
        ({"x": GREY, "images": CHW}, "could both be"),
        ({"x_train": GREY, "x_test": CHW}, "differ in shape"),
        ({"x": np.array([[1.0], [np.nan]])}, "row 1"),
        ({"x": np.array([["a"]])}, "not plain numbers"),
        ({"x": np.zeros((0, 3))}, "no samples"),
        ({}, "a.npz"),
    ],
)
def test_refusals(tmp_path, arrays, named):
    np.savez(tmp_path / "a.npz", **arrays)
    assert named in refusal(tmp_path / "a.npz")


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    marker = Marker(tmp_path / "unpickled")
    np.save(tmp_path / "a.npy", np.array([marker], object))
    np.savez(tmp_path / "b.npz", x=GREY[:1], y=np.array([marker], object))
    write(tmp_path, {"c.npy": pickle.dumps(marker)})
    for name in ("a.npy", "b.npz", "c.npy"):
        assert "pickle" in refusal(tmp_path / name).replace(str(tmp_path), "")
    assert not marker.path.exists()


@pytest.mark.parametrize("keep", [0, 20, -20])
@pytest.mark.parametrize(("save", "name"), [(np.save, "a.npy"), (np.savez, "a.npz")])
def test_truncated(tmp_path, save, name, keep):
    save(path := tmp_path / name, GREY)
    path.write_bytes(path.read_bytes()[:keep])
    assert f"{name} cannot be read" in refusal(path)


def test_too_large_is_refused_from_the_header(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 10**5)}
        np.lib.format.write_array_header_1_0(file, header)
    assert "needs 400 TB" in refusal(tmp_path / "a.npy")


def test_idx_files_as_kaggle_and_torchvision_keep_them(tmp_path):
    tree = {"train-images-idx3-ubyte": idx(GREY), "train-labels.idx1-ubyte": idx(LABELS)}
    tree |= {"raw/train-images-idx3-ubyte.gz": gzip.compress(idx(GREY))}
    tree |= {"t10k-images-idx3-ubyte": idx(GREY[:2]), "t10k-labels-idx1-ubyte": idx(LABELS[:2])}
    data = load(write(tmp_path, tree))
    assert np.array_equal(data.train.tensors[0][:, 0], GREY)
    assert data.valid.tensors[1].tolist() == [0, 1]
    assert load(tmp_path / "t10k-images-idx3-ubyte").train.tensors[1].tolist() == [0, 1]
    (tmp_path / "train-labels.idx1-ubyte").unlink()
    assert "no labels" in refusal(tmp_path)


def test_debians_fashion_mnist(fashion_mnist, monkeypatch):
    monkeypatch.setattr(contents, "CHUNK_BYTES", 10**6)
    data = load(fashion_mnist)
    x, labels = data.valid.tensors
    assert idx(x[:, 0].numpy()) == gzip.decompress(
        (fashion_mnist / "t10k-images-idx3-ubyte.gz").read_bytes()
    )
    assert (len(data.train), labels.bincount().tolist()) == (60_000, [1000] * 10)
