"""Loaders that live for the whole run, and those that live for a moment."""

import gc
import itertools
import weakref
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

import nbgpu
from nbgpu._record import roster
from nbgpu._record.recorder import Recorder
from tests.watch.parts import Clock, Rows, backward, loader_of, recorded


def forever(loader):
    while True:
        yield from loader


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return forever(self.sampler)


class Infinite(DataLoader):
    """Keeps one iterator, and with it the workers, for all epochs."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)


ENDLESS = {
    "generator": lambda rows: forever(DataLoader(rows, 4)),
    "one iterator": lambda rows: iter(DataLoader(rows, 4, sampler=Repeating(range(len(rows))))),
    "subclass": lambda rows: forever(Infinite(rows, 4)),
}


@pytest.mark.parametrize("kind", ENDLESS)
@pytest.mark.parametrize("made_before", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_endless_loaders_keep_their_roles_and_times(kind, made_before, grad):
    clock, tick = Clock(), 2**-10

    def make():
        return [ENDLESS[kind](Rows(n, lambda: clock.sleep(tick))) for n in (120, 48)]

    early = make() if made_before else None
    with recorded(clock=clock) as result:
        train, valid = early or make()
        for step in range(1, 201):
            next(train)
            backward()
            clock.sleep(8 * tick)
            if step % 20 == 0:
                with torch.set_grad_enabled(grad):
                    list(itertools.islice(valid, 3))
    ours, theirs = result[0].training, result[0].validation
    assert (ours.batches, ours.samples, theirs.batches) == (200, 800, 30)
    assert [ours.wait, theirs.wait] == pytest.approx([800 * tick, 120 * tick])
    assert ours.step == pytest.approx(1600 * tick)


def test_a_loader_for_each_task_is_counted_but_not_looked_up(monkeypatch):
    looked_up, announced, find_binding = [], [], roster.find_binding
    monkeypatch.setattr(roster, "find_binding", lambda x: looked_up.append(1) or find_binding(x))
    sizes = [5 + task % 90 for task in range(300)]
    with recorded(on_loader=lambda index, _: announced.append(index)) as result:
        for size in sizes:
            support = loader_of(size, 32)
            for _ in support:
                backward()
            query = loader_of(3)
            with torch.no_grad():
                list(query)
    (recording,) = result
    assert (recording.training.samples, recording.validation.samples) == (sum(sizes), 900)
    assert len(looked_up) < 10
    assert {note.binding.name for note in recording.loaders} == {"support", "query"}
    assert Counter(announced) == {i: note.built for i, note in enumerate(recording.loaders)}


def test_loaders_that_one_line_goes_through_keep_their_own_names():
    first, second, third = loader_of(8), loader_of(16), loader_of(24)
    with recorded() as result:
        list(itertools.chain(first, second, third))
    assert [note.binding.name for note in result[0].loaders] == ["first", "second", "third"]


def test_nothing_grows_with_the_number_of_loaders():
    rows, alive = Rows(4), weakref.WeakSet()

    def objects_after(tasks):
        for _ in range(tasks):
            alive.add(loader := DataLoader(rows, 2))
            for _ in loader:
                backward()
        recorder._lines.poll()
        gc.collect()
        return len(gc.get_objects())

    recorder = Recorder()
    recorder.start()
    recorder._watcher.stop()
    try:
        early, late = (objects_after(tasks) for tasks in (500, 5000))
    finally:
        recorder.stop()
    assert not alive
    assert late - early < 4500  # about 2,000 wait for their phase, and come and go


def test_a_trial_ends_an_endless_loader():
    batches = forever(loader_of())
    next(batches)
    with nbgpu.watch(show=False, seconds=0.1) as run:
        for _ in batches:
            backward()
    assert run.steps > 0
