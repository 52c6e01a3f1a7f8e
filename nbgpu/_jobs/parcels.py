"""The files in which a job gets its function and item, and gives back its result.

`torch.save` writes them, since it can move tensors between devices. It pickles with cloudpickle,
which can copy the classes and functions that a cell defines: the "definitions".
"""

import functools
import inspect
import itertools
import marshal
import os
import pickle
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch

from nbgpu._fixes.cached_function import CachedFunction
from nbgpu._machine import cards

Definitions = dict[int, Any]  # by their `id` in the notebook

# Global generators travel by name: `from random import shuffle` holds one, and no seed would
# reach a copy of it.
_GENERATORS = {
    id(pkgutil.resolve_name(name)): name
    for name in ("random:_inst", "numpy.random.mtrand:_rand", "torch:default_generator")
}


def send(contents: object, path: Path) -> Definitions:
    """Writes a parcel for a job, and returns the definitions in it."""
    arrays: list[pickle.PickleBuffer] = []  # inside the pickle, they would be copied twice in RAM
    definitions = _pack(contents, path, arrays)
    with path.with_suffix(".arrays").open("wb") as file:
        for array in arrays:
            np.save(file, np.frombuffer(array.raw(), np.uint8))
            array.release()
    return definitions


def _pack(contents: object, path: Path, arrays: list[pickle.PickleBuffer]) -> Definitions:
    definitions: Definitions = {}
    names: dict[str, object] = {}
    packages: set[str] = set()

    def reduce(pickler: Any, value: Any) -> Any:
        if isinstance(value, type | FunctionType | ModuleType):
            home = value.__name__ if isinstance(value, ModuleType) else value.__module__
            packages.add(str(home).partition(".")[0])
        if special := _special_case(value):
            return special
        reduced = cloudpickle.Pickler.reducer_override(pickler, value)
        if reduced is not NotImplemented:
            definitions[id(value)] = value
            if getattr(sys.modules["__main__"], name := getattr(value, "__name__", ""), 0) is value:
                names[name] = value
        return reduced

    # Pickling `contents` fills the three collections that follow it.
    _save((contents, definitions, names, packages, list(sys.modules)), path, reduce, arrays.append)
    return definitions


def receive(path: Path) -> tuple[Any, Definitions]:
    """Opens a parcel in the job's process."""
    imported = set(sys.modules)
    with path.with_suffix(".arrays").open("rb") as file:
        arrays = map(np.load, itertools.repeat(file))
        parcel = torch.load(path, cards.onto_own_card, weights_only=False, buffers=arrays)
    contents, definitions, names, packages, modules = parcel
    # Plain pickle finds a class by its name there: in `torch.save(model)`, or in a loader's worker.
    sys.modules["__main__"] = ModuleType("__main__")
    vars(sys.modules["__main__"]).update(names)
    # Some modules add to others of their package, as fastai's add `fit_one_cycle` to `Learner`.
    packages -= imported
    for module in modules:
        if module.partition(".")[0] in packages:
            with suppress(Exception):
                import_module(module)
    return contents, definitions


def send_back(result: object, path: Path, definitions: Definitions) -> None:
    """Writes a job's result, with references in place of the definitions.

    cloudpickle would write their methods over the notebook's, cutting those off from its globals.
    """
    keys = {id(value): key for key, value in definitions.items()}

    def reduce(pickler: Any, value: Any) -> Any:
        if id(value) in keys:
            return _original, (keys[id(value)],)
        return cloudpickle.Pickler.reducer_override(pickler, value)

    _save(result, unfinished := path.with_suffix(".part"), reduce)
    unfinished.replace(path)


def receive_back(path: Path, definitions: Definitions) -> Any:
    """Reads a result onto the CPU, since the cards belong to the jobs that are still running."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return definitions.__getitem__ if found is _original else found

    module = SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    return torch.load(path, "cpu", module, weights_only=False)


def can_send(value: object) -> bool:
    with suppress(Exception):
        _pack(value, Path(os.devnull), [])
        return True
    return False


def unsendable_names(function: object) -> list[str]:
    """The variables that a function uses from outside, and that cannot be pickled."""
    if not inspect.isfunction(function):
        return []
    used = inspect.getclosurevars(function)
    return [name for name, each in {**used.globals, **used.nonlocals}.items() if not can_send(each)]


def _special_case(value: Any) -> tuple[Any, ...] | None:
    """How to rebuild a value that cloudpickle would refuse, or that would go wrong in a job."""
    if cards.is_other_card(value):
        return torch.device, (value.type, 0)
    if id(value) in _GENERATORS:
        return pkgutil.resolve_name, (_GENERATORS[id(value)],)
    if isinstance(value, CodeType):  # it would lose its file's name, which tracebacks need
        return marshal.loads, (marshal.dumps(value),)
    if isinstance(value, ModuleType) and type(value) is not ModuleType:  # `torch.backends.cudnn`
        return import_module, (value.__name__,)
    # These two are pickled as a name, which means nothing outside the notebook.
    if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == "__main__":
        return _cached, (value.__wrapped__, value.cache_parameters())
    if isinstance(value, CachedFunction) and value.__module__ == "__main__":
        return CachedFunction, (value.__wrapped__, value._tiers.options)
    return None


def _save(
    contents: object, path: Path, reduce: Callable[[Any, Any], Any], on_array: Any = None
) -> None:
    start = functools.partialmethod(cloudpickle.Pickler.__init__, buffer_callback=on_array)
    pickler = type(
        "Pickler", (cloudpickle.Pickler,), {"__init__": start, "reducer_override": reduce}
    )
    module = SimpleNamespace(__name__="cloudpickle", Pickler=pickler)
    with path.open("wb") as file:
        try:
            torch.save(contents, file, module, pickle.HIGHEST_PROTOCOL)
        except RuntimeError as error:  # closing a half-written archive hides what stopped it
            if isinstance(error.__context__, KeyboardInterrupt | OSError):
                raise error.__context__ from None
            raise


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> object:
    return functools.lru_cache(**options)(function)


def _original(key: int) -> None:
    """Stands in a result's pickle for looking up a definition."""
