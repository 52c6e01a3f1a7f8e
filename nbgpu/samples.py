"""Real files for the demo and the tutorials, with small stand-ins where there is no network.

Each function gives a folder, which is written once, and prints what it holds and whose it is.
"""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from nbgpu._datasets import disk_cache
from nbgpu._datasets.loading import load
from nbgpu._datasets.named import downloading
from nbgpu._errors import NbgpuError

__all__ = ["digits", "photos", "recordings"]

FLOWERS = "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz"
RECORDINGS = "https://librosa.org/data/audio/"
_RECORDING_SUMS = {
    "glacier-bay-humpback.ogg": "61ffa5825301c6ddd67aa2852c24558b",
    "Karissa_Hobbs_-_Lets_Go_Fishin.ogg": "768c1a99a9e4ca6f106e35ea58d42b47",
    "Kevin_MacLeod_-_Vibe_Ace.ogg": "562deb230183dae9ce6d8098a1891024",
}
CREDITS = {
    "mnist": "MNIST's digits, by LeCun, Cortes and Burges (CC BY-SA 3.0)",
    "digits": "scikit-learn's 8×8 digits, by Alpaydin and Kaynak (CC BY 4.0)",
    "flowers": "Flickr photos of flowers, gathered by the TensorFlow team (CC BY 2.0)",
    "crops": "crops of scikit-learn's two photos, by danielbuechele and vultilion (CC BY 2.0)",
    "recordings": "librosa's examples: whale song by the US National Park Service (public "
    "domain), and music by Karissa Hobbs and by Kevin MacLeod (CC BY 3.0)",
    "chirps": "synthetic chirps",
}


def digits() -> Path:
    """A folder of PNGs in `train/<digit>/` and `valid/<digit>/`."""
    return _sample(mnist=_write_digits, digits=_write_digits)


def photos() -> Path:
    """A folder of JPEGs in `<class>/`."""
    return _sample(flowers=_download_flowers, crops=_write_crops)


def recordings() -> Path:
    """A folder of Ogg files of a minute or two."""
    return _sample(recordings=_download_recordings, chirps=_write_chirps)


def _sample(**writers: Callable[[Path], None]) -> Path:
    """The folder of the first sample named, or of the second if that cannot be downloaded."""
    real, stand_in = writers
    try:
        folder = _cached_folder(real, writers[real])
    except NbgpuError:
        print(f"The {real} sample cannot be downloaded (offline), so a small one stands in.")
        folder = _cached_folder(stand_in, writers[stand_in])
    count = sum(path.suffix in (".png", ".jpg", ".ogg") for path in folder.rglob("*"))
    print(f"Using {count:,} files of {CREDITS[folder.name]}.")
    return folder


def _cached_folder(name: str, write: Callable[[Path], None]) -> Path:
    folder = disk_cache.cache_root() / "samples" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Moved into place only when whole, so that an interrupt leaves nothing half written.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, name)).mkdir()
            write(draft)
            if not folder.exists():  # another notebook may have been quicker
                draft.rename(folder)
    return folder


def _save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def _write_digits(folder: Path) -> None:
    data = load(folder.name, device="cpu", valid=0.2 if folder.name == "digits" else None)
    for split, count in (("train", 6000), ("valid", 1000)):
        images, labels = (tensor[:count].numpy() for tensor in getattr(data, split).tensors)
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            _save(Image.fromarray(image[0]), folder / split / str(label) / f"{index}.png")


def _download_flowers(folder: Path) -> None:
    from torchvision.datasets.utils import download_and_extract_archive

    with downloading("flower_photos"):
        download_and_extract_archive(FLOWERS, folder.parent)
    for path in (folder.parent / "flower_photos").iterdir():
        shutil.move(path, folder)


def _write_crops(folder: Path) -> None:
    from sklearn.datasets import load_sample_image

    random = np.random.default_rng(0)
    for name in ("china", "flower"):
        photo = load_sample_image(f"{name}.jpg")
        for index, (top, left) in enumerate(random.integers(0, (90, 140), (60, 2))):
            crop = photo[top : top + 333, left : left + 500]
            _save(Image.fromarray(crop), folder / name / f"{index}.jpg")


def _download_recordings(folder: Path) -> None:
    from torchvision.datasets.utils import download_url

    with downloading("librosa's audio"):
        for name, md5 in _RECORDING_SUMS.items():
            download_url(RECORDINGS + name, folder, md5=md5)


def _write_chirps(folder: Path, rate: int = 22_050) -> None:
    import soundfile

    random, time = np.random.default_rng(0), np.arange(rate) / rate
    for pitch in (500, 1500, 4000):
        with soundfile.SoundFile(folder / f"{pitch}.ogg", "w", rate, 1) as file:
            for rise in random.uniform(0, 0.4, 60):  # a second at a time, or the encoder crashes
                chirp = np.sin(2 * np.pi * pitch * time * (1 + rise * time))
                file.write(0.3 * chirp + random.normal(0, 0.02, rate))
