"""Stands for a pipeline's result while the rest of `__getitem__` runs, and notes what it does."""

from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from nbgpu._batches import copied, flatten, unflatten
from nbgpu._items.parts import Internal
from nbgpu._items.rng import quietly
from nbgpu._items.source import Item
from nbgpu._items.split.stages import (
    IN_PLACE,
    MODULES,
    OPERATIONS,
    Operation,
    Stage,
    Steps,
    Traced,
    Values,
    identity,
    is_array,
)

_MOST_VALUES = 64  # in a constant; enough for a mean of each channel


class Untraceable(TypeError):
    """A result is used in a way that cannot be recorded."""


def _refuse(*_: object, **__: object) -> NoReturn:
    raise Untraceable


class _Size:
    """The length of an axis, which may depend on the draws."""

    __bool__ = __eq__ = __hash__ = __reduce_ex__ = _refuse


class Facts(NamedTuple):
    """What code may ask of a result, since it is the same for every draw."""

    kind: type
    dtype: object
    ndim: int | None


class Tape:
    """The actions of one reading, in order. `known` holds the `Facts` that readings have found."""

    def __init__(self, known: dict[object, Facts]) -> None:
        self._known = known
        self._entries: list[tuple[Steps | Operation, Values]] = []

    def record(self, action: Steps | Operation, values: Values) -> Values:
        """A proxy for each result of the action."""
        results: Values = {}
        for key, value in values.items():
            first, stages = (value._first, value._stages) if type(value) is Proxy else (value, ())
            results[key] = Proxy(self, first, (*stages, Stage(len(self._entries), key, action)))
        self._entries.append((action, values))
        return results

    def fixed_part(self, item: Item) -> Item:
        """The item, with a `Traced` for each proxy, if those can do all that was recorded."""
        leaves, structure = flatten(item)
        chains = [{s[:2] for s in leaf._stages} for leaf in leaves if type(leaf) is Proxy]
        for number, (action, values) in enumerate(self._entries):
            if not all(any((number, key) in chain for chain in chains) for key in values):
                raise Untraceable
            if isinstance(action, Operation) and action.name in IN_PLACE:
                root = values[0]._stages[0][:2]  # another leaf from there may share its memory
                if any(root in chain and (number, 0) not in chain for chain in chains):
                    raise Untraceable
        if any(type(leaf) is _Size for leaf in leaves):
            raise Untraceable
        traced = (Traced(x._first, x._stages) if type(x) is Proxy else x for x in leaves)
        return unflatten(structure, traced)

    def facts(self, proxy: "Proxy") -> Facts:
        key = _form(proxy._first), identity(proxy._stages)
        if key not in self._known:
            with quietly([action for action, _ in self._entries]):
                value = self._example(proxy)
            dtype, ndim = (getattr(value, name, None) for name in ("dtype", "ndim"))
            self._known[key] = Facts(type(value), dtype, ndim)
        return self._known[key]

    def _example(self, value: Any) -> Any:
        if type(value) is not Proxy:
            return copied(value)
        number, key, action = value._stages[-1]
        return action({k: self._example(each) for k, each in self._entries[number][1].items()})[key]


class Proxy:
    """Stands for a result, and records what is done to it.

    It has no values, so whatever needs them fails, and rules the split out.
    """

    __slots__ = ("_first", "_stages", "_tape")
    __array_ufunc__ = None  # so that `array - proxy` is left to the proxy
    __array__ = __bool__ = __iter__ = __reduce_ex__ = __str__ = _refuse

    def __init__(self, tape: Tape, first: Any, stages: tuple[Stage, ...]) -> None:
        self._tape, self._first, self._stages = tape, first, stages

    def __getattr__(self, name: str) -> Any:
        if name in OPERATIONS:
            return partial(self._apply, name)
        if name in ("dtype", "ndim", "shape") and (facts := self._tape.facts(self)).ndim:
            return (_Size(),) * facts.ndim if name == "shape" else getattr(facts, name)
        raise Untraceable(name)

    def _apply(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        named = {key: _constant(value) for key, value in kwargs.items()}
        operation = Operation(name, tuple(map(_constant, args)), named)
        return self._tape.record(operation, {0: self})[0]


for _name in OPERATIONS:
    if _name.startswith("__"):  # Python looks for an operator in the class
        setattr(Proxy, _name, partialmethod(Proxy._apply, _name))


class _Module(Internal):
    """torch or NumPy, with some functions replaced."""

    def __init__(self, module: object, functions: dict[str, object]) -> None:
        vars(self).update(functions, _module=module)

    def __getattr__(self, name: str) -> object:
        return getattr(self._module, name)


def library_substitutes() -> dict[int, object]:
    """torch, NumPy and their functions, by id, in versions that take proxies.

    `torch.from_numpy` and `np.array` cannot be overridden by their argument.
    """
    substitutes: dict[int, object] = {id(torch.is_tensor): _is_tensor}
    for prefix, module in MODULES.items():
        names = [name.removeprefix(f"{prefix}.") for name in OPERATIONS if f"{prefix}." in name]
        functions: dict[str, object] = {"is_tensor": _is_tensor} if module is torch else {}
        for name in names:
            original = getattr(module, name)
            functions[name] = substitutes[id(original)] = _taking_proxies(prefix, name)
        substitutes[id(module)] = _Module(module, functions)
    return substitutes


def is_instance(value: object, kinds: Any) -> bool:
    """`isinstance`, for the user's code. A proxy that lied about its class could crash torch."""
    if type(value) is Proxy:
        return issubclass(value._tape.facts(value).kind, kinds)
    return isinstance(value, kinds)


def _constant(value: Any) -> Any:
    """An operation's argument, as it is now."""
    if type(value) in (list, tuple):
        return type(value)(map(_constant, value))
    if type(value) in (Proxy, _Size) or (is_array(value) and np.prod(value.shape) > _MOST_VALUES):
        raise Untraceable
    return copied(value) if is_array(value) else value


def _is_tensor(value: object) -> bool:
    return is_instance(value, torch.Tensor)


def _taking_proxies(prefix: str, name: str) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is Proxy:
            return args[0]._apply(f"{prefix}.{name}", *args[1:], **kwargs)
        return getattr(MODULES[prefix], name)(*args, **kwargs)

    return function


def _form(value: Any) -> tuple[object, ...]:
    """All that may decide the type, dtype and axes of what is made of an image."""
    short_axes = tuple(min(size, 5) for size in getattr(value, "shape", ()))
    return type(value), getattr(value, "dtype", None) or getattr(value, "mode", None), short_axes
