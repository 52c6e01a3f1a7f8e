import functools
import gzip
import hashlib
import http.server
import pickle
import socket
import tarfile
import threading

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torchvision import datasets

from nbgpu import samples
from nbgpu._datasets import named
from tests.datasets.helpers import load, load_warned, refusal, served, write
from tests.datasets.test_arrays import idx

RANDOM = np.random.default_rng(0)


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A loopback server for `tmp_path`, to which every downloader is pointed."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        url = f"http://127.0.0.1:{server.server_port}/"
        for kind in (datasets.MNIST, datasets.FashionMNIST, datasets.KMNIST):
            monkeypatch.setattr(kind, "mirrors", [url])
        for kind in (datasets.CIFAR10, datasets.CIFAR100):
            monkeypatch.setattr(kind, "url", url + kind.filename)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("NBGPU_OFFLINE")
        yield tmp_path
        server.shutdown()
        thread.join()


def publish_idx(site, kind, monkeypatch):
    images = RANDOM.integers(0, 256, (5, 28, 28))
    for name, _ in kind.resources:
        array = images if "images" in name else np.arange(5)
        write(site, {name: gzip.compress(idx(array if "train" in name else array[:2]))})
    monkeypatch.setattr(kind, "resources", [(name, md5(site / name)) for name, _ in kind.resources])
    return images


@pytest.mark.parametrize(
    ("name", "kind", "first_class"),
    [
        ("MNIST", datasets.MNIST, "0"),
        ("fashion_mnist", datasets.FashionMNIST, "T-shirt/top"),
        ("kmnist", datasets.KMNIST, "o"),
    ],
)
def test_downloads_once_with_progress(site, monkeypatch, capsys, name, kind, first_class):
    images = publish_idx(site, kind, monkeypatch)
    for expected_progress in (True, False):
        data = load(name)
        assert ("100%" in capsys.readouterr().err) == expected_progress
        assert np.array_equal(data.train.tensors[0][:, 0], images)
        assert (data.valid.tensors[1].tolist(), data.classes[0]) == ([0, 1], first_class)
        monkeypatch.setenv("NBGPU_OFFLINE", "1")


@pytest.mark.parametrize("kind", [datasets.CIFAR10, datasets.CIFAR100])
def test_cifar(site, monkeypatch, kind):
    images = RANDOM.integers(0, 256, (2, 3, 32, 32), np.uint8)
    batch = pickle.dumps({"data": images.reshape(2, -1), "labels": [1, 0]})
    folder = write(site / "x", {"batch": batch, "meta": pickle.dumps({"names": ["ant", "bee"]})})
    with tarfile.open(site / kind.filename, "w:gz") as archive:
        archive.add(folder, kind.base_folder)
    monkeypatch.setattr(kind, "tgz_md5", md5(site / kind.filename))
    monkeypatch.setattr(kind, "train_list", [["batch", md5(folder / "batch")]] * 2)
    monkeypatch.setattr(kind, "test_list", [["batch", md5(folder / "batch")]])
    monkeypatch.setattr(kind, "meta", {"filename": "meta", "key": "names", "md5": None})
    data = load(kind.__name__.lower())
    assert np.array_equal(data.valid.tensors[0], images)
    assert (len(data.train), data.classes) == (4, ["ant", "bee"])


def test_a_failed_download_says_what_to_do_and_can_be_tried_again(site, monkeypatch):
    publish_idx(site, datasets.MNIST, monkeypatch)
    file = site / "t10k-images-idx3-ubyte.gz"
    whole = file.read_bytes()
    file.write_bytes(whole[:50])
    message = refusal("mnist")
    assert all(words in message for words in ("corrupted", "try again"))
    file.write_bytes(whole)
    assert len(load("mnist").valid) == 2


def test_a_dead_mirror_is_not_blamed_on_the_connection(site):
    message = refusal("kmnist")  # the site has no such files
    assert all(words in message for words in ("server may be down", "path of a copy"))


def test_without_internet_the_message_is_one_short_line(site, monkeypatch):
    def no_network(*_, **__):
        raise socket.gaierror(-3, "Temporary failure in name resolution")

    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    assert refusal("mnist") == (
        "mnist could not be downloaded: Temporary failure in name resolution. "
        "Turn on Internet and try again, or load the path of a copy."
    )


def test_a_silent_server_is_given_up_on(site, monkeypatch):
    monkeypatch.setattr(named, "STALL_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        monkeypatch.setattr(datasets.MNIST, "mirrors", [url])
        assert "timed out" in refusal("mnist")
    assert socket.getdefaulttimeout() is None


def test_offline_downloads_nothing(site, monkeypatch):
    publish_idx(site, datasets.MNIST, monkeypatch)
    monkeypatch.setenv("NBGPU_OFFLINE", "1")
    assert "NBGPU_OFFLINE" in refusal("mnist")


def test_digits():
    data, theirs = load("digits"), load_digits()
    x, labels = served(data.train)
    assert (data.valid, data.test, data.train.tensors[0].dtype) == (None, None, torch.uint8)
    assert np.abs(x[:, 0].numpy() - theirs.images / 16).max() < 0.002
    assert labels.tolist() == theirs.target.tolist()


def test_a_folder_with_a_datasets_name(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"digits/a/1.png": 1}))
    assert len(load_warned("digits", "'./digits'").train) == 1797
    assert len(load("./digits").train) == 1


def test_the_tutorials_photos_are_downloaded_once(site, real_data, monkeypatch, capsys):
    with tarfile.open(site / "flower_photos.tgz", "w:gz") as archive:
        archive.add(real_data / "flowers/val", "flower_photos")
    monkeypatch.setattr(samples, "FLOWERS", datasets.MNIST.mirrors[0] + "flower_photos.tgz")
    folder = samples.photos()
    (site / "flower_photos.tgz").unlink()
    assert samples.photos() == folder
    assert len(list(folder.glob("*/*.jpg"))) == 40
    assert "Using 40 files of Flickr photos" in capsys.readouterr().out


def test_the_tutorials_recordings_are_checked_and_have_a_stand_in(
    site, real_data, monkeypatch, capsys
):
    monkeypatch.setattr(samples, "RECORDINGS", datasets.MNIST.mirrors[0])
    write(site, {path.name: b"a login page" for path in real_data.glob("long-audio/*.ogg")})
    assert samples.recordings().name == "chirps"
    assert "cannot be downloaded" in capsys.readouterr().out
    write(site, {path.name: path.read_bytes() for path in real_data.glob("long-audio/*.ogg")})
    assert samples.recordings().name == "recordings"
    assert "Using 3 files of librosa's examples" in capsys.readouterr().out
