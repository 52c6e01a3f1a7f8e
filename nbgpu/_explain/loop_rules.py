"""Rules for time lost between fetches."""

from collections.abc import Iterator

from nbgpu._explain import classics, thresholds
from nbgpu._explain.blame import culprit_among, pin
from nbgpu._explain.costs import Costs, seconds_in
from nbgpu._explain.finding import Finding
from nbgpu._record.lines import stages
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


def loop_overhead(costs: Costs) -> Iterator[Finding]:
    seconds = costs.loop["loop_overhead"]
    if costs.weight(seconds) >= thresholds.MATTERS:
        sites = costs.overhead_sites
        stage = max((site.stage for site in sites), key=lambda stage: seconds_in(sites, stage))
        culprit = culprit_among(sites)
        classic = classics.about_overhead(culprit.site) if culprit else None
        does, advice = classic or _OVERHEADS.get(stage, _OTHER_OVERHEAD)
        finding = Finding(
            "loop_overhead",
            costs.share(seconds),
            f"The model waits while the loop {does}.",
            f"It costs {_per_step(costs, seconds)}.",
            advice=f"{advice} Training stays the same.",
        )
        yield pin(finding, culprit)


def host_sync(costs: Costs) -> Iterator[Finding]:
    seconds = costs.loop["host_sync"]
    if costs.weight(seconds) >= thresholds.MATTERS:
        finding = Finding(
            "host_sync",
            costs.share(seconds),
            "Reading results back at every step empties the GPU's queue.",
            f"The GPU then idles for {_per_step(costs, seconds)}.",
            advice="Add up loss.detach() on the GPU, and call .item() or .cpu() once an epoch. "
            "Training stays the same.",
        )
        yield pin(finding, culprit_among([s for s in costs.loop_sites if s.stage == stages.SYNC]))


def debug_mode(costs: Costs) -> Iterator[Finding]:
    modes = costs.recording.debug_modes
    # Only the recording of stacks can be seen; checking each gradient for NaN comes on top.
    if (
        "anomaly detection" in modes
        and costs.weight(costs.loop["debug_mode"]) >= thresholds.MENTION
    ):
        # A block or a trainer would turn it on again, whatever is run before.
        is_global = "anomaly detection left on" in modes
        yield Finding(
            "debug_mode",
            costs.share(costs.loop["debug_mode"]),
            "Anomaly detection is on.",
            "It records a stack trace for every operation.",
            fix="import torch\ntorch.autograd.set_detect_anomaly(False)" if is_global else None,
            advice="Remove what turns it on: set_detect_anomaly(True), a detect_anomaly() block, "
            "or a trainer's detect_anomaly=True. Training stays the same.",
        )
    if "blocking launches" in modes and costs.weight(costs.gpu_idle or 0) >= thresholds.MENTION:
        yield Finding(
            "debug_mode",
            costs.share(costs.gpu_idle or 0),
            "CUDA_LAUNCH_BLOCKING=1 makes the host wait for every kernel.",
            advice="Remove that variable and restart the kernel. Training stays the same.",
        )


def validation(costs: Costs) -> Iterator[Finding]:
    tally = costs.recording.validation
    if costs.weight(tally.step) >= thresholds.VALIDATION:
        yield Finding(
            "validation",
            costs.share(tally.step),
            "Validation is taking over the run.",
            f"It ran on {tally.samples:,} samples, against "
            f"{costs.recording.training.samples:,} for training.",
            advice="Validate less often or on a fixed subset, under torch.inference_mode() and "
            "with a larger batch. The weights stay the same, unless a schedule reads the score.",
        )


def too_many_threads(costs: Costs) -> Iterator[Finding]:
    recording, cores = costs.recording, costs.recording.machine.cores
    if not recording.on_cuda and recording.torch_threads > thresholds.WORKERS_PER_CORE * cores:
        # An upper bound: the share of the steps for which a thread has no core.
        share = costs.share(recording.training.step * (1 - cores / recording.torch_threads))
        if share >= thresholds.MATTERS:
            yield Finding(
                "oversubscribed",
                share,
                f"{recording.torch_threads} torch threads compete for {plural(cores, 'core')}.",
                fix=f"import torch\ntorch.set_num_threads({cores})",
                advice="Use a thread per core. Training stays the same, up to rounding.",
            )


def _per_step(costs: Costs, seconds: float) -> str:
    return f"{format_seconds(seconds / max(1, costs.recording.training.batches))} a step"
