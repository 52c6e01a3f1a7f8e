"""What `compare` concludes, loading included."""

import os
from dataclasses import replace

import pytest

from nbgpu import NbgpuError, compare
from nbgpu._explain import Finding
from nbgpu._record.recording import LOADERLESS, Tally
from nbgpu._run import Run
from tests.explain.recordings import recording

PROMISE = Finding("item_io", 0.8, fix="dl = nbgpu.preload(dl)", speedup=4.0)


def run(name, seconds, steps=1000, findings=(), loader=(), **changes):
    """Epochs of 250 steps."""
    note = {"training": Tally(4, steps, 64 * steps), "pass_batches": 250} | dict(loader)
    measured = replace(recording(name=name, loader=note, **changes), seconds=seconds)
    return Run._of(measured, list(findings))


def lines(*runs):
    conclusion, *_, last = repr(compare(*runs)).splitlines()
    return conclusion, last.split()


@pytest.mark.parametrize(
    "after",
    [run("after", 50, one_off_seconds=30.0), run("after", 20, earlier_loading_seconds=30.0)],
    ids=["in the watch", "just before it"],
)
def test_loading_counts_towards_the_time_to_result(after):
    conclusion, row = lines(run("before", 100), after)
    assert conclusion == (
        "after is 5× as fast as before. "
        "Counting 30 s of loading, which paid back in epoch 2, it is 2× as fast."
    )
    assert row[1:7] == ["20", "s", "+", "30", "s", "loading"]
    assert row[-2:] == ["5×", "2×"]


def test_loading_that_has_not_paid_back_says_when_it_would():
    conclusion, row = lines(run("before", 100), run("after", 20, earlier_loading_seconds=110.0))
    assert conclusion.endswith("Its 110 s of loading has not paid back yet, and would in epoch 6.")
    assert row[-1] == "0.77×"
    stream = run("after", 20, earlier_loading_seconds=100.0, loader={"pass_batches": None})
    assert lines(run("before", 100), stream)[0].endswith("would after 1,250 steps.")


def test_the_noise_of_short_runs_is_no_change():
    assert lines(run("a", 1.2), run("b", 1))[0].startswith("No clear change: b had 1.20×")
    assert lines(run("a", 120), run("b", 100))[0] == "b is 1.20× as fast as a."


def test_a_saved_comparison_has_each_runs_name_date_and_report(tmp_path):
    comparison = compare(run("a", 9, started="2026-03-04T05:06:07+00:00"), run("b", 3))
    page = comparison.save(tmp_path / "both.html").read_text()
    assert all(words in page for words in ("3× as fast", "a, 2026-03-04 05:06 UTC", "a vs. b"))
    assert page.count("Waiting for data 0%") == 2
    with pytest.raises(NbgpuError, match=r"must end in \.html"):
        comparison.save(tmp_path / "both.json")


def test_loading_for_no_gain_never_pays_back():
    conclusion, _ = lines(run("before", 100), run("after", 100, earlier_loading_seconds=9.0))
    assert conclusion == "after is no faster than before. Its 9 s of loading will not pay back."


def test_a_kept_promise_shows_the_same_gain_whatever_the_loading_and_the_length():
    # 20 s of set-up, and a loop that falls from 80 s to 5 s for each thousand steps.
    before = run("before", 100, findings=[PROMISE], setup_seconds=20.0)
    fixed = {"loader": {"fixes": ["preload"]}, "setup_seconds": 20.0, "one_off_seconds": 7.0}
    assert lines(before, run("after", 32, **fixed))[1][-3:-1] == ["4×", "4×"]
    assert lines(before, run("after", 47, steps=4000, **fixed))[1][-3:-1] == ["8.5×", "8.5×"]


def test_the_prediction_for_a_cache_counts_the_epoch_that_fills_it():
    before = run("before", 100, findings=[replace(PROMISE, fix="dl = nbgpu.cache(dl)", speedup=5)])
    after = run("after", 25 + 3 * 5, loader={"fixes": ["cache"]})
    assert lines(before, after)[1][-2:] == ["2.5×", "2.5×"]


def test_loops_with_no_loader_are_compared_by_their_steps():
    before = run("before", 100, loader={"training": Tally(1, 1000, 0)})
    before._read().loaders[0].kind = LOADERLESS
    comparison = compare(before, run("after", 50))
    assert repr(comparison).startswith("after is 2× as fast as before.")
    assert "Steps/s" in repr(comparison)
    assert "Steps/s" in comparison._repr_html_()


def test_text_that_is_not_utf_8_can_be_shown_in_every_view(tmp_path):
    name = os.fsdecode(b"caf\xe9.py")
    finding = Finding("item_io", 1, name, name, name, 1, name, name, name)
    odd = run(name, 100, findings=[finding])
    for view in (odd, compare(odd, run("after", 50))):
        html = view._repr_html_()
        assert rb"caf\udce9.py" in repr(view).encode()
        assert rb"caf\udce9.py" in html.encode()
    assert odd.save(tmp_path / "run.html").stat().st_size
