"""The verdict on a loop in which no rule finds a cause: healthy, given evidence, or unknown."""

from nbgpu._explain import thresholds
from nbgpu._explain.costs import Costs
from nbgpu._explain.finding import Finding, culprit_among, pin
from nbgpu._explain.growth import find_growth
from nbgpu._explain.setup_rules import OneOff
from nbgpu._explain.step_advice import faster_step
from nbgpu._record.lines import stages
from nbgpu._record.recording import Recording, seconds_in, total_seconds
from nbgpu._units import format_seconds

_PROFILE = "Profile a few steps with torch.profiler."


def judge_health(costs: Costs, one_off: OneOff) -> Finding:
    """A finding of `compute_bound`, or of `unknown` with the reason."""
    recording, time = costs.recording, one_off.time
    in_steps = time.step.seconds + time.validation.seconds
    if doubt := _doubt(costs, one_off, in_steps):
        return doubt
    if recording.is_loaderless:
        seen = f"The steps take {costs.share(in_steps):.0%} of the time."
    else:
        share = costs.data / max(1e-9, one_off.loop_seconds)
        seen = f"Loading data costs {share:.0%} of the loop's time."
    message, advice = "The model's own work is the limit.", faster_step(recording)
    return Finding("compute_bound", costs.share(in_steps), message, seen, advice=advice)


def _doubt(costs: Costs, one_off: OneOff, in_steps: float) -> Finding | None:
    """The evidence that is missing, or that speaks against the loop's health."""
    recording, time = costs.recording, one_off.time

    def unknown(seconds: float, what: str, seen: str, helps: str) -> Finding:
        return Finding(
            "unknown", costs.share(seconds), f"I cannot tell {what}.", seen, advice=helps
        )

    if growth := find_growth(costs):
        return unknown(
            growth.seconds,
            "why the steps keep getting slower",
            f"They went {growth}, with batches of the same size.",
            "Look for something that grows at each step, such as a state that is never detached. "
            "If the data is sorted by length, or layers are unfrozen on the way, all is well.",
        )
    if in_steps < thresholds.IN_STEPS * one_off.loop_seconds:
        outside = one_off.loop_seconds - in_steps
        finding = unknown(
            outside,
            "what holds this run back",
            f"The steps took {format_seconds(in_steps)}, and "
            f"{format_seconds(outside)} went elsewhere.",
            "If another loop runs between the passes, wrap what it iterates over in nbgpu.track().",
        )
        return pin(finding, culprit_among([s for s in time.rest.sites if s not in one_off.later]))
    if recording.gpu_utilization is not None:
        return None  # the rules report a GPU that idles, however small the cause
    seen = f"The steps take {costs.share(in_steps):.0%} of the time"
    if recording.on_cuda or recording.on_other_gpu:
        return unknown(
            in_steps,
            "whether the GPU is kept busy",
            f"{seen}, but its utilization could not be read.",
            "Double the batch size: if a step takes hardly longer, the GPU had too little to do. "
            f"{_other_monitor(recording)}",
        )
    sites = time.step.sites + time.validation.sites
    if not sites:
        return unknown(
            in_steps,
            "what the steps spend their time on",
            f"{seen}, but their lines could not be timed.",
            f"Timing lines needs Linux, the main thread and no debugger. {_PROFILE}",
        )
    in_model = seconds_in(sites, stages.MODEL, stages.COPY, stages.COLLECTIVE)
    if in_model >= thresholds.IN_MODEL * total_seconds(sites):
        return None
    finding = unknown(
        in_steps,
        "whether the time in the steps is the model's own work",
        f"{seen}, mostly outside torch.",
        "If it is, all is well. If not, do it less often, or move it out of the loop.",
    )
    return pin(finding, culprit_among([site for site in sites if site.stage != stages.MODEL]))


def _other_monitor(recording: Recording) -> str:
    if recording.on_cuda:
        return "torch.profiler shows the gaps between its kernels."
    return "Your system's own monitor shows how busy it is."
