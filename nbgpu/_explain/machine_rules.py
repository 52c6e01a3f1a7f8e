"""Rules for the GPU and for memory."""

from collections.abc import Iterator
from itertools import pairwise

from nbgpu._explain import thresholds
from nbgpu._explain.costs import Costs
from nbgpu._explain.finding import Finding
from nbgpu._explain.growth import find_growth
from nbgpu._explain.idle import warmup_seconds
from nbgpu._explain.step_advice import fuller_step
from nbgpu._machine.gpus import harmful
from nbgpu._record.lines import stages
from nbgpu._record.recording import Point, Recording, mean_level, seconds_in
from nbgpu._units import format_bytes, format_seconds

_IN_THE_STEP = ("compute_bound", "unknown", "padding", "emulated_bf16", "validation")


def not_on_gpu(costs: Costs) -> Iterator[Finding]:
    recording = costs.recording
    seconds = recording.training.step + recording.validation.step
    if recording.on_cuda or recording.on_other_gpu or costs.weight(seconds) < thresholds.MATTERS:
        return
    usable = [gpu for gpu in recording.gpus if gpu.visible and not gpu.problem]
    problems = [gpu for gpu in recording.gpus if gpu.problem]
    if usable:
        message = f"The model runs on the CPU, while a {usable[0].name} stands idle."
        advice = 'Move the model and each batch to it with .to("cuda").'
    elif problems:
        message = f"The {problems[0].name} cannot be used: {problems[0].problem}."
        advice = "Install a build of torch for this GPU, or choose another GPU."
    elif recording.gpus:
        message = "CUDA_VISIBLE_DEVICES hides every GPU from this process."
        advice = "Unset it and restart the kernel."
    elif recording.machine.host:
        message = f"This is a CPU runtime: {recording.machine.host} has attached no GPU."
        advice = "Choose a GPU in the notebook's settings, and run it again."
    else:
        return
    yield Finding("not_on_gpu", costs.share(seconds), message, advice=advice)


def idle_second_gpu(costs: Costs, findings: list[Finding]) -> Iterator[Finding]:
    """Finds a card that nobody uses, which helps only if the step is the limit. It ranks last."""
    recording, cause = costs.recording, findings[0].cause
    idle = [
        gpu
        for gpu in recording.gpus
        if gpu.visible
        and not (gpu.used or gpu.problem)
        and (gpu.utilization or 0) < thresholds.IDLE_GPU
        and (gpu.memory_peak or 0) <= thresholds.IDLE_MEMORY * (gpu.memory_total or 0)
    ]
    is_full = (recording.gpu_utilization or 0) >= thresholds.BUSY_GPU
    # Launching small kernels keeps a core busy, and a second job needs its own.
    is_launching = cause == "small_steps" and recording.saw_backward and recording.machine.cores > 1
    advice = (
        "Use nbgpu.map_gpus(function, items) to run a different fold, seed or setting on each GPU."
    )
    if is_full and recording.saw_backward is not False:
        advice += " For one model, DistributedDataParallel uses both, and changes training."
    if idle and recording.rank is None and (is_launching or (is_full and cause in _IN_THE_STEP)):
        yield Finding(
            "not_on_gpu",
            min(costs.share(recording.training.step) / 2, findings[-1].share),
            f"A second GPU is idle: GPU {idle[0].index}, a {idle[0].name}.",
            advice=advice,
        )


def small_steps(costs: Costs) -> Iterator[Finding]:
    recording, seconds = costs.recording, costs.losses.small_steps
    if "blocking launches" in recording.debug_modes:
        return
    if (growth := find_growth(costs)) and growth.culprit:
        seconds = max(0.0, seconds - growth.seconds)  # which has a finding of its own
    if not costs.matters(seconds, 1 - thresholds.BUSY_GPU):
        return
    cards = sum(gpu.used for gpu in recording.gpus)
    if cards > 1 and recording.rank is None:
        yield Finding(
            "small_steps",
            costs.share(seconds),
            f"The {cards} GPUs wait for each other, because one process drives them.",
            "nn.DataParallel copies the model and gathers the results at every step, and a model "
            "that is split over GPUs uses one at a time.",
            advice="If the model fits on one GPU, train on one, or use DistributedDataParallel, "
            "which gives each GPU its own process.",
        )
        return
    steps = recording.training
    step = max(0.0, steps.step - warmup_seconds(recording)) / max(1, steps.batches)
    evidence = f"A step takes {format_seconds(step)}"
    if seconds_in(costs.loop_sites, stages.MODEL) >= seconds / 2:
        evidence += ", mostly in Python, starting many small GPU operations"
    yield Finding(
        "small_steps",
        costs.share(seconds),
        "The GPU is under-filled, not starved: each step gives it too little to do.",
        f"{evidence}.",
        advice=fuller_step(recording),
    )


def throttled(costs: Costs) -> Iterator[Finding]:
    for gpu in costs.recording.gpus:
        reasons = harmful(gpu.throttle_reasons)
        if gpu.used and reasons and (gpu.throttled or 0) >= thresholds.THROTTLED:
            yield Finding(
                "throttled",
                (gpu.throttled or 0) * (gpu.utilization or 1),
                f"GPU {gpu.index} is slowed by {' and '.join(reasons)}.",
                f"Its clock was lowered for {gpu.throttled:.0%} of the time.",
                advice="Check its cooling and power supply; on a hosted notebook, restart to "
                "get another machine.",
            )


def memory_pressure(costs: Costs) -> Iterator[Finding]:
    """Finds swapping, stalls and leaks. The share is the time the kernel counts as stalled."""
    recording, points = costs.recording, costs.recording.points
    stalled = mean_level(points, "memory_stall") or 0.0
    swap, shm = _levels(points, "swap"), _levels(points, "shm")
    shm_total = recording.machine.shm_total or 0
    filling = any("cache" in note.fixes for note in recording.loaders) or recording.one_off_seconds
    if swap and max(swap) - swap[0] > thresholds.SWAP_GROWTH:
        message = f"The machine is swapping: {format_bytes(max(swap))} of swap is in use."
        advice = "Use fewer workers, and keep big lists as NumPy arrays, which workers share."
    elif stalled >= thresholds.MATTERS:
        message = f"RAM is running out: work waits for memory {stalled:.0%} of the time."
        advice = "Use fewer workers, and free what the notebook no longer needs."
    elif shm and max(shm) > thresholds.FULL_SHARED_MEMORY * shm_total > 0:
        message = f"Shared memory is nearly full ({format_bytes(shm_total)}): workers may crash."
        advice = "Use fewer workers or a lower prefetch_factor, or enlarge /dev/shm."
    elif not filling and (leak := _leak(recording)):
        message = leak
        advice = (
            "The loop keeps tensors from every step. Write total += loss.item(), and call "
            ".detach() on any tensor that goes into a list."
        )
    else:
        return
    yield Finding("memory_pressure", stalled, message, advice=f"{advice} Training stays the same.")


def _leak(recording: Recording) -> str | None:
    began = recording.lead_in_seconds or 0.0  # an earlier pass may gather features on purpose
    running = [point for point in recording.points if point.batches and point.time > began]
    if len(running) < 4 or running[-1].time - running[0].time < thresholds.GROWTH_SECONDS:
        return None
    for level, name in (("allocated", "GPU memory"), ("process", "RAM use")):
        if levels := _levels(running, level):
            parts = max(1, min(5, len(levels) - 1))
            marks = [levels[part * (len(levels) - 1) // parts] for part in range(parts + 1)]
            growth = marks[-1] - marks[0]
            steady = all(
                after - before > thresholds.STEADY_LEAK * growth
                for before, after in pairwise(marks)
            )
            if steady and growth > thresholds.STEADY_GROWTH:
                seconds = format_seconds(running[-1].time - running[0].time)
                return f"{name} keeps growing: by {format_bytes(growth)} in {seconds}."
    return None


def _levels(points: list[Point], name: str) -> list[float]:
    return [point.levels[name] for point in points if name in point.levels]
