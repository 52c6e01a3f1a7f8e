"""Running the first steps of the pipelines that a fixed part has put off."""

from nbgpu._batches import flatten, unflatten
from nbgpu._items import pipelines
from nbgpu._items.source import Item
from nbgpu._items.split.deferring import Deferred
from nbgpu._items.split.stages import Steps, Traced, replay, stages_of


def advanced(fixed: Item, cut: int) -> Item:
    """The fixed part with the steps before `cut` done. Each pipeline keeps at least its last."""
    leaves, structure = flatten(fixed)
    before, after = {}, {}
    for place, leaf in enumerate(leaves):
        if not (isinstance(leaf, Deferred) and pipelines.is_pipeline(pipeline := leaf.pipeline)):
            continue
        steps, (first, *later) = pipelines.steps(pipeline), stages_of(leaf, place)
        if (stop := min(cut, len(steps) - 1)) > leaf.start:
            shortened = pipelines.with_steps(pipeline, steps[:stop])
            before[place] = [first._replace(action=Steps(shortened, leaf.start))]
            after[place] = leaf, (first._replace(action=Steps(pipeline, stop)), *later), stop
            leaves[place] = leaf.value
    replay(before, leaves)
    for place, (leaf, stages, stop) in after.items():
        value, is_traced = leaves[place], isinstance(leaf, Traced)
        leaves[place] = Traced(value, stages) if is_traced else Deferred(leaf.pipeline, stop, value)
    return unflatten(structure, iter(leaves))
