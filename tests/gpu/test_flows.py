"""Watch, read the verdict, fix, train again and compare: each framework, with each fix and pair."""

from types import SimpleNamespace

import pytest
import torch

import nbgpu
from tests.feed.helpers import write_pictures
from tests.gpu.flows import FIXES, Fastai, Lightning, Torch

pytestmark = pytest.mark.gpu

PAIRS = [
    ("preload", "prefetch"),
    ("preload", "tune"),
    ("cache", "tune"),
    ("cache", "prefetch"),
    ("cache", "echo"),
    ("cache_on_gpu", "prefetch"),
    ("tune", "prefetch"),
    ("tune", "echo"),
    ("echo", "prefetch"),
]


@pytest.fixture(scope="module", params=[Torch, Fastai, Lightning])
def plain(request, tmp_path_factory):
    """The job as it is, watched."""
    job, paths = request.param(), write_pictures(tmp_path_factory.mktemp("pictures"), 64)
    job.train(job.data(paths[:16]))  # so that imports and first calls are no part of the run
    notebook = {"nbgpu": nbgpu, "job": job, "data": job.data(paths)}
    cell = tmp_path_factory.mktemp("notebook") / "cell.py"
    cell.write_text("model = job.train(data)")
    with nbgpu.watch("before", show=False) as run:
        exec(compile(cell.read_text(), cell, "exec"), notebook)
    weights = notebook["model"].cpu().state_dict()
    return SimpleNamespace(job=job, paths=paths, run=run, weights=weights)


def test_the_verdict_names_the_read_and_its_fix_keeps_the_training(plain):
    (finding,) = (each for each in plain.run.findings if each.cause == "item_io")
    assert finding.source == "time.sleep(0.004)"
    assert "GPU memory" in finding.advice
    assert plain.run.gpu_utilization is not None
    names = {"nbgpu": nbgpu, "data": plain.job.data(plain.paths)}
    assert finding.fix == "data = nbgpu.preload(data)"
    exec(finding.fix, names)
    torch.testing.assert_close(plain.job.train(names["data"]).cpu().state_dict(), plain.weights)


@pytest.mark.parametrize("fixes", [*((fix,) for fix in FIXES), *PAIRS], ids="+".join)
def test_a_fixed_job_trains_as_it_promises(plain, fixes):
    data = plain.job.data(plain.paths)
    for fix in fixes:
        data = FIXES[fix](data)
    with nbgpu.watch("after", show=False) as run:
        weights = plain.job.train(data).cpu().state_dict()

    if any("echo" in fix for fix in fixes):
        assert run.samples == 2 * plain.run.samples
        assert all(tensor.isfinite().all() for tensor in weights.values())
    else:
        assert run.samples == plain.run.samples
        torch.testing.assert_close(weights, plain.weights)
    assert sum(gpu.used for gpu in run.gpus) == 1
    rows = repr(nbgpu.compare(plain.run, run)).splitlines()[-2:]
    assert [row.split()[0] for row in rows] == ["before", "after"]
