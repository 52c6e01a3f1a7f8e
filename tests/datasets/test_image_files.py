import io

import numpy as np
import pytest
import torch
from PIL import Image

from nbgpu._datasets import image_file
from nbgpu._datasets.tiny_pngs import decode_tiny_pngs
from tests.datasets.helpers import load, load_warned, refusal, served, write

NOISE = np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8)


def pixels(folder, **options):
    return load(folder, **options).train.tensors[0].numpy()


@pytest.mark.parametrize("name", ["pngsuite", "jpeg-variants"])
def test_public_suites_match_pillow(real_data, name):
    paths = sorted((real_data / name).glob("*.[pj][np]g"))
    for path, ours in zip(paths, pixels(real_data / name, image_size=32), strict=True):
        image = Image.open(path)
        # tm3n3p02 is one colour, with its picture in the alpha.
        if image.size == (32, 32) and not image.getexif() and path.stem != "tm3n3p02":
            deep = image.mode.startswith("I")
            theirs = np.asarray(image)[..., None] / 257 if deep else image.convert("RGBA")
            difference = ours.transpose(1, 2, 0) - np.asarray(theirs, float)[..., :3]
            assert np.abs(difference).max() <= 0.5, path.name


def test_exif_rotation(real_data):
    upright, *others = pixels(real_data / "exif-orientation", image_size=32).astype(float)
    assert len(others) == 7
    assert all(np.abs(other - upright).mean() < 3 for other in others)


def test_colour_is_served_as_chw_from_0_to_1(tmp_path):
    Image.fromarray(NOISE).save(tmp_path / "a.png")
    [x] = served(load(tmp_path).train)
    assert torch.equal(x[0], torch.from_numpy(NOISE).permute(2, 0, 1) / 255)


def test_tiny_pngs_decoded_together_match_pillow(real_data):
    """The suite has plain files for every filter, and many that must be left to Pillow."""
    decoded = 0
    for path in (real_data / "pngsuite").glob("*.png"):
        for channels in (1, 3):
            if (ours := decode_tiny_pngs([str(path)] * 3, channels, 32, 32)) is not None:
                theirs = np.atleast_3d(Image.open(path)).transpose(2, 0, 1)
                assert np.array_equal(ours, [theirs] * 3), path.name
                decoded += 1
    assert decoded >= 10


def test_one_colour_image_among_many_grey(tmp_path):
    write(tmp_path, {f"{n:03}.png": n for n in range(100)})
    assert pixels(tmp_path).shape == (100, 1, 4, 4)
    Image.new("RGB", (4, 4), (1, 2, 3)).save(tmp_path / "097.png")
    assert pixels(tmp_path)[96:98, :, 0, 0].tolist() == [[96, 96, 96], [1, 2, 3]]


def test_a_drawing_that_is_all_in_its_alpha_survives(tmp_path):
    ink = np.zeros((9, 7, 4), np.uint8)
    ink[..., 3] = NOISE[..., 0]
    Image.fromarray(ink).save(tmp_path / "a.png")
    assert np.array_equal(pixels(tmp_path)[0, 0], 255 - NOISE[..., 0])


def test_image_size_crops_the_centre(tmp_path):
    wide = np.zeros((40, 120), np.uint8)
    wide[:, 30:90] = 200
    Image.fromarray(wide).save(tmp_path / "a.png")
    assert np.array_equal(pixels(tmp_path, image_size=8), np.full((1, 1, 8, 8), 200))


def test_what_cannot_be_kept_whole_is_reported(tmp_path):
    Image.fromarray(NOISE[..., 0].astype(np.uint16)).save(tmp_path / "dark.png")
    load_warned(tmp_path, "dark.png")
    frames = [Image.fromarray(NOISE[..., n]) for n in range(3)]
    frames[0].save(tmp_path / "dark.png", save_all=True, append_images=frames[1:])
    assert np.array_equal(load_warned(tmp_path, "frames").train.tensors[0][0, 0], NOISE[..., 0])


@pytest.mark.parametrize("form", ["PNG", "JPEG"])
def test_truncated_files(tmp_path, form):
    Image.fromarray(np.tile(NOISE, (9, 9, 1))).save(file := io.BytesIO(), form)
    assert "cut.png" in refusal(write(tmp_path, {"cut.png": file.getvalue()[:-150]}))


def test_a_flipped_bit(tmp_path):
    Image.fromarray(NOISE).save(file := io.BytesIO(), "PNG", compress_level=0)
    data = bytearray(file.getvalue())
    data[80] ^= 1
    assert "checksum" in refusal(write(tmp_path, {"a.png": bytes(data)}))


def test_too_many_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(image_file, "MAX_PIXELS", 15)
    assert "over 15 pixels" in refusal(write(tmp_path, {"a.png": 1}))
