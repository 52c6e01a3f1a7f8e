"""The table that accounts for all of a run's time."""

import random
import re

import pytest

import nbgpu
from nbgpu._explain.breakdown import break_down
from nbgpu._record.recording import LOADERLESS, LoaderNote, Tally
from nbgpu._run import Run
from nbgpu._run.saving import merge
from nbgpu._show.time_table import describe_time
from tests.explain.recordings import recording, site, t4
from tests.release import FIXTURES
from tests.watch.parts import Clock, QueuedDevice, backward, burn, loader_of, recorded


def percents(run):
    return {row.label: row.percent for row in describe_time(run)}


def sources(run):
    return {row.label: [line.source for line in row.lines] for row in describe_time(run)}


def test_each_part_is_exact_under_an_injected_clock():
    clock = Clock()
    train, valid = (loader_of(n, 1, lambda: clock.sleep(0.5)) for n in (10, 4))
    with recorded(clock=clock) as result:
        next(iter(train))
        clock.sleep(30)
        for _ in range(2):
            for _ in train:
                backward()
                clock.sleep(2)
            clock.sleep(3)
            for _ in valid:
                clock.sleep(1)
        clock.sleep(1.5)
    assert [part.seconds for part in break_down(result[0]).parts] == [30, 0, 14.5, 0, 40, 8, 7.5]


def test_work_after_a_break_is_not_a_step():
    clock = Clock()
    with recorded(clock=clock) as result:
        for step, _ in enumerate(loader_of(64, 1), start=1):
            backward()
            clock.sleep(1)
            if step == 18:
                break
        clock.sleep(82)
    assert percents(result[0]) == {"Waiting for data": 0, "The step": 20, "The rest": 80}


def test_uneven_steps_on_two_loaders_at_once_are_all_steps():
    clock = Clock()
    with recorded(clock=clock) as result:
        for step, _ in enumerate(zip(loader_of(40, 1), loader_of(40, 1), strict=True)):
            backward()
            clock.sleep(20 if step % 10 == 9 else 1)
    assert percents(result[0])["The step"] == 100


def test_a_fetch_that_the_queue_hides_is_the_steps_time():
    clock = Clock()
    device = QueuedDevice(clock)
    with recorded(clock=clock, device=device) as result:
        for _ in loader_of(100, 1, lambda: clock.sleep(1)):
            backward()
            device.synchronize()
            device.launch(2)
    assert percents(result[0]) == {"Waiting for data": 1, "The step": 99}


@pytest.mark.parametrize(("gpus", "step"), [([t4(0.9)], 100), ([], 10)])
def test_waiting_for_the_queue_after_a_pass_is_the_steps_time(gpus, step):
    sites = site("model", 10, phase="training"), site("sync", 90, phase="outside")
    run = recording(*sites, gpus=gpus, loader={"training": Tally(1, 1000, 1000, step=10)})
    assert percents(run)["The step"] == step


def test_each_part_has_its_own_lines():
    train, valid = loader_of(12, 1, lambda: burn(0.03)), loader_of(4, 1)
    with nbgpu.watch(show=False) as run:
        sum(range(20_000_000))
        for _ in train:
            backward()
            sum(range(2_000_000))
        for _ in valid:
            sum(range(5_000_000))
        sum(range(20_000_001))
    first = {label: lines[0] for label, lines in sources(run._read()).items()}
    assert first == {
        "Set-up": "sum(range(20_000_000))",
        "Waiting for data": "while time.thread_time() < end:",
        "The step": "sum(range(2_000_000))",
        "Validation": "sum(range(5_000_000))",
        "The rest": "sum(range(20_000_001))",
    }


def test_the_percents_add_up_as_shown_and_agree_with_the_headline():
    draw = random.Random(0)
    for _ in range(300):
        setup, loading, wait, step, scoring, rest = (draw.random() ** 3 for _ in range(6))
        run = recording(
            loader={
                "training": Tally(1, 20, 20, wait=wait, fetch=wait, step=step),
                "validation": Tally(1, 5, 5, step=scoring),
            },
            setup_seconds=setup,
            one_off_seconds=loading,
            seconds=setup + loading + wait + step + scoring + rest,
        )
        text = repr(Run._of(run, []))
        shown = re.findall(r"s +(\d+)%", text[text.index("\nTime ") :])
        assert sum(map(int, shown)) == 100
        assert sum(break_down(run).shares().values()) + run.data_wait == pytest.approx(1)
        assert text.startswith(f"Waiting for data {percents(run)['Waiting for data']}% ")


def test_parts_that_overlap_never_exceed_the_run():
    run = recording(wait=70, one_off_seconds=50)  # loading again, inside a fetch
    assert percents(run) == {"nbgpu's loading": 30, "Waiting for data": 70, "The step": 0}


def test_compiling_in_a_step_is_set_up():
    compiling = site("startup", 40, source="model(x)", phase="training")
    run = recording(compiling, site("model", 60, source="loss.backward()", phase="training"))
    assert percents(run) == {"Set-up": 40, "Waiting for data": 0, "The step": 60}
    assert sources(run)["The step"] == ["loss.backward()"]


def test_the_lines_of_a_wait_are_the_workers():
    making = site("item", 150, source="decode(path)", in_worker=True)
    run = recording(site("worker_wait", blocked=80, call="get"), making, wait=80)
    (line,) = describe_time(run)[0].lines
    assert (line.source, line.seconds) == ("decode(path)", "80 s")


def test_ranks_give_their_mean():
    ranks = [recording(wait=wait, rank=rank, world_size=2) for rank, wait in enumerate((10, 70))]
    assert percents(merge(ranks, final=True)) == {"Waiting for data": 40, "The step": 60}


@pytest.mark.parametrize(("stage", "part"), [("host", "Set-up"), ("model", "The rest")])
def test_a_run_with_no_steps(stage, part):
    run = recording(site(stage, 100, source="work()", loader=None, phase="setup"), loaders=[])
    assert (percents(run), sources(run)) == ({part: 100}, {part: ["work()"]})


def test_a_loop_with_no_loader_shows_no_wait_and_no_samples():
    note = LoaderNote(LOADERLESS, training=Tally(1, 1000, step=100))
    run = Run._of(recording(site("model", 100), loaders=[note]))
    assert repr(run).startswith("10 steps/s")
    assert "Healthy" in repr(run)
    assert not re.search("wait|sample|loading", repr(run), re.IGNORECASE)
    assert [trace.name for trace in run.plot().data if trace.name.endswith(("/s", "wait"))] == [
        "steps/s"
    ]


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [([], {"Making batches": 40, "The step": 60}), ([t4(1.0)], {"The step": 100})],
)
def test_making_batches_in_the_loop_counts_unless_a_busy_gpu_hides_it(gpus, expected):
    note = LoaderNote(LOADERLESS, training=Tally(1, 1000, step=100))
    sites = site("batching", 40, phase="training"), site("model", 60, phase="training")
    assert percents(recording(*sites, loaders=[note], gpus=gpus)) == expected


def test_a_rollout_makes_batches_and_its_model_is_not_being_scored():
    between = (site(stage, 30, phase="outside", visits=9) for stage in ("batching", "model"))
    run = recording(site("model", 40, phase="training"), *between)
    run.loaders[0].training.step = 40
    expected = {"Waiting for data": 0, "Making batches": 30, "The step": 40, "The rest": 30}
    assert percents(run) == expected


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_run_of_the_last_release_has_a_table(name, tmp_path):
    run = nbgpu.load_run(FIXTURES / f"run-{name}.json")
    assert percents(run._read())["Waiting for data"] == round(100 * run.data_wait)
    assert sources(run._read())["Waiting for data"][0] == run.findings[0].source
    assert "The step" in run.save(tmp_path / "run.html").read_text()


def test_a_line_in_the_table_stays_text():
    source = '<img src=x onerror="alert(1)">\x1b[2J' + "a" * 500
    run = Run._of(recording(site("model", 100, source=source, file="<b>.py")))
    assert not re.search('<img src=x|onerror="|<b>.py', run._repr_html_())
    assert "\x1b" not in repr(run)
    assert max(map(len, repr(run).splitlines())) <= 120
