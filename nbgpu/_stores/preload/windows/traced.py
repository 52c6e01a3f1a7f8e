"""Stand-ins that follow one reading of an item, and work out what it does for many items.

Each runs the real operation on a real `example`, so the user's code takes its usual course.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from nbgpu._items.parts import SHORT, Internal
from nbgpu._items.snapshots import is_table
from nbgpu._stores.preload.table import Numbers
from nbgpu._stores.preload.windows import rules
from nbgpu._stores.preload.windows.cuts import Cut, Series, dtype_of, is_array
from nbgpu._stores.preload.windows.rules import Branch, Operand, real

_LONGEST_RECORD = 8  # a longer entry of a list is a series of its own


class Proxy(Operand, Internal):
    """Sends every use of a value through `apply`."""

    __array_ufunc__ = None  # so that NumPy's operators leave it to ours

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in rules.INDEXERS and is_table(self._example):
            return _Indexer(self, name)
        if is_table(self._example) and _is_column(self._example, name):
            return self[name]
        if callable(getattr(type(self._example), name, None)):
            return partial(apply, name, lambda x, *a, **k: getattr(x, name)(*a, **k), self)
        return apply(name, operator.attrgetter(name), self)

    def __getitem__(self, key: Any) -> Any:
        return apply("getitem", operator.getitem, self, key)

    def __len__(self) -> int:
        return len(self._example)

    def __iter__(self) -> Iterator[Any]:
        if is_table(self._example) or isinstance(self._example, dict):
            return iter([*apply("list", list, self)])
        return map(self.__getitem__, range(len(self)))

    def __array__(self, *args: Any, **options: Any) -> Any:
        return np.array(self._settled(), *args[:1])

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), options: Any = None) -> Any:
        return apply(function.__name__, function, *args, **options or {})

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def _settled(self) -> Any:
        """The real value, for a use that cannot be followed."""
        return self._example


class Held(Proxy):
    """Data, or a part of NumPy or torch, which is the same for every item."""

    def __init__(self, example: Any) -> None:
        self._example, self._known = example, dict[object, Any]()

    def __getattr__(self, name: str) -> Any:
        if not isinstance(self._example, ModuleType):
            return self._once(name, partial(super().__getattr__, name))
        member = getattr(self._example, name)
        return Held(member) if callable(member) or isinstance(member, ModuleType) else member

    def __call__(self, *args: Any, **options: Any) -> Any:
        return apply(getattr(self._example, "__name__", ""), self._example, *args, **options)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Traced) and self._holds_series(key._example):
            key = key._settled()
        names = key if isinstance(key, list) else [key]
        if all(isinstance(name, str | int | np.integer) for name in names):
            return self._once((type(key), *names), partial(super().__getitem__, key))
        return super().__getitem__(key)

    def _series(self, axis: int) -> Series:
        series: Series = self._once(axis, partial(Series, self._example, axis))
        return series

    def _holds_series(self, key: Any) -> bool:
        if not isinstance(self._example, list | tuple) or 0 in self._known:
            return isinstance(self._example, dict)
        entry = self._example[key]
        return is_data(entry) or (isinstance(entry, list | tuple) and len(entry) > _LONGEST_RECORD)

    def _once(self, key: object, make: Callable[[], Any]) -> Any:
        """`make()`, once, so that fields and branches that select the same data share it."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]


class Traced(Proxy):
    """A value that depends on the index: `cut` says what it is for each row of `branch`."""

    def __init__(self, example: Any, cut: Cut, branch: Branch) -> None:
        self._example, self._cut, self._branch = example, cut.then(dtype_of(example)), branch

    def __len__(self) -> int:
        return len(self._settled() if isinstance(self._example, str) else self._example)

    def _settled(self) -> Any:
        self._branch.settle(self._cut)
        return self._example


class _Indexer:
    """A table's `iloc`, or the like."""

    def __init__(self, table: Proxy, name: str) -> None:
        self._table, self._name = table, name

    def __getitem__(self, key: Any) -> Any:
        return apply(self._name, lambda table, k: getattr(table, self._name)[k], self._table, key)


def apply(name: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Calls `function` on the examples, and follows it for all rows where a rule allows."""
    traced: list[Operand] = []
    result = function(*real(args, traced), **real(options, traced))
    if traced and not rules.is_fact(name, traced[0]._example):
        branch = traced[0]._branch
        with suppress(Exception):  # whatever a rule fails on is read for each item instead
            return Traced(result, rules.follow(name, function, args, options, result), branch)
        branch.is_proved = False
    return Held(result) if is_data(result) else result


def index_of(rows: Numbers, branch: Branch) -> Traced:
    return Traced(int(rows[branch.example]), Cut.of_each(rows), branch)


def is_data(value: Any) -> bool:
    """Whether windows, or their places, could be taken from it."""
    if type(value) in (list, tuple, range, dict) and len(value) > _LONGEST_RECORD:
        first = next(iter(value))
        if len(value) > SHORT:
            return not isinstance(first, Dataset | Proxy)
        return type(value) is not dict and isinstance(first, int | float | np.number | tuple)
    return is_array(value) or (is_table(value) and not isinstance(value, type))


def _is_column(table: Any, name: str) -> bool:
    return name in table.axes[-1] and not hasattr(type(table), name)


def _operator(name: str, *, is_reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")
    return lambda *args: apply(name, function, *(args[::-1] if is_reflected else args))


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self._settled(), *args)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    setattr(Proxy, f"__{_name}__", _operator(_name))
    setattr(Proxy, f"__i{_name}__", _operator(f"i{_name}"))
    setattr(Proxy, f"__r{_name}__", _operator(_name, is_reflected=True))
for _name in ("lt", "le", "eq", "ne", "ge", "gt", "neg", "abs", "invert", "setitem", "contains"):
    setattr(Proxy, f"__{_name}__", _operator(_name))
for _function in (bool, int, float, hash, str, repr, format, round, operator.index):
    setattr(Proxy, f"__{_function.__name__}__", _conversion(_function))
