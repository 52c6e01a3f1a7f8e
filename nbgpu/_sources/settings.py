"""Noticing that a dataset was changed after it was read, as by `dataset.transform = ...`."""

from typing import Any, NamedTuple

from nbgpu._sources import pipelines
from nbgpu._sources.parts import SCALARS, Parts, package


class Change(NamedTuple):
    name: str
    is_replacement: bool  # of data or of a transform; a mere number or flag may alter nothing
    is_removal: bool = False


class Settings:
    """The attributes of a dataset and of its transforms, as they are now."""

    def __init__(self, parts: Parts) -> None:
        self._pipelines = [(p, pipelines.steps(p)) for p in parts if pipelines.is_pipeline(p)]
        # Other steps, such as fastai's, keep their latest draw in their attributes.
        owners = {
            id(step): step
            for _, steps in self._pipelines
            for step in steps
            if package(step) in ("albumentations", "torchvision")
        }
        datasets = {id(dataset): dataset for dataset in parts.datasets}
        self._attributes = [
            (owner, name, value)
            for key, owner in (owners | datasets).items()
            for name, value in getattr(owner, "__dict__", {}).items()
            if (key, name) not in parts.bookkeeping and (key in datasets or _is_plain(value))
        ]

    def change(self) -> Change | None:
        for pipeline, steps in self._pipelines:
            if [*map(id, pipelines.steps(pipeline))] != [*map(id, steps)]:
                return Change(f"The list of steps in a {type(pipeline).__name__}", True)
        changes = [
            Change(f"{type(owner).__name__}.{name}", not _is_plain([now, value]), now is None)
            for owner, name, value in self._attributes
            if (now := vars(owner).get(name)) is not value
        ]
        return max(changes, key=lambda change: change.is_replacement, default=None)


def _is_plain(value: Any) -> bool:
    is_short = isinstance(value, tuple | list) and len(value) <= 4
    return all(map(_is_plain, value)) if is_short else isinstance(value, SCALARS)
