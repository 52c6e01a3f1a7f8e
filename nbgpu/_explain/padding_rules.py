"""The rule for batches that are largely padding."""

import re
import statistics
from collections.abc import Iterator
from dataclasses import replace

from nbgpu._explain import thresholds
from nbgpu._explain.costs import Costs
from nbgpu._explain.feed_costs import FeedCosts
from nbgpu._explain.finding import Finding
from nbgpu._explain.idle import steady_seconds, warmup_seconds
from nbgpu._explain.step_advice import tuning
from nbgpu._record.lines import stages
from nbgpu._record.padding import IGNORED_LABEL, Padding, Trimming
from nbgpu._record.recording import seconds_in, total_seconds
from nbgpu._units import format_count
from nbgpu._user_code.edits import write_fix


def padding(costs: Costs) -> Iterator[Finding]:
    if "trim_padding" in (costs.recording.step.tuned or ()):  # it trims after we have looked
        return
    for feed in costs.feeds:
        found = feed.main.padding
        if not found or len(found.batches) < thresholds.PADDED_BATCHES:
            continue
        if found.code.skips_it or (found.has_lengths and not found.is_masked):
            continue
        batches = found.batches
        # A sampler that groups by length serves its most uneven batch first.
        real = statistics.median(each.mean / each.width for each in batches)
        trimmed = sum(each.longest for each in batches) / sum(each.width for each in batches)
        by_trimming, by_grouping = (_saved(costs, feed, found, kept) for kept in (trimmed, real))
        message = f"{1 - real:.0%} of each batch is padding, and the model computes on it too."
        code = found.code
        finding = Finding("padding", 0, message, file=code.file, line=code.line, source=code.source)
        if costs.weight(by_trimming) >= thresholds.MATTERS:
            yield _fixed_length(costs, feed, found, finding, by_trimming)
        elif costs.weight(by_grouping) >= thresholds.GROUPING:
            yield _mixed_lengths(costs, feed, found, finding, by_grouping)


def _saved(costs: Costs, feed: FeedCosts, found: Padding, kept: float) -> float:
    """The seconds that a loader's steps would save with this share of their positions."""
    recording, tally = costs.recording, feed.tally
    all_steps = recording.training.step + recording.validation.step
    own_share, warmup = tally.step / (all_steps or 1), warmup_seconds(recording)
    fixed_tokens = thresholds.READING_TOKENS + thresholds.UPDATING_TOKENS
    if recording.on_cuda:
        busy = (recording.gpu_utilization or 0) * (recording.seconds + thresholds.NVML_LAG)
        if busy < thresholds.FULL_STEPS * (all_steps - warmup):
            return 0.0
        steps = scaling = own_share * min(busy, steady_seconds(recording))
    else:
        steps = own_share * (all_steps - warmup)
        sites = [site for site in costs.loop_sites if site in feed.sites]
        passes = [site for site in sites if "optim" not in (site.call or "")]
        sampled = total_seconds(sites)
        scaling = steps * (seconds_in(passes, stages.MODEL) / sampled if sampled else 1)
        scaling = max(0.0, scaling - thresholds.LEAST_STEP * tally.batches)
        # Within a trainer's call the update cannot be told from the passes.
        if sites and not any(re.search("Trainer|Learner", site.call or "") for site in sites):
            fixed_tokens = thresholds.READING_TOKENS
    tokens = statistics.fmean(each.rows * each.width for each in found.batches)
    saved = scaling * tokens / (tokens + fixed_tokens) * (1 - kept**thresholds.LENGTH_POWER)
    # Workers take as long as before, so shorter steps may only wait for them.
    loading = total_seconds(feed.worker_sites) / max(1, feed.main.workers)
    return min(saved, max(0.0, steps + tally.wait - loading))


def _fixed_length(
    costs: Costs, feed: FeedCosts, found: Padding, finding: Finding, saved: float
) -> Finding:
    width, longest = (_mean(found, name) for name in ("width", "longest"))
    evidence = (
        f"Batches are padded to {width} positions. Their longest sequence has about {longest}, "
        f"and the average one {_mean(found, 'mean')}."
    )
    finding = _placed(replace(finding, share=costs.share(saved)), evidence)
    note, binding = feed.main, feed.main.binding
    # Workers that are already running keep the collate_fn that they have.
    can_wrap = note.kind == "torch" and not (note.own_iter or note.fixes or note.persistent)
    if not (found.trimming and found.code.masks_it and binding and can_wrap):
        how = (
            'tokenize without padding="max_length", and collate with DataCollatorWithPadding'
            if "max_length" in (found.code.source or "")
            else "keep the items unpadded, and call pad_sequence in a collate_fn"
        )
        advice = (
            f"Pad each batch only to its longest sequence: {how}. This changes training unless the "
            "model and the loss both ignore the padding."
        )
        if found.trimming and (offer := tuning(costs.recording)):
            advice += f" Or let nbgpu try trimming, and check the loss. {offer}"
        return replace(finding, advice=advice)
    code, edits = write_fix([(binding, "without_padding({})")], [], _helper(found.trimming))
    advice = (
        "Cut each batch to its longest sequence. The samples and their order stay the same, and "
        "so does the loss of a model that uses the mask, except that dropout gets different "
        "random numbers. Outputs for each token get shorter too."
    )
    finding = replace(finding, fix=code, advice=advice, _edits=edits)
    speedup = costs.seconds / (costs.seconds - saved)
    if costs.recording.on_cuda:  # the time that the host needs for a step is hidden by the queue
        gain = (
            f"Perhaps {format_count(speedup)}× faster, unless the shorter steps give the GPU too "
            "little to do."
        )
        return replace(finding, advice=f"{gain} {advice}")
    loop = steady_seconds(costs.recording)
    return replace(finding, speedup=speedup, _loop_speedup=loop / max(1e-9, loop - saved))


def _mixed_lengths(
    costs: Costs, feed: FeedCosts, found: Padding, finding: Finding, saved: float
) -> Finding:
    evidence = (
        f"The average sequence has {_mean(found, 'mean')} positions, and the longest in its batch "
        f"about {_mean(found, 'longest')}."
    )
    how = (
        "pass dl_type=SortedDL"
        if feed.main.kind == "fastai"
        else "give the loader a sampler such as transformers' LengthGroupedSampler"
    )
    advice = (
        "Put sequences of similar length in the same batch, and pad each batch to its longest: "
        f"{how}. This changes the order of the samples, so it changes training."
    )
    return _placed(replace(finding, share=costs.share(saved), advice=advice), evidence)


def _mean(found: Padding, name: str) -> str:
    return format_count(statistics.fmean(getattr(each, name) for each in found.batches))


def _placed(finding: Finding, evidence: str) -> Finding:
    where = f" The padding comes from {finding.file}, line {finding.line}:" if finding.line else ""
    return replace(finding, evidence=evidence + where)


def _helper(trimming: Trimming) -> str:
    """The source of a function that wraps a loader's `collate_fn`."""
    part = f"batch{trimming.within}"
    used = [f"{part}[{trimming.mask}].bool()"]
    used += [f"({part}[{key}] != {IGNORED_LABEL})" for key in trimming.labels]
    in_use = used[0] if len(used) == 1 else f"({' | '.join(used)})"
    return f"""\
def without_padding(loader):
    def trim(items, collate=loader.collate_fn):
        batch = {"list(collate(items))" if trimming.is_tuple else "collate(items)"}
        length = {in_use}.any(0).cumsum(0).argmax() + 1
        for key in [{", ".join(trimming.fields)}]:
            {part}[key] = {part}[key][:, :length].contiguous()
        return batch
    loader.collate_fn = trim
    return loader"""
