"""Gathers the training thread's samples and its workers' into sites."""

import ast
import functools
import json
import re
import socket
import sys
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from nbgpu._record.ledger import Ledger
from nbgpu._record.lines.flow import environments_line, feeding_line
from nbgpu._record.lines.phases import BEFORE_ANY_PASS, Moment, Period, evaluations_among
from nbgpu._record.lines.places import Place
from nbgpu._record.lines.sampler import LineSampler, Times, add_time
from nbgpu._record.lines.stages import BATCHING, ITEM
from nbgpu._record.lines.workers import Task, inboxes
from nbgpu._record.recording import IN_TRAINING, LOADERLESS, OUTSIDE, SETUP, Site
from nbgpu._user_code.source import excerpt_at, file_label, scope_at, source_of, text_at

MAX_SITES = 300
_MAX_MOMENTS = 256  # samples whose phase is left open
_READS_A_FILE = re.compile(r"(open|read|load|decode)\w*\(")


class LineProfile:
    """A run's sampled lines. It has none where sampling would fail or disturb the program."""

    def __init__(self, ledger: Ledger, moment: Callable[[], Moment | None]) -> None:
        self.sampler: LineSampler[Moment | None] | None = None
        self.random_in_workers: dict[int, bool] = {}  # by loader
        self.worker_cores: defaultdict[int, set[int]] = defaultdict(set)  # likewise
        self._ledger, self._moment = ledger, moment
        self._address = f"\0nbgpu-{uuid.uuid4().hex}"
        self._inbox: socket.socket | None = None
        self._times: Times[Period] = {}  # the workers', and those whose phase is settled
        self._visits: Counter[tuple[Period, Place]] = Counter()
        self._described: dict[Place, Site] = {}
        self._label = functools.cache(file_label)
        if sys.platform == "linux":
            with suppress(OSError):
                inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
                inbox.bind(self._address)
                inboxes.add(inbox)
                self._inbox = inbox
            with suppress(OSError):
                self.sampler = LineSampler(moment)

    def task(self, index: object) -> object:
        """`index`, wrapped to start sampling in the worker that receives it."""
        now = self._moment()
        return Task(index, self._address, now.current.loader) if self._inbox and now else index

    def poll(self) -> None:
        if self.sampler:
            self.sampler.poll()
            if len(self.sampler.times) > _MAX_MOMENTS:
                self._settle(self.sampler)
        with suppress(BlockingIOError):
            while self._inbox:
                loader, random, cores, rows = json.loads(self._inbox.recv(1 << 17))
                self.worker_cores[loader].update(cores)
                if random is not None and not self.random_in_workers.get(loader):
                    self.random_in_workers[loader] = random
                for (*fields, libraries, _), seconds in rows:
                    place = Place._make([*fields, tuple(libraries), ()])
                    add_time(self._times, Period(loader), place, *seconds)

    def sites(self) -> list[Site]:
        """The sampled sites, the costliest first."""
        times = {key: list(seconds) for key, seconds in list(self._times.items())}
        visits = Counter(dict(self._visits))
        self._add_up(dict(self.sampler.times) if self.sampler else {}, times, visits)
        has_trained = self._ledger.first_trained is not None
        return [
            replace(
                self._as_batching(place, period) or self._describe(place),
                loader=period.loader,
                cpu=times[period, place][0],
                blocked=times[period, place][1],
                phase=period.phase(has_trained),
                visits=visits[period, place],
            )
            for period, place in sorted(times, key=lambda key: -sum(times[key]))[:MAX_SITES]
        ]

    def close(self) -> None:
        for part in (self.sampler, self._inbox):
            if part:
                part.close()

    def _settle(self, sampler: LineSampler[Moment | None]) -> None:
        """Gives the samples their phase, but for those of a step or a role that is still open."""
        samples, now, sampler.times = sampler.times, self._moment(), {}
        for moment, place in list(samples):
            is_current = moment and now and moment.current is now.current
            if is_current and moment and moment.is_open:
                sampler.times[moment, place] = samples.pop((moment, place))
        self._add_up(samples, self._times, self._visits)

    def _add_up(
        self,
        samples: Times[Moment | None],
        times: Times[Period],
        visits: Counter[tuple[Period, Place]],
    ) -> None:
        first_trained = self._ledger.first_trained
        evaluations = evaluations_among(samples, self._ledger.stepping_calls)
        for (moment, place), (cpu, blocked) in samples.items():
            period = moment.period(first_trained, evaluations) if moment else BEFORE_ANY_PASS
            add_time(times, period, place, cpu, blocked)
            if period.role == OUTSIDE and moment:
                visits[period, place] += 1

    def _as_batching(self, place: Place, period: Period) -> Site | None:
        """The site, if it steps an environment or makes the batches of a loop with no loader."""
        if not place.callers or period.loader is None or period.phase(True) == SETUP:
            return None
        line = environments_line(place.callers)
        if self._ledger.notes[period.loader].kind == LOADERLESS:
            if period.phase(True) != IN_TRAINING:
                return None
            line = line or feeding_line(place.callers, self._ledger.stepping_calls)
        if not line:
            return None
        return replace(self._describe(place), stage=BATCHING, made_by=text_at(*line))

    def _describe(self, place: Place) -> Site:
        if place not in self._described:
            site = Site(place.stage, None, place.in_worker, call=place.call)
            site.libraries = list(place.libraries)
            if place.file and place.line:
                site.file, site.line = self._label(place.file), place.line
                site.source = text_at(place.file, place.line)
                source = source_of(place.file) if place.stage == ITEM else ""
                if source and _READS_A_FILE.search(site.source or ""):
                    site.sliced = _is_sliced(source, place.line)
                    site.excerpt = excerpt_at(source, place.line)
            self._described[place] = site
        return self._described[place]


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
