"""What every fix does to fastai's loaders: copying them, and mixing itself into their class."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.torch_core import to_device
from fasttransform import ItemTransform, Pipeline, Transform

from nbgpu._machine.devices import resolve_device

_PIPELINES = ("after_item", "before_batch", "after_batch")
_LAST = 1000  # fastai sorts transforms by `order`; its Normalize has 99


class Mixin(DataLoader):  # type: ignore[misc]
    """The base of each fix's class, which annotates every attribute that it adds to a loader."""

    _ordinary: type

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved or copied, it is the ordinary loader again, which needs no nbgpu."""
        return object.__new__, (self._ordinary,), _ordinary_state(self)


@functools.cache
def mixed(ours: type, theirs: type, prefix: str = "", **attributes: Any) -> type:
    attributes["_ordinary"] = ordinary_class(theirs)
    return type(prefix + theirs.__name__, (ours, theirs), attributes)


def ordinary_class(kind: type) -> Any:
    return getattr(kind, "_ordinary", kind)


def is_loader(source: Any) -> bool:
    return isinstance(source, DataLoader | DataLoaders)


def loaders_of(source: Any) -> list[Any]:
    return list(source.loaders) if isinstance(source, DataLoaders) else [source]


def with_loaders(source: Any, loaders: list[Any]) -> Any:
    """The same kind of thing as `source`, made of these."""
    if not isinstance(source, DataLoaders):
        return loaders[0]
    result = copy.copy(source)
    result.loaders = loaders
    return result


def twin(dl: Any, kind: type | None = None) -> Any:
    """A loader in the same state. `new` would reseed it and drop a subclass's options."""
    return _copy(dl, kind or type(dl), vars(dl))


def ordinary_copy(dl: Any) -> Any:
    """A twin without any fix."""
    made = _copy(dl, ordinary_class(type(dl)), _ordinary_state(dl))
    made.fake_l.num_workers = vars(dl).get("_ordinary_workers", dl.fake_l.num_workers)
    return made


def recipe_of(dl: Any) -> list[Any]:
    """Everything that decides what a loader's items are."""
    steps = (getattr(getattr(dl, name), "fs", ()) for name in ("after_item", "before_batch"))
    return [dl.dataset, getattr(dl.dataset, "split_idx", None), *itertools.chain(*steps)]


def follows(dl: Any, recipe: list[Any]) -> bool:
    """Not so under test-time augmentation or with added transforms: such items are read afresh."""
    return [*map(id, recipe_of(dl))] == [*map(id, recipe)]


def collation(dl: Any) -> Callable[[list[Any]], Any]:
    """From `do_item`'s results, where None is a skipped item, to a batch."""
    return lambda items: dl.do_batch([item for item in items if item is not None])


def on_its_device(dl: Any, batch: Any) -> Any:
    """What fastai's `__iter__` does to a batch from a worker, before `after_batch`."""
    batch = tuple(batch) if type(batch) is list else batch  # pinning makes lists of tuples
    return batch if dl.device is None else to_device(batch, dl.device)


def move(dl: Any, device: torch.device) -> None:
    """fastai moves batch transforms in place, and a copied loader shares them with its original."""
    if isinstance(dl.after_batch, Pipeline) and resolve_device(dl.device or "cpu") != device:
        for place, step in enumerate(dl.after_batch.fs):
            if callable(getattr(step, "to", None)) or getattr(step, "parameters", None):
                dl.after_batch.fs[place] = copy.deepcopy(step)
    dl.to(device)


def set_batch_transform(dl: Any, function: Any, fix: str) -> None:
    """As the last batch transform, so that `test_dl`, `predict` and `export` have it too."""
    step = function
    if not isinstance(function, Transform):
        step = ItemTransform(lambda batch: function(tuple(batch)), order=_LAST)
    step.given_to = fix  # a cell that is run again replaces it
    steps = dl.after_batch.fs if isinstance(dl.after_batch, Pipeline) else [dl.after_batch]
    others = [other for other in steps if getattr(other, "given_to", None) != fix]
    dl.after_batch = Pipeline([*others, step])


def _copy(dl: Any, kind: type, state: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    vars(made).update(state, rng=copy.copy(dl.rng), fake_l=copy.copy(dl.fake_l))
    made.fake_l.d = made.fake_l.default = made
    made.fake_l.dataset = made.fake_l
    vars(made.fake_l).pop("__stored_args__", None)  # with fastcore 1, these hold the original
    for name in _PIPELINES:  # a Learner adds to them, which should not reach the original
        if isinstance(pipeline := getattr(dl, name), Pipeline):
            setattr(made, name, copy.copy(pipeline))
            # A copy of fastcore 1's L would share its items.
            getattr(made, name).fs = type(pipeline.fs)([*pipeline.fs])
    return made


def _ordinary_state(dl: Any) -> dict[str, Any]:
    mixins = (base for base in type(dl).__mro__ if issubclass(base, Mixin))
    added = {name for mixin in mixins for name in inspect.get_annotations(mixin)}
    return {name: value for name, value in vars(dl).items() if name not in added}
