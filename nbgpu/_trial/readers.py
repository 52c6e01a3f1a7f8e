"""Finds the part of an item's work that could go under `@nbgpu.cache`, and puts it there."""

import ast
import cProfile
import math
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import NamedTuple

import numpy as np

from nbgpu._fixes.cached_function import CachedFunction
from nbgpu._items.bytecode import uses
from nbgpu._items.ownership import is_users_class, is_users_function
from nbgpu._items.parts import Parts
from nbgpu._items.source import Source
from nbgpu._machine.host import shell
from nbgpu._record.lines import stages
from nbgpu._record.recording import Site, seconds_in
from nbgpu._stores.cache.options import DEFAULTS
from nbgpu._user_code.bindings import definition_of
from nbgpu._user_code.edits import CACHED_READER, Edit, cache_the_function, cache_the_read
from nbgpu._user_code.source import excerpt_at, parse, source_of

_LEAST_SHARE = 0.25  # of an item's time
_LEAST_SHARED_HITS = 3  # from which different items are taken to share results
_DEVIATIONS = 2.5  # standard ones, by which chance may have raised a count of hits


class Observed(CachedFunction):
    """A cached function that notes what kind of arguments it is given."""

    most_arguments = 0  # that are plain values, unlike `self`
    takes_floats = False

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function, DEFAULTS)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        given = [value for value in (*args, *kwargs.values()) if not is_users_class(type(value))]
        self.most_arguments = max(self.most_arguments, len(given))
        self.takes_floats |= any(isinstance(value, float | np.floating) for value in given)
        return super().__call__(*args, **kwargs)

    def bytes_when_full(self, source: Source, length: int) -> float | None:
        """Its size over a dataset that `source` is a sample of; None if no argument comes again.

        The share of calls that hit what is cached so far tells how many results there are in all.
        """
        half, tiers = len(source) // 2, self._tiers

        def read(indices: range) -> tuple[int, int]:
            """The hits in reading some items, and the calls."""
            hits, calls = tiers.count("RAM"), tiers.reads
            for index in indices:
                source.read(index)
            return tiers.count("RAM") - hits, tiers.reads - calls

        read(range(half))
        first, (hits, calls) = len(tiers.ram), read(range(half))
        counts = [first * calls / hits * length / half] if hits else []
        known, (hits, calls) = len(tiers.ram), read(range(half, len(source)))
        # One path or number is most likely an item's, unless there are surely far fewer.
        is_an_items = self.most_arguments == 1 and not self.takes_floats
        if hits >= _LEAST_SHARED_HITS:
            shared = (known + len(tiers.ram)) / 2 * calls / hits  # the cache grew meanwhile
            at_most = shared * math.exp(_DEVIATIONS / math.sqrt(hits))
            if at_most < length / 2 or not is_an_items:
                counts.append(shared)
        if is_an_items:
            counts = [count for count in counts if count < length / 2] or [length]
        return min(counts) * tiers.ram.nbytes / len(tiers.ram) if counts and known else None


class Reader(NamedTuple):
    """A cached function, the edit that makes it, and what that edit replaces in the dataset."""

    name: str
    edit: Edit
    cached: Observed
    substitutes: dict[int, object]


def readers_in(source: Source, sites: list[Site]) -> Iterator[Reader]:
    """The user's slow functions, each before those that it calls; then the slowest file's read."""
    parts = Parts(source)
    functions = _slow_functions(source, parts)
    for function in functions:
        is_named = not function.__name__.startswith(("__", "<"))
        definition = is_named and _can_be_replaced(function, parts) and definition_of(function)
        if definition and (edit := cache_the_function(definition)):
            cached = Observed(function)
            yield Reader(function.__name__, edit, cached, {id(function): cached})
    least = _LEAST_SHARE * seconds_in(sites, stages.ITEM)
    site = next((each for each in sites if each.excerpt and each.seconds >= least), None)
    if site and (edit := cache_the_read(site.excerpt, site.line, site.file)):
        around = (each for each in functions if _holds(each, site) and not each.__closure__)
        if caller := next(around, None):
            yield _edited(caller, edit)


def _slow_functions(source: Source, parts: Parts) -> list[FunctionType]:
    """The user's functions that hold much of an item's time and have no cache, slowest first."""
    if sys.getprofile():  # the user's own profiler would be switched off
        return []
    source.read(0)  # imports what it needs
    with cProfile.Profile() as profile:
        for index in range(min(3, len(source))):
            source.read(index)
    seconds = {entry.code: entry.totaltime for entry in profile.getstats()}
    least = _LEAST_SHARE * max(seconds.values())
    cached = [part.__wrapped__ for part in parts if isinstance(part, CachedFunction)]
    functions = (part for part in parts if is_users_function(part) and part not in cached)
    slow = [function for function in functions if seconds.get(function.__code__, 0) >= least]
    return sorted(slow, key=lambda function: -seconds[function.__code__])


def _can_be_replaced(function: FunctionType, parts: Parts) -> bool:
    """Whether defining the function again would reach all that call it.

    A script is run again. In a notebook a new value reaches only those who look the name up.
    """
    return shell() is None or all(
        isinstance(holder, type | staticmethod | classmethod)
        or getattr(holder, "__globals__", None) is function.__globals__
        for holder in parts.holders[id(function)]
    )


def _holds(function: FunctionType, site: Site) -> bool:
    code = function.__code__
    is_same_text = excerpt_at(source_of(code.co_filename), code.co_firstlineno) == site.excerpt
    return is_same_text and site.line in (line for *_, line in code.co_lines())


def _edited(function: FunctionType, edit: Edit) -> Reader:
    """Defines the edit's new reader and the function that calls it, and runs nothing else of it."""
    wanted, nodes = (CACHED_READER, function.__name__), ast.walk(parse(edit.new))
    body: list[ast.stmt] = [n for n in nodes if isinstance(n, ast.FunctionDef) and n.name in wanted]
    own = {name: function.__globals__.get(name) for name in uses(function.__code__).globals}
    names = {name: value for name, value in own.items() if value is not None}
    names |= {"__name__": function.__module__, "nbgpu": SimpleNamespace(cache=Observed)}
    exec(compile(ast.Module(body, []), function.__code__.co_filename, "exec"), names)
    substitutes = {id(function): names[function.__name__]}
    return Reader(CACHED_READER, edit, names[CACHED_READER], substitutes)
