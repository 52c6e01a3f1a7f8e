"""What the name of a file, folder or column says."""

import re
from collections.abc import Iterable

SPLITS = ("train", "valid", "test")
_IMAGE = re.compile("png|jpe?g|jpe|jfif|bmp|gif|tiff?|webp|p[pgbn]m|jp2|avif")
_SPLIT_WORDS = {
    "train": "train training trainset trn",
    "valid": "valid val validation validate validating valset validset dev eval evaluation",
    "test": "test testing testset tests t10k holdout",
    "extra": "pred predict prediction predictions unlabeled unlabelled",
}
_SPLIT_OF_WORD = {word: split for split, text in _SPLIT_WORDS.items() for word in text.split()}


def is_image(name: str) -> bool:
    stem, _, suffix = name.rpartition(".")
    return bool(stem and _IMAGE.fullmatch(suffix.lower()))


def is_parquet(name: str) -> bool:
    return name.lower().endswith((".parquet", ".pq"))


def is_archive(name: str) -> bool:
    return name.lower().endswith((".zip", ".tar", ".tgz", ".gz", ".rar", ".7z"))


def is_submission(name: str) -> bool:
    return "submission" in name.lower()


def words(name: str) -> list[str]:
    """A name's words in lower case: `X_train` and `xTrain` both give `x`, `train`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"t10k|[^\W\d_]+|\d+", spaced)


def split_in_name(name: str) -> str | None:
    """The split that a name such as `Training` or `seg_test` gives: one of `SPLITS`, or `extra`."""
    said = [_SPLIT_OF_WORD[word] for word in words(name) if word in _SPLIT_OF_WORD]
    return said[0] if len(set(said)) == 1 else None


def split_of(path: str) -> str | None:
    """The split named by the last part of a path that names one."""
    split = next(filter(None, map(split_in_name, reversed(path.split("/")))), None)
    return "test" if split == "extra" else split


def name_some(names: Iterable[object], shown: int = 3) -> str:
    """A short list for a message: `a, b, c and 12 more`."""
    every = [str(name) for name in names]
    rest = f" and {len(every) - shown:,} more" if len(every) > shown else ""
    return ", ".join(every[:shown]) + rest
