"""Rules for time lost between fetches."""

from collections.abc import Iterator
from dataclasses import replace

from nbgpu._explain import known_mistakes, thresholds
from nbgpu._explain.costs import Costs
from nbgpu._explain.finding import Finding, culprit_among, pin
from nbgpu._explain.growth import find_growth, growth_finding
from nbgpu._record.lines import stages
from nbgpu._record.recording import OUTSIDE, seconds_in
from nbgpu._units import format_seconds, plural

_OVERHEADS = {
    stages.CHECKPOINT: ("saves checkpoints", "Save once an epoch, or every few minutes."),
    stages.LOGGING: ("logs and draws", "Log every 50 steps or so."),
    stages.CLEANUP: (
        "collects garbage",
        "Remove gc.collect() and empty_cache() from the loop: torch reuses freed memory itself.",
    ),
}
_OTHER_OVERHEAD = (
    "does work on the CPU that is not the model's",
    "Do it less often, do it with tensor operations, or move it out of the loop.",
)
_LESS_OFTEN = "Do it every few epochs, or every few minutes."


def loop_overhead(costs: Costs) -> Iterator[Finding]:
    """Finds host work in the loop, and a line that takes longer at each step."""
    findings = list(_host_work(costs))
    if (growth := find_growth(costs)) and growth.culprit:
        growing = growth_finding(costs, growth, growth.culprit)
        same = [each for each in findings if (each.file, each.line) == (growing.file, growing.line)]
        yield replace(growing, share=max(each.share for each in (growing, *same)))
        findings = [] if same else findings
    yield from findings


def _host_work(costs: Costs) -> Iterator[Finding]:
    lost = costs.losses
    seconds = lost.overhead + lost.between_passes
    if not costs.matters(seconds):
        return
    if lost.between_passes > lost.overhead:
        culprit, message = None, "The GPU stands idle between passes over the data."
        cost, advice = _per_pass(costs, seconds), "Do less between epochs, or do it less often."
    else:
        sites = costs.overhead_sites
        stage = max((site.stage for site in sites), key=lambda stage: seconds_in(sites, stage))
        culprit = culprit_among(sites)
        known = known_mistakes.about_overhead(culprit.site) if culprit else None
        does, advice = known or _OVERHEADS.get(stage, _OTHER_OVERHEAD)
        message, cost = f"The model waits while the loop {does}.", _per_step(costs, seconds)
        if culprit and culprit.site.phase == OUTSIDE:
            message, cost = f"Between epochs, the loop {does}.", _per_pass(costs, seconds)
            advice = _LESS_OFTEN if stage in (stages.CHECKPOINT, stages.LOGGING) else advice
    finding = Finding("loop_overhead", costs.share(seconds), message, f"It costs {cost}.")
    yield pin(replace(finding, advice=f"{advice} Training stays the same."), culprit)


def host_sync(costs: Costs) -> Iterator[Finding]:
    seconds = costs.losses.host_sync
    if costs.matters(seconds):
        sites = [site for site in costs.loop_sites if site.stage in (stages.SYNC, stages.COPY)]
        culprit = culprit_among(sites)
        does, advice = known_mistakes.about_sync(culprit.site if culprit else None)
        finding = Finding(
            "host_sync",
            costs.share(seconds),
            f"{does} leaves the GPU with no work in its queue.",
            f"The GPU then idles for {_per_step(costs, seconds)}.",
            advice=f"{advice} Training stays the same.",
        )
        yield pin(finding, culprit)


def other_programs(costs: Costs) -> Iterator[Finding]:
    seconds = costs.losses.other_programs
    if costs.matters(seconds):
        yield Finding(
            "oversubscribed",
            costs.share(seconds),
            "The GPU idles while other work keeps the training loop off the CPU.",
            f"The loop waits {_per_step(costs, seconds)} for one of the "
            f"{plural(costs.recording.machine.cores, 'core')}.",
            advice="Stop other notebooks, processes or threads that keep the cores busy. The top "
            "command lists them. Training stays the same.",
        )


def debug_mode(costs: Costs) -> Iterator[Finding]:
    modes, lost = costs.recording.debug_modes, costs.losses
    # Only the recording of stacks can be seen; checking each gradient for NaN comes on top.
    if "anomaly detection" in modes and costs.matters(lost.anomaly_detection, thresholds.MENTION):
        # A block or a trainer would turn it on again, whatever is run before.
        is_global = "anomaly detection left on" in modes
        yield Finding(
            "debug_mode",
            costs.share(lost.anomaly_detection),
            "Anomaly detection is on.",
            "It records a stack trace for every operation.",
            fix="import torch\ntorch.autograd.set_detect_anomaly(False)" if is_global else None,
            advice="Remove what turns it on: set_detect_anomaly(True), a detect_anomaly() block, "
            "or a trainer's detect_anomaly=True. Training stays the same.",
        )
    # With no queue, the GPU idles through all of the host's work.
    unqueued = lost.overhead + lost.host_sync + lost.small_steps
    if "blocking launches" in modes and costs.matters(unqueued, thresholds.MENTION):
        yield Finding(
            "debug_mode",
            costs.share(unqueued),
            "CUDA_LAUNCH_BLOCKING=1 makes Python wait for every GPU operation.",
            advice="Unset that variable and restart the kernel. Training stays the same.",
        )


def too_many_threads(costs: Costs) -> Iterator[Finding]:
    recording, cores = costs.recording, costs.recording.machine.cores
    if not recording.on_cuda and recording.torch_threads > thresholds.WORKERS_PER_CORE * cores:
        # An upper bound: the share of the steps for which a thread has no core.
        seconds = recording.training.step * (1 - cores / recording.torch_threads)
        if costs.weight(seconds) >= thresholds.MATTERS:
            yield Finding(
                "oversubscribed",
                costs.share(seconds),
                f"{recording.torch_threads} torch threads compete for {plural(cores, 'core')}.",
                fix=f"import torch\ntorch.set_num_threads({cores})",
                advice="Use one thread per core. Training stays the same, up to rounding.",
            )


def _per_pass(costs: Costs, seconds: float) -> str:
    return f"{format_seconds(seconds / max(1, costs.recording.training.passes))} a pass"


def _per_step(costs: Costs, seconds: float) -> str:
    return f"{format_seconds(seconds / max(1, costs.recording.training.batches))} a step"
