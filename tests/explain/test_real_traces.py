"""The rules on profiler traces from real V100s and H100s."""

import gzip
import json
import math

import pytest

from nbgpu._explain import explain
from nbgpu._record.recording import Tally
from tests.explain.recordings import recording, site, t4


class Trace:
    """A Chrome-format trace from torch's profiler, from its first step on. Times are seconds."""

    def __init__(self, path):
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        self.events = [event for event in events if event.get("ph") == "X"]
        self.steps = self.spans("ProfilerStep", "Operator", "user_annotation")
        self.kernels = self.spans("", "Kernel", "kernel")
        self.start = self.steps[0][0]
        self.end = max(end for _, end in self.steps + self.kernels)

    def select(self, name, *categories):
        return [e for e in self.events if name in e["name"] and e.get("cat") in categories]

    def spans(self, name, *categories):
        events = self.select(name, *categories)
        return sorted((e["ts"] / 1e6, (e["ts"] + e["dur"]) / 1e6) for e in events)

    def busy(self, start, end):
        """For how much of a span any kernel ran, which is what NVML counts."""
        total = 0
        for begun, ended in self.kernels:
            total += max(0, min(ended, end) - max(begun, start))
            start = max(start, ended)
        return total

    def in_runtime(self, call):
        spans = self.spans(call, "Runtime", "cuda_runtime")
        return sum(end - start for start, end in spans if start < self.end)


def recording_of(trace, capability):
    """What a watch would have recorded, had the traced steps gone on for a hundred seconds."""
    scale = 100 / (trace.end - trace.start)
    steps = math.ceil(scale * len(trace.steps))
    fetches = trace.spans("enumerate(DataLoader)", "Operator")
    fetch = scale * sum(end - start for start, end in fetches)
    wait = fetch - scale * sum(trace.busy(*span) for span in fetches)
    uploads = trace.select("Memcpy HtoD", "Memcpy", "gpu_memcpy")
    copy = scale * trace.in_runtime("cudaMemcpyAsync") if uploads else 0
    sync = scale * trace.in_runtime("Synchronize")
    workers = 4 if trace.select("_MultiProcessingDataLoaderIter", "Operator") else 0
    return recording(
        site("worker_wait", blocked=fetch) if workers else site("item", cpu=fetch),
        site("copy", cpu=copy),
        site("sync", cpu=sync),
        site("model", cpu=100 - fetch - copy - sync),
        gpus=[t4(scale * trace.busy(trace.start, trace.end) / 100, capability=capability)],
        loader={
            "workers": workers,
            "sample_bytes": scale * sum(event["args"]["bytes"] for event in uploads) / steps,
            "training": Tally(1, steps, steps, wait=wait, fetch=fetch, step=100 - fetch),
        },
    )


@pytest.mark.parametrize(
    ("name", "busy", "fetching", "causes"),
    [
        ("v100-resnet50-starved", 0.57, 0.39, ["item_compute"]),
        ("v100-resnet50-fed", 0.73, 0.01, ["small_steps"]),
        ("v100-tiny-step", 0.0, 0.05, ["small_steps"]),
        ("v100-fp32-busy", 0.98, 0.0, ["compute_bound"]),
        ("h100-bert-small-inference", 0.07, 0.0, ["small_steps"]),
        ("h100-qwen-inference", 0.92, 0.0, ["compute_bound"]),
    ],
)
def test_the_verdict_agrees_with_the_trace(real_data, name, busy, fetching, causes):
    trace = Trace(real_data / "gpu-traces" / f"{name}.json.gz")
    run = recording_of(trace, capability=7.0 if name.startswith("v100") else 9.0)
    measured = run.gpu_utilization, run.training.fetch / run.seconds
    assert measured == pytest.approx((busy, fetching), abs=0.04)
    assert [finding.cause for finding in explain(run)] == causes
