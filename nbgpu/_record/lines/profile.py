"""Gathers the training thread's samples and its workers' into sites."""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from nbgpu._record.lines.sampler import LineSampler
from nbgpu._record.lines.stacks import Place
from nbgpu._record.lines.stages import ITEM
from nbgpu._record.lines.workers import Inbox
from nbgpu._record.recording import Site
from nbgpu._user_code.source import excerpt_at, file_label, scope_at, source_of

MAX_SITES = 300
_DRAWS = re.compile(r"\b(rand\w*|rng|uniform|choice)\b")
_READS_A_FILE = re.compile(r"(open|read|load|decode)\w*\(")


class LineProfile:
    """A run's sampled lines. It has none where sampling would fail or disturb the program."""

    def __init__(self, loader: Callable[[], int | None]) -> None:
        self._loader = loader
        self.sampler: LineSampler | None = None
        self._inbox: Inbox | None = None
        self._described: dict[Place, Site] = {}
        self._label = functools.cache(file_label)
        if sys.platform == "linux":
            with suppress(OSError):
                self._inbox = Inbox()
            with suppress(OSError):
                self.sampler = LineSampler(loader)

    def task(self, index: object) -> object:
        """`index`, wrapped to start sampling in the worker that receives it."""
        loader = self._loader()
        return self._inbox.task(index, loader) if self._inbox and loader is not None else index

    def poll(self) -> None:
        if self.sampler:
            self.sampler.poll()
        if self._inbox:
            self._inbox.drain()

    def random_in_workers(self, loader: int) -> bool | None:
        return self._inbox.random.get(loader) if self._inbox else None

    def sites(self) -> list[Site]:
        """The sampled sites, the costliest first."""
        parts = (part.times for part in (self.sampler, self._inbox) if part)
        entries = [entry for times in parts for entry in list(times.items())]
        entries.sort(key=lambda entry: -sum(entry[1]))
        return [
            replace(self._describe(place), loader=loader, cpu=cpu, blocked=blocked)
            for (loader, place), (cpu, blocked) in entries[:MAX_SITES]
        ]

    def close(self) -> None:
        for part in (self.sampler, self._inbox):
            if part:
                part.close()

    def _describe(self, place: Place) -> Site:
        if place not in self._described:
            site = Site(place.stage, None, place.in_worker, call=place.call)
            site.libraries = list(place.libraries)
            if place.file and place.line:
                site.file, site.line = self._label(place.file), place.line
                site.source = linecache.getline(place.file, place.line).strip() or None
                source = source_of(place.file) if place.stage == ITEM else ""
                site.after_draw = _follows_a_draw(source, place.line)
                if source and _READS_A_FILE.search(site.source or ""):
                    site.sliced = _is_sliced(source, place.line)
                    site.excerpt = excerpt_at(source, place.line)
            self._described[place] = site
        return self._described[place]


@functools.lru_cache(maxsize=256)
def _follows_a_draw(source: str, line: int) -> bool:
    return any(
        isinstance(node, ast.Call) and node.lineno <= line and _DRAWS.search(ast.unparse(node.func))
        for node in ast.walk(scope_at(source, line))
    )


@functools.lru_cache(maxsize=256)
def _is_sliced(source: str, line: int) -> bool:
    """Whether the line's function goes on to take a slice of something that the line assigns."""
    nodes = list(ast.walk(scope_at(source, line)))
    assigned = {
        node.id
        for node in nodes
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.lineno == line
    }
    return any(
        isinstance(node, ast.Subscript)
        and node.lineno >= line
        and (node.lineno == line or getattr(node.value, "id", None) in assigned)
        and any(isinstance(part, ast.Slice) and part.upper for part in ast.walk(node.slice))
        for node in nodes
    )
