"""Running the first steps of the pipelines that a fixed part has put off."""

from nbgpu._batches import flatten, unflatten
from nbgpu._items import pipelines
from nbgpu._items.source import Item
from nbgpu._items.split.deferring import Deferred
from nbgpu._items.split.stages import Stage, Steps, Traced, replay


def advanced(fixed: Item, cut: int) -> Item:
    """The fixed part with the steps before `cut` done. Each pipeline keeps at least its last."""
    leaves, structure = flatten(fixed)
    before, after = {}, {}
    for place, leaf in enumerate(leaves):
        if not (isinstance(leaf, Deferred) and pipelines.is_pipeline(pipeline := leaf.pipeline)):
            continue
        steps = pipelines.steps(pipeline)
        if (stop := min(cut, len(steps) - 1)) > leaf.start:
            key = "image" if pipelines.takes_keywords(pipeline) else 0
            first = Steps(pipelines.with_steps(pipeline, steps[:stop]), leaf.start)
            number, key = leaf.stages[0][:2] if isinstance(leaf, Traced) else (place, key)
            before[place], after[place] = [Stage(number, key, first)], (leaf, stop)
            leaves[place] = leaf.value
    replay(before, leaves)
    for place, (leaf, stop) in after.items():
        if isinstance(leaf, Traced):
            rest = leaf.stages[0]._replace(action=Steps(leaf.pipeline, stop))
            leaves[place] = Traced(leaves[place], (rest, *leaf.stages[1:]))
        else:
            leaves[place] = Deferred(leaf.pipeline, stop, leaves[place])
    return unflatten(structure, iter(leaves))
