import gc
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import nbgpu
from nbgpu._record import ledger, timeline
from nbgpu._record.recorder import Recorder
from nbgpu._record.recording import Point, mean_level
from tests.watch.parts import Clock, QueuedDevice, Rows, backward, burn, loader_of, recorded


def test_wait_and_step_times_are_exact_under_an_injected_clock():
    clock = Clock()
    loader = loader_of(60, 8, lambda: clock.sleep(0.5))
    with recorded(clock=clock) as result:
        for _ in loader:
            clock.sleep(1.25)
    (recording,) = result
    tally = recording.training
    assert (tally.batches, tally.samples, tally.wait, tally.step) == (8, 60, 30, 10)
    assert recording.data_wait == 0.75
    assert recording.samples_per_second == 1.5


@pytest.mark.parametrize("on_device", [False, True])
def test_quick_steps_that_are_added_up_later_are_exact_too(on_device):
    clock, tick = Clock(), 2**-12
    recorder = Recorder(clock=clock, device=QueuedDevice(clock) if on_device else None)
    train, valid = (loader_of(n, 2, lambda: clock.sleep(tick)) for n in (601, 200))
    recorder.start()
    for step, _ in enumerate(train):
        backward()
        clock.sleep(6 * tick)
        if step == 250:
            assert recorder.snapshot().training.batches == 251
        if step % 100 == 99:
            list(valid)
    recording = recorder.stop()
    ours, theirs = recording.training, recording.validation
    assert (ours.batches, ours.samples, theirs.samples) == (301, 601, 600)
    times = ours.wait, ours.step, theirs.wait, theirs.step
    assert [each / tick for each in times] == pytest.approx([601, 6 * 301, 600, 0])


def test_the_timeline_does_not_lag_behind_quick_steps():
    clock = Clock()
    recorder = Recorder(clock=clock)
    recorder.start()
    recorder._watcher.stop()  # the readings are made below
    for step, _ in enumerate(loader_of(2000, 1, lambda: clock.sleep(0.001))):
        clock.sleep(0.003)
        if step % 130 == 129:
            recorder._read_machine(clock.now)
    points = recorder.stop().points
    assert [point.wait for point in points] == pytest.approx([p.time / 4 for p in points], abs=2e-3)


@pytest.mark.parametrize(
    ("fetch", "kernel", "copy", "lost"),
    [
        (3, 5, 0, 3),  # the queue hides every fetch but the first
        (5, 3, 0, 5 + 9 * 2),  # it hides three seconds of each
        (1, 5, 4, 10 * 1),  # the gap is the batch's own copy, and the host hardly waited
    ],
)
def test_a_wait_that_the_devices_queue_hides_is_not_counted(fetch, kernel, copy, lost):
    clock = Clock()
    device = QueuedDevice(clock)
    loader = loader_of(10, 1, lambda: (clock.sleep(fetch), device.launch(copy)))
    with recorded(clock=clock, device=device) as result:
        for _ in loader:
            device.launch(kernel)
        device.synchronize()
    assert result[0].training.fetch == 10 * fetch
    assert result[0].training.wait == pytest.approx(lost)


@pytest.mark.parametrize("workers", [0, 2])
def test_wait_share_matches_the_loops_own_stopwatch(workers):
    loader, stepping = loader_of(800, 8, lambda: time.sleep(0.005), num_workers=workers), 0
    gc.collect()  # or a full collection may fall due between the two clocks
    with nbgpu.watch(show=False) as run:
        began = time.perf_counter()
        for _ in loader:
            start = time.perf_counter()
            time.sleep(0.01)
            stepping += time.perf_counter() - start
        waited = time.perf_counter() - began - stepping
    assert run.data_wait == pytest.approx(waited / run.seconds, abs=0.03)
    assert (run.steps, run.samples) == (100, 800)


def test_validation_is_told_from_training_without_no_grad():
    train, valid = loader_of(40), loader_of(24)
    with nbgpu.watch(show=False) as run:
        for _ in range(3):
            for _ in train:
                backward()
            for _ in valid:
                pass
    assert (run.steps, run.samples) == (15, 120)
    assert [span.validation for span in run._read().spans] == [False, True] * 3


@pytest.mark.parametrize("before_backward", [False, True])
def test_validation_in_the_middle_of_an_epoch(before_backward):
    train, valid = loader_of(80), loader_of(40)
    with nbgpu.watch(show=False) as run:
        for step, _ in enumerate(train):
            if not before_backward:
                backward()
            if step % 3 == 0:
                list(zip(range(3), valid, strict=False))  # never exhausted
            if before_backward:
                backward()
    assert run.steps == 10


def test_two_loaders_that_feed_one_step_both_train():
    with nbgpu.watch(show=False) as run:
        for _ in zip(loader_of(40), loader_of(48), strict=False):
            backward()
    assert run.samples == 80


def test_a_batch_is_counted_once_through_wrappers():
    class Wrapper(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(Wrapper(loader_of().dataset, 8))

    with nbgpu.watch(show=False) as run:
        assert len(list(nbgpu.track(DataLoader(Stream(), batch_size=None)))) == 8
    assert (run.steps, run.samples) == (8, 64)


def test_fetches_on_another_thread_are_not_waiting():
    with nbgpu.watch(show=False) as run:
        thread = threading.Thread(target=list, args=[loader_of()])
        thread.start()
        thread.join()
    assert (run.steps, run.data_wait, run.samples_per_second) == (0, None, None)
    assert "nbgpu.track()" in repr(run)


def test_an_iterator_that_began_before_the_watch_is_seen():
    batches = iter(loader_of())
    next(batches)
    with nbgpu.watch(show=False) as run:
        list(batches)
    assert (run.steps, run.samples) == (7, 56)


@pytest.mark.parametrize(
    "batch",
    [
        torch.zeros(5, 3),
        {"ids": torch.zeros(5, 9), "text": ["a"] * 5},
        (["a"] * 5, torch.zeros(5)),
        (tuple(torch.zeros(3, n, n) for n in range(1, 6)), ({},) * 5),
        ["one", "two", "three", "four", "five"],
    ],
)
def test_track_counts_the_samples_of_any_batch(batch):
    with nbgpu.watch(show=False) as run:
        tracked = nbgpu.track([batch] * 3)
        assert len(tracked) == 3
        assert all(each is batch for each in tracked)
    assert (run.steps, run.samples) == (3, 15)


def test_preloading_inside_a_watch_is_not_training():
    with nbgpu.watch(show=False) as run:
        for _ in nbgpu.preload(loader_of(60)):
            backward()
    assert (run.steps, run.samples) == (8, 60)
    assert run._read().one_off_seconds > 0


def test_loading_after_a_break_is_not_part_of_the_last_step():
    slow = loader_of(8, on_read=lambda: time.sleep(0.01))
    with nbgpu.watch(show=False) as run:
        next(iter(loader_of()))
        nbgpu.preload(slow)
    recording = run._read()
    assert recording.training.step <= recording.seconds - recording.one_off_seconds
    assert not [site for site in recording.sites if "sleep" in (site.source or "")]


class SlowToCount(Rows):
    def __len__(self):
        burn(0.02)
        return super().__len__()


@pytest.mark.parametrize("fix", ["preload", "cache", "prefetch", "echo", "tune", "speed_up"])
def test_no_line_is_charged_with_applying_a_fix(fix):
    loader = DataLoader(SlowToCount(8, None), 4)
    options = {"echo": {"passes": 2}, "tune": {"seconds": 1}}.get(fix, {})
    with nbgpu.watch(show=False) as run:
        next(iter(loader_of()))
        getattr(nbgpu, fix)(loader, **options)
    assert not [site for site in run._read().sites if "thread_time" in (site.source or "")]


def test_no_line_is_charged_with_loading_a_dataset(tmp_path):
    class SlowPath:
        def __fspath__(self):
            burn(0.05)
            return str(tmp_path / "rows.csv")

    (tmp_path / "rows.csv").write_text("x,label\n0.5,0\n1.5,1\n")
    with nbgpu.watch(show=False) as run:
        next(iter(loader_of()))
        nbgpu.load(SlowPath())
    assert not [site for site in run._read().sites if "thread_time" in (site.source or "")]


def test_echoed_samples_are_reported_beside_fresh_ones():
    with nbgpu.watch(show=False) as run:
        list(nbgpu.echo(nbgpu.prefetch(loader_of()), passes=4))
    assert (run.steps, run.samples) == (32, 256)
    assert run.summary()["fresh_samples_per_second"] == pytest.approx(run.samples_per_second / 4)
    assert "fresh)" in repr(run)


def test_nested_watches_each_measure_their_own_part():
    with nbgpu.watch("outer", show=False) as outer:
        list(loader_of(16))
        with nbgpu.watch("inner", show=False) as inner:
            list(loader_of(24))
    assert (outer.steps, inner.steps) == (5, 3)
    assert nbgpu.runs == [inner, outer]


def test_watches_may_end_in_any_order():
    first, second = nbgpu.watch(show=False), nbgpu.watch(show=False)
    early, late = first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    list(loader_of())
    second.__exit__(None, None, None)
    assert (early.steps, late.steps) == (0, 8)


def test_a_trial_leaves_the_block_and_projects_the_epoch():
    loader = loader_of(8000, 8, lambda: time.sleep(0.002))
    with nbgpu.watch(show=False, seconds=0.6) as run:
        for _ in loader:
            try:  # noqa: SIM105
                backward()
            except Exception:
                pass
        pytest.fail("the trial did not stop the loop")
    assert 0 < run.steps < 1000
    assert "stopped after the trial" in repr(run)
    assert "an epoch" in repr(run)


def test_a_new_pass_for_every_step_keeps_the_recording_small():
    loader = loader_of(8)
    with nbgpu.watch(show=False) as run:
        for _ in range(1000):
            next(iter(loader))
            backward()
    assert run.steps == 1000
    assert len(run._read().spans) <= ledger.MAX_SPANS + ledger.MAX_OPEN_PASSES


def test_the_timeline_stays_small_and_keeps_its_means():
    line = timeline.Timeline()
    for tick in range(1, 20_001):
        line.add(Point(tick / 4, tick / 8, tick, tick, {"cpu": float(tick <= 5000)}))
    assert timeline.MAX_POINTS / 2 <= len(line.points) <= timeline.MAX_POINTS
    assert (line.points[-1].time, line.points[-1].samples) == (5000, 20_000)
    assert mean_level(line.points, "cpu") == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: nbgpu.watch(loader_of()), "name is text"),
        (lambda: nbgpu.watch(seconds=-1), "positive"),
        (lambda: nbgpu.watch(show="svg"), "'picture'"),
        (lambda: nbgpu.track(3), "for batch in"),
    ],
)
def test_bad_arguments_name_the_way_out(call, words):
    with pytest.raises(nbgpu.NbgpuError, match=words):
        call()


@pytest.mark.parametrize("kind", ["subclass", "mixin", "fastai"])
def test_a_loader_class_defined_during_the_watch_has_its_own_work_counted(kind):
    from fastai.data.core import TfmdDL

    clock = Clock()
    base = TfmdDL if kind == "fastai" else DataLoader
    list(base(range(8), batch_size=2))  # so that nothing is imported later

    def slowly(self):
        for batch in base.__iter__(self):
            clock.sleep(3)
            yield batch

    with recorded(clock=clock) as outer, recorded(clock=clock) as inner:
        if kind == "mixin":
            cls = type("Late", (type("Mixin", (), {"__iter__": slowly}), base), {})
        else:
            cls = type("Late", (base,), {"__iter__": slowly})
        for _ in cls(range(8), batch_size=2):
            clock.sleep(1)
    for (recording,) in (outer, inner):
        assert (recording.training.wait, recording.training.step) == (12, 4)
    assert cls.__iter__ is slowly


@pytest.mark.parametrize(
    ("served", "options", "share"),
    [
        (lambda pixels: pixels / 255, {}, 0.25),
        (lambda pixels: (pixels / 255 - 0.45) / 0.22, {}, 0.25),
        (lambda pixels: pixels + torch.rand(pixels.shape), {}, None),
        (lambda pixels: pixels, {}, None),
        (lambda pixels: (pixels / 255).to("meta"), {}, None),
        (lambda pixels: pixels / 255, {"collate_fn": torch.stack}, None),
    ],
    ids=["scaled", "normalized", "noisy", "bytes", "on a device", "collate_fn"],
)
def test_a_batch_shows_whether_preload_would_keep_it_as_bytes(served, options, share):
    images = served(torch.randint(256, (16, 3, 48, 48), dtype=torch.uint8))
    with recorded() as result:
        list(DataLoader(images, 8, **options))
    assert result[0].loaders[0].compact_share == share


def test_subclassing_a_loader_works_as_usual_during_a_watch():
    seen = []

    class Registered:
        def __init_subclass__(cls, key):
            seen.append((cls.__name__, key))

    with recorded():

        class Late(DataLoader[int], Registered, key="mine"):
            pass

    assert seen == [("Late", "mine")]
