"""The projected finish, and the figures that `log=` hands over."""

import asyncio
import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from tqdm import tqdm

import nbgpu
from nbgpu._record.recorder import Recorder
from nbgpu._run import live_log
from nbgpu._user_code.loops import running_loops
from tests.watch.parts import Clock, backward, loader_of


@contextmanager
def stepping():
    """Gives a step that takes a second, and returns the projection that the monitor then has."""
    clock = Clock()
    recorder = Recorder(clock=clock)

    def step(trains=True):
        if trains:
            backward()
        clock.sleep(1)
        recorder.is_tick_due = True
        return recorder.snapshot().progress

    recorder.start()
    try:
        yield step
    finally:
        assert recorder.stop().progress is None


def test_a_loop_of_epochs_is_projected_to_its_end():
    loader, seen = loader_of(80), {}
    with stepping() as step:
        for epoch in range(1, 6):
            for batch, _ in enumerate(loader):
                seen[epoch, batch] = step()
    progress = seen[3, 4]
    assert (progress.unit, progress.done, progress.total) == ("epoch", 2, 5)
    assert progress.seconds_left == pytest.approx(25)
    assert not progress.may_stop_early


def test_validation_counts_towards_the_time_left():
    train, valid, seen = loader_of(80), loader_of(40), {}
    with stepping() as step:
        for epoch in range(10):
            for batch, _ in enumerate(train):
                seen[epoch, batch] = step()
            for _ in valid:
                step(trains=False)
    assert seen[5, 4].seconds_left == pytest.approx(10 + 4 * 15, rel=0.1)


def test_a_loop_of_unknown_length_is_projected_to_the_end_of_its_epoch():
    loader = loader_of(400)
    with stepping() as step:
        for _ in iter([0]):
            seen = [step() for _ in loader]
    assert (seen[29].unit, seen[29].total) == ("batch", 50)
    assert seen[29].seconds_left == pytest.approx(20)


def test_folds_of_unknown_length_are_not_taken_for_epochs():
    loader = loader_of(80)
    with stepping() as step:
        for fold in range(3):
            for _ in iter(range(4)):
                seen = [step() for _ in loader]
            assert seen[-2].unit == "batch", fold


def test_a_range_is_found_however_it_is_written():
    config, table, rows = SimpleNamespace(epochs=3), {"epochs": 4}, [0] * 5
    found = []
    for a in range(1, config.epochs + 1):
        for b in tqdm(range(table["epochs"]), disable=True):
            for c in range(len(rows)):
                found.append(running_loops()[-3:])
                if (a, b, c) == (0, 0, 0):
                    break
    assert [loop[1:] for loop in found[-2]] == [
        ("a", 2, 3, False),
        ("b", 3, 4, False),
        ("c", 3, 5, True),
    ]


def test_the_event_loop_that_runs_a_cell_is_no_training_loop():
    async def cell():
        return running_loops()

    assert asyncio.run(cell()) == []


def test_no_code_of_the_users_is_run_to_find_a_length():
    calls = itertools.count()

    class Config:
        @property
        def epochs(self):
            next(calls)
            return 2

    config = Config()
    for epoch in range(config.epochs):
        assert "epoch" not in [loop.variable for loop in running_loops()], epoch
    assert next(calls) == 1


def test_a_trial_says_how_long_the_rest_would_take():
    loader = loader_of(80)
    with nbgpu.watch(seconds=2, show=False) as run:
        for epoch in range(1_000_000):  # noqa: B007
            for _ in loader:
                backward()
    assert run.summary()["seconds_left"] > 2
    assert "of 1,000,000)" in " ".join(repr(run).split())


def test_a_logger_gets_numbers_during_the_run_and_at_its_end(monkeypatch):
    monkeypatch.setattr(live_log, "LEAST_PAUSE", 0)
    rows, loader = [], loader_of()
    with nbgpu.watch("named", show=False, log=rows.append) as run:
        while len(rows) < 2:
            for _ in loader:
                backward()
    assert rows[0]["steps"] < rows[-1]["steps"] == run.steps
    assert rows[-1]["samples_per_second"] == run.samples_per_second
    assert all(isinstance(value, int | float) for row in rows for value in row.values())


def test_a_logger_that_fails_does_not_stop_training():
    with (
        pytest.warns(nbgpu.NbgpuWarning, match="log= raised ZeroDivisionError"),
        nbgpu.watch(show=False, log=lambda _: 1 / 0) as run,
    ):
        list(loader_of())
    assert run.steps == 8


def test_a_logger_must_be_a_function():
    with pytest.raises(nbgpu.NbgpuError, match=r"log=wandb\.log"):
        nbgpu.watch(log="wandb")
