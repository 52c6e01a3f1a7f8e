"""Random streams of their own, for a loader and for each model that it feeds."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch

from nbgpu._batches import same
from nbgpu._sources.streams import Streams, draw_seed

_TORCH = 2  # the place of torch's CPU generator among the streams
_MOST_SEEDS = 8


class Dice:
    """The global generators are the loader's, except in a model's turn. All start alike."""

    def __init__(self, players: Iterable[Hashable]) -> None:
        self._streams = Streams()
        self._start = self._streams.save()
        self._states = {player: list(self._start) for player in players}

    @contextmanager
    def turn(self, player: Hashable) -> Iterator[None]:
        with self._streams.preserved():
            self._streams.restore(self._states[player])
            try:
                yield
            finally:
                self._states[player] = self._streams.save()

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
            for own in (self._start, *self._states.values()):
                own[_TORCH] = _after_seeds(own[_TORCH], len(states) - 1)

    def finish(self) -> None:
        """Leaves each generator where the first model to use it did, so no call repeats a draw."""
        final = self._streams.save()
        for place, unused in enumerate(self._start):
            used = (own[place] for own in self._states.values() if not same(own[place], unused))
            final[place] = next(used, final[place])
        self._streams.restore(final)


def _after_seeds(state: torch.Tensor, count: int) -> torch.Tensor:
    generator = torch.Generator().set_state(state)
    for _ in range(count):
        draw_seed(generator)
    return generator.get_state()
