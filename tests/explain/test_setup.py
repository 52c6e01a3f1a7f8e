"""One-off work: its kinds, and where it is ranked."""

import pytest

from nbgpu._explain import explain
from nbgpu._explain.breakdown import break_down
from nbgpu._record.recording import Tally
from nbgpu._run import Run
from nbgpu._run.saving import merge
from tests.explain.recordings import recording, site, t4

READ = "df = pd.read_csv(path)"


def before(seconds, source=READ, stage="host", **changes):
    return site(stage, seconds, source=source, loader=None, phase="setup", **changes)


def imports(seconds):
    return before(seconds, "import transformers", "startup", libraries=["importlib", "torch"])


def outside(seconds, source, visits, stage="host"):
    return site(stage, seconds, source=source, phase="outside", visits=visits)


def script(*sites, wait=0.0, passes=5, loader=(), **changes):
    """A loop of five seconds, and the `sites` around it."""
    tally = Tally(passes, 500, 5000, wait=wait, fetch=wait, step=5 - wait)
    loop = site("item", wait, libraries=["PIL"]), site("model", 5 - wait, phase="training")
    setup = sum(each.seconds for each in sites if each.phase == "setup")
    return recording(
        *loop,
        *sites,
        loader={"training": tally} | dict(loader),
        **{"setup_seconds": setup, "seconds": 5 + sum(each.seconds for each in sites)} | changes,
    )


def causes(run):
    return [finding.cause for finding in explain(run)]


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (script(before(60)), ["setup", "compute_bound"]),
        (script(before(60), wait=3), ["setup", "item_compute"]),
        (script(before(3), wait=2), ["item_compute", "setup"]),
        (script(before(1), imports(4)), ["compute_bound"]),
        (script(before(1), imports(10)), ["compute_bound", "setup"]),
        (script(imports(10), wait=2), ["item_compute", "setup"]),
        (script(before(20), outcome="trial", loader={"pass_batches": 10**5}), ["compute_bound"]),
        (script(before(20, stage="startup", libraries=["pandas"])), ["setup", "compute_bound"]),
    ],
)
def test_set_up_comes_first_only_if_it_is_avoidable_and_outweighs_the_loop(run, expected):
    assert causes(run) == expected


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (READ, "to_parquet"),
        ("df['n'] = df.apply(count, axis=1)", "whole columns"),
        ("ids = [tokenizer(text) for text in texts]", "many texts"),
        ("MNIST(root, download=True)", "folder that lasts"),
        ("x = features(rows)", "Do it once"),
    ],
)
def test_the_advice_fits_the_line(source, advice):
    top = explain(script(imports(9), before(30, source)))[0]
    assert (top.source, top.share) == (source, pytest.approx(30 / 44))
    assert advice in top.advice


def test_compiling():
    compiling = site("startup", 30, source="model(x)", phase="training", libraries=["torch"])
    run = script(compiling, loader={"training": Tally(5, 500, 5000, step=35)})
    top = explain(run)[0]
    assert (top.cause, top.source, "torch.compile" in top.advice) == ("setup", "model(x)", True)


@pytest.mark.parametrize(("passes", "built"), [(15, 5), (5, 5), (15, 1)])
def test_set_up_before_each_fold(passes, built):
    run = script(before(2), outside(8, READ, visits=4), passes=passes, loader={"built": built})
    top, loop = explain(run)
    assert (top.cause, top.source, loop.cause) == ("setup", READ, "compute_bound")
    assert "repeated 5 times" in top.message
    assert break_down(run).setup.seconds == pytest.approx(10)


@pytest.mark.parametrize(("passes", "built"), [(5, 1), (30, 30)])
def test_work_before_each_epoch_is_the_loops(passes, built):
    sites = before(10 / passes), outside(8, READ, visits=passes - 1)
    top = explain(script(*sites, passes=passes, loader={"built": built}))[0]
    assert (top.cause, top.source) == ("loop_overhead", READ)
    assert "a pass" in top.evidence


@pytest.mark.parametrize("gpus", [[], [t4(0.14)]])
def test_work_after_training_is_not_the_loops(gpus):
    top, loop = explain(script(outside(30, "TSNE().fit(x)", visits=1), gpus=gpus))
    assert (top.cause, top.source, loop.cause) == ("setup", "TSNE().fit(x)", "compute_bound")


def test_a_trial_cannot_show_that_work_between_epochs_happens_once():
    saving = outside(8, "torch.save(model, path)", visits=1, stage="checkpoint")
    assert causes(script(saving, passes=2, outcome="trial")) == ["loop_overhead"]


def test_a_pass_before_training_is_set_up_and_not_validation():
    early = Tally(1, 100, 1000, step=20)
    mean = site("model", 20, source="total += x.mean()", phase="setup")
    options = {"setup_seconds": 0, "lead_in_seconds": 20, "lead_in": early}
    top, loop = explain(script(mean, loader={"validation": early}, **options))
    assert (top.cause, top.source, loop.cause) == ("setup", mean.source, "compute_bound")


@pytest.mark.parametrize(
    ("work", "outcome", "expected"),
    [
        (before(100), "finished", ["setup"]),
        (imports(100), "finished", ["setup"]),
        (imports(100), "failed", []),
        (before(100, "model.generate(ids)", "model"), "finished", []),
    ],
)
def test_a_run_with_no_steps(work, outcome, expected):
    run = recording(work, loaders=[], outcome=outcome)
    assert causes(run) == expected
    assert ("nbgpu.track()" in repr(Run._of(run))) == (outcome == "finished")


def test_where_lines_cannot_be_sampled():
    run = script(setup_seconds=60, seconds=65)
    run.sites.clear()
    assert causes(run) == ["setup", "unknown"]


def test_a_straggler_is_named_after_the_set_up():
    ranks = [script(before(60), wait=wait, rank=int(wait), world_size=2) for wait in (0.0, 1.0)]
    ranks[1].loaders[0].training.fetch = ranks[1].loaders[0].training.wait = 4.0
    ranks[1].seconds += 3
    assert causes(merge(ranks, final=True)) == ["setup", "straggler"]


def test_features_that_are_gathered_before_training_are_no_leak():
    run = script(
        before(95), levels=lambda time: {"process": min(time, 95) * 1e8}, lead_in_seconds=95
    )
    assert causes(run) == ["setup", "compute_bound"]


def test_the_live_verdict_moves_on_from_the_set_up():
    assert "Still setting up" in repr(
        Run._of(recording(before(100), loaders=[], outcome="running"))
    )
    assert "Making items" in repr(Run._of(script(before(60), wait=3, outcome="running")))
