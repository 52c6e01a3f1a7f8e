"""A folder for `load`, and the name that the release gives to its cache entry."""

import hashlib

from PIL import Image

PICTURES = ("cat/0.png", "cat/1.png", "dog/2.png", "dog/3.png")


def write_folder(folder):
    """Each picture has one shade: ten times its number."""
    for number, name in enumerate(PICTURES):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), 10 * number).save(folder / name)
    return folder


def entry_name(folder):
    """No copy can keep the path and ctimes that it hashes, so the name is worked out each time.

    `make.py` checks this against the release.
    """
    request = repr(("1", str(folder.resolve()), None, None, None))
    state = "[]"
    for name in PICTURES:
        stat = (folder / name).stat()
        state += f"{name!a} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    hashes = (hashlib.sha256(text.encode()).hexdigest()[:16] for text in (request, state))
    return "-".join(hashes) + ".safetensors"
