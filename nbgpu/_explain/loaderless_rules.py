"""The rule for a loop that makes its own batches, with no loader."""

import re
from collections.abc import Iterator

from nbgpu._explain.costs import Costs
from nbgpu._explain.finding import Finding, culprit_among, pin
from nbgpu._record.lines import stages
from nbgpu._record.lines.flow import STEPS_AN_ENVIRONMENT
from nbgpu._record.recording import Site
from nbgpu._units import format_seconds

_ARRAY_LIBRARIES = {"torch", "numpy", "random", "collections", "copy"}
# A pattern of the slow line, and a quicker way to write it.
_QUICKER = {
    r"^pandas\.core": "pandas is slow at this: take the columns out with .to_numpy() once, before "
    "the loop, and index those arrays.",
    r"replace\s*=\s*False|permutation|randperm": "This shuffles every row just to pick a few: use "
    "np.random.default_rng().choice, or shuffle once an epoch and take slices.",
    r"\b(tensor|Tensor|[a-z]+Tensor|array|[vh]?stack|cat)\(": "Keep the data in one tensor, on the "
    "model's device, and take each batch with one index: data[rows].",
    r"^[^(]*\]$": "Keep the data on the model's device and shuffle it once an epoch. Then take "
    "each batch as a slice, such as data[i : i + size], which copies nothing.",
}


def made_in_loop(costs: Costs) -> Iterator[Finding]:
    """Finds the work by which a loop with no loader makes its own batches, and copies them."""
    steps = max(1, costs.recording.training.batches)
    if costs.making and costs.matters(costs.making):
        culprit = culprit_among(costs.making_sites)
        site = culprit.site if culprit else costs.making_sites[0]
        cause, message, advice = _about_making(site)
        evidence = f"It costs {format_seconds(costs.making / steps)} a step."
        yield pin(
            Finding(cause, costs.share(costs.making), message, evidence, advice=advice), culprit
        )
    copies = costs.losses.transfer
    if costs.recording.is_loaderless and copies and costs.matters(copies):
        finding = Finding(
            "transfer",
            costs.share(copies),
            "The GPU stands idle while each batch is copied to it.",
            f"It costs {format_seconds(copies / steps)} a step.",
            advice="If the data fits, move it to the GPU once and index it there. Otherwise copy "
            "with .pin_memory().to(device, non_blocking=True). Training stays the same.",
        )
        yield pin(finding, culprit_among([s for s in costs.loop_sites if s.stage == stages.COPY]))


def _about_making(site: Site) -> tuple[str, str, str]:
    """The cause, the message and the advice."""
    if STEPS_AN_ENVIRONMENT.search(site.made_by or ""):
        return (
            "item_compute",
            "The model waits while the environment takes its steps.",
            "Step several environments at once, as gymnasium's vector environments do, or make "
            "that line quicker. More environments change training.",
        )
    if {"queue", "threading", "multiprocessing", "concurrent"}.intersection(site.libraries):
        return (
            "item_io" if site.blocked > site.cpu else "item_compute",
            "The loop waits for the thread or process that makes its batches.",
            "nbgpu sees only the training thread. To see the slow line, watch a loop that makes "
            "its batches itself, or takes them from a DataLoader.",
        )
    in_a_loader = "move it into a Dataset and use a DataLoader with workers."
    if site.blocked > site.cpu:
        return (
            "item_io",
            "The loop fetches each batch itself, and waits for a disk or network.",
            f"Read the data into memory once, before the loop, or {in_a_loader}",
        )
    message = "The model waits while the loop makes each batch."
    words = f"{site.call} {site.source}"
    quicker = next((way for pattern, way in _QUICKER.items() if re.search(pattern, words)), None)
    is_gathering = quicker or _ARRAY_LIBRARIES.issuperset(site.libraries)
    advice = f"Do that work once, before the loop, or {in_a_loader}"
    return "batch_assembly" if is_gathering else "item_compute", message, quicker or advice
