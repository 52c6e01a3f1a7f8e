"""`nbgpu.train_together`: several models on one loader, each with its own random state."""

import copy
import itertools
import math
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from nbgpu._batches import map_fields, same
from nbgpu._engine.background import settle_all
from nbgpu._errors import NbgpuError, NbgpuWarning, is_count
from nbgpu._items.rng import Generators, draw_seed
from nbgpu._items.workers import stop
from nbgpu._steps.batches import training_loader
from nbgpu._units import format_table

PATIENCE = 10  # losses in a row that are not finite; mixed precision recovers from a few
_MOST_SEEDS = 8


class Histories(dict[Any, list[float]]):
    """Each model's loss on each batch, by name."""

    def __init__(self, names: Iterable[Hashable]) -> None:
        super().__init__({name: [] for name in names})
        self._stopped: dict[Hashable, str] = {}

    def __repr__(self) -> str:
        rows = [["model", "steps", "first loss", "last loss", ""]]
        for name, losses in self.items():
            ends = [f"{losses[0]:.4g}", f"{losses[-1]:.4g}"] if losses else ["", ""]
            rows.append([str(name), f"{len(losses):,}", *ends, self._stopped.get(name, "")])
        return format_table(rows, "<>>><")


def train_together(
    steps: Mapping[Any, Callable[[Any], Any]], loader: Any, *, epochs: int = 1
) -> Histories:
    """Runs each step on every batch, so that several models pay for loading once.

    Each gets its own copy of the batch, and its own random streams, which start from the state at
    this call. One that diverges or raises is stopped with a warning, and the rest go on.

    Args:
        steps: `{name: step}`. `step(batch)` moves the batch to its model's device, updates the
            model and returns the loss.
        loader: Any iterable of batches, or fastai `DataLoaders`.
        epochs: The number of passes over it.

    Returns:
        A dict from each name to its losses, one float for each batch. It prints as a table.
    """
    loader = training_loader(loader, "train_together")
    _check(steps, loader, epochs)
    models = _Models(steps)
    sampler: Any = getattr(loader, "sampler", None)
    try:
        for epoch in range(epochs):
            if epoch and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(getattr(sampler, "epoch", epoch - 1) + 1)
            if models.running:
                models.run_epoch(loader)
    finally:
        models.random_states.finish()
    return models.histories


def _check(steps: object, loader: object, epochs: int) -> None:
    if not (isinstance(steps, Mapping) and steps):
        cause = "holds no models" if isinstance(steps, Mapping) else f"is a {type(steps).__name__}"
        raise NbgpuError(f"steps {cause}. Pass a dict of steps: {{'small': step, ...}}.")
    for name, step in steps.items():
        if not callable(step):
            raise NbgpuError(f"The step {name!r} cannot be called. Pass a function of a batch.")
    if not is_count(epochs):
        raise NbgpuError(f"epochs is {epochs!r}. Pass a positive integer.")
    if epochs > 1 and isinstance(loader, Iterator):
        raise NbgpuError("An iterator is empty after one epoch. Pass the loader itself, or a list.")


class _Models:
    """The models that are still running."""

    def __init__(self, steps: Mapping[Any, Callable[[Any], Any]]) -> None:
        self.running, self.histories = dict(steps), Histories(steps)
        self.random_states = RandomStates(steps)
        self._unread: dict[Hashable, torch.Tensor | float] = {}
        self._errors = 0

    def run_epoch(self, loader: Iterable[object]) -> None:
        with ExitStack() as stack:
            with self.random_states.starting_epoch():
                batches = iter(loader)
                stack.callback(stop, batches)
                first = list(itertools.islice(batches, 1))
            if not first:
                raise NbgpuError("The loader gave no batches. Check its dataset, and drop_last.")
            for batch in itertools.chain(first, batches):
                _pause_fetching(loader)
                self._read_losses()  # only now, so that the GPUs worked during the fetch
                if not self.running:
                    break
                self._step_all(batch)
        self._read_losses()

    def _step_all(self, batch: object) -> None:
        for name, step in list(self.running.items()):
            own = map_fields(_copied, batch)
            try:
                with self.random_states.use(name):
                    self._unread[name] = _as_loss(step(own))
            except Exception as error:
                self._errors += 1
                if self._errors == len(self.histories):  # there is nothing left to save
                    raise
                where = "".join(traceback.format_tb(error.__traceback__)[1:][-3:])
                self._stop(name, f"raised {error!r}", where)

    def _read_losses(self) -> None:
        for name in list(self._unread):
            losses = self.histories[name]
            losses.append(float(self._unread.pop(name)))
            if len(losses) >= PATIENCE and not any(map(math.isfinite, losses[-PATIENCE:])):
                self._stop(name, "diverged")

    def _stop(self, name: Hashable, why: str, details: str = "") -> None:
        del self.running[name]
        self.histories._stopped[name] = why
        done = len(self.histories[name])
        message = f"{name!r} {why}, so it stops after {done} steps. Other models go on.\n{details}"
        warnings.warn(message.rstrip(), NbgpuWarning, stacklevel=5)


def _pause_fetching(loader: object) -> None:
    """Waits for `prefetch` or `echo`, whose thread would draw from a model's generators."""
    if not getattr(getattr(loader, "fake_l", loader), "num_workers", 0):
        settle_all()


def _copied(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    with suppress(TypeError, RuntimeError):  # an open file, say, which has to be shared
        return copy.deepcopy(leaf)
    return leaf


def _as_loss(loss: Any) -> torch.Tensor | float:
    """A step's result as a loss. A tensor is cloned, since a CUDA graph reuses its outputs."""
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        return loss.detach().clone()
    with suppress(TypeError, ValueError, RuntimeError):
        return float(loss)
    raise NbgpuError(f"The step returned a {type(loss).__name__}. Return its loss, as one number.")


class RandomStates:
    """A random state for each model, all alike at first. Between steps it is the loader's."""

    def __init__(self, models: Iterable[Hashable]) -> None:
        self._generators = Generators()
        self._start = self._generators.save()
        self._states = {model: dict(self._start) for model in models}

    @contextmanager
    def use(self, model: Hashable) -> Iterator[None]:
        with self._generators.preserved():
            self._generators.restore(self._states[model])
            try:
                yield
            finally:
                self._states[model] = self._generators.save()

    @contextmanager
    def starting_epoch(self) -> Iterator[None]:
        """Draws as many seeds from each model's stream as the loader does from its own.

        A DataLoader draws one even if it does not shuffle, which shifts a lone model's dropout.
        """
        states = [torch.get_rng_state()]
        yield
        while len(states) < _MOST_SEEDS and not states[-1].equal(torch.get_rng_state()):
            states.append(_after_seeds(states[-1], 1))
        if states[-1].equal(torch.get_rng_state()):
            host = torch.default_generator
            for own in (self._start, *self._states.values()):
                own[host] = _after_seeds(own[host], len(states) - 1)

    def finish(self) -> None:
        """Leaves each generator where the first model to use it did, so no call repeats a draw."""
        final = self._generators.save()
        for key, unused in self._start.items():
            used = (own[key] for own in self._states.values() if not same(own[key], unused))
            final[key] = next(used, final[key])
        self._generators.restore(final)


def _after_seeds(state: torch.Tensor, count: int) -> torch.Tensor:
    generator = torch.Generator().set_state(state)
    for _ in range(count):
        draw_seed(generator)
    return generator.get_state()
