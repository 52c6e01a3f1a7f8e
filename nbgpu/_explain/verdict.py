"""Runs every rule, and ranks what they find."""

from nbgpu._explain import (
    data_rules,
    loaderless_rules,
    loop_rules,
    machine_rules,
    obstacle_rules,
    out_of_memory_rules,
    padding_rules,
    precision_rules,
    rank_rules,
    thresholds,
    validation_rules,
)
from nbgpu._explain.costs import Costs
from nbgpu._explain.finding import Finding
from nbgpu._explain.health import judge_health
from nbgpu._explain.setup_rules import OneOff, with_setup
from nbgpu._record.recording import Recording

RULES = (
    obstacle_rules.obstacles,
    loaderless_rules.made_in_loop,
    data_rules.slow_loaders,
    data_rules.repeated_stream,
    loop_rules.loop_overhead,
    loop_rules.host_sync,
    loop_rules.other_programs,
    loop_rules.debug_mode,
    validation_rules.validation,
    loop_rules.too_many_threads,
    padding_rules.padding,
    precision_rules.emulated_bf16,
    rank_rules.held_up,
    machine_rules.not_on_gpu,
    machine_rules.small_steps,
    machine_rules.throttled,
    machine_rules.memory_pressure,
)
# A run that died is not healthy, and has no room for the larger batch that would fill its GPU.
_MOOT_WITHOUT_MEMORY = ("compute_bound", "unknown", "small_steps")


def explain(recording: Recording) -> list[Finding]:
    """The findings: what ended the run, if memory did, and then the causes of its time."""
    ranks = recording.ranks
    findings = rank_rules.across_ranks(ranks, _about_time) if ranks else _about_time(recording)
    if fatal := list(out_of_memory_rules.out_of_memory(recording)):
        return [*fatal, *(each for each in findings if each.cause not in _MOOT_WITHOUT_MEMORY)]
    return findings


def _about_time(recording: Recording) -> list[Finding]:
    one_off = OneOff(recording)
    return with_setup(one_off, _about_loop(one_off))


def _about_loop(one_off: OneOff) -> list[Finding]:
    """The causes of the loop's time, the largest first; none if it is too short to judge."""
    recording = one_off.loop_alone()
    is_enough = (
        recording.training.batches >= thresholds.MIN_STEPS
        or recording.training.wait >= thresholds.LONG_WAIT
        or (recording.loaders and one_off.loop_seconds >= thresholds.LONG_SECONDS)
    )
    if not is_enough or recording.working_seconds < thresholds.MIN_SECONDS:
        return []
    costs = Costs(recording)
    findings = [finding for rule in RULES for finding in rule(costs)]
    findings = sorted(findings, key=lambda each: -each.share) or [judge_health(costs, one_off)]
    return [*findings, *machine_rules.idle_second_gpu(costs, findings)]
