"""Finishing the fixed parts of a whole batch at once: their pipelines, and what follows those."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from PIL import Image

from nbgpu._augment import operations
from nbgpu._augment.declining import NotBatched
from nbgpu._augment.values import copy_of, described, kind_of, value_like
from nbgpu._batches import as_tensor, flatten, unflatten
from nbgpu._items.fingerprint import Fingerprint
from nbgpu._items.parts import package
from nbgpu._items.pipelines import takes_keywords
from nbgpu._items.replica import Replica
from nbgpu._items.rng import Generators
from nbgpu._items.source import Item
from nbgpu._items.split.deferring import Deferred
from nbgpu._items.split.stages import Stage, Steps, Traced, Values, identity, replay, stages_of
from nbgpu._machine.accelerator import is_cuda
from nbgpu._machine.host import usable_cores
from nbgpu._stores.batched.call import BatchedCall, is_mask, planes_in, planes_of
from nbgpu._stores.preload.table import Irregular

# Roughly what fetching, collating and handing over add to an item that is finished by itself.
_ITEM_SECONDS, _ITEM_SECONDS_PER_BYTE = 1e-4, 8e-10
_UNLIKE = "the items do not all go through the same pipeline, with the same kind of image"


class BatchedRest:
    """The rest of the reading of items whose fixed parts are like those in `sample`.

    Raises `NotBatched`. `sizes_differ` says that the images do, even if the sample's do not.
    """

    def __init__(self, sample: Sequence[Item], *, sizes_differ: bool = False) -> None:
        first = flatten(sample[0])[0]
        self._examples = {n: leaf for n, leaf in enumerate(first) if isinstance(leaf, Deferred)}
        self._take_examples()
        ensure_known_library(sample[0])
        if not self._examples:
            raise NotBatched(_UNLIKE)
        for place, example in self._examples.items():
            if not (kind_of(example.value) or is_mask(self._chains[place][0].key, example.value)):
                raise NotBatched(f"they get {described(example.value)}, not a grey or RGB image")
        try:
            planes = [flatten(self.inputs(item))[0] for item in sample]
        except Irregular:
            raise NotBatched(_UNLIKE) from None
        self._uneven = {
            place: sizes_differ or len({leaves[place].shape for leaves in planes}) > 1
            for place in self._examples
        }
        self._take_steps()

    def __getstate__(self) -> dict[str, object]:
        return {"_examples": self._examples, "_uneven": self._uneven}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The steps are found again, so that saved data depends on none of their classes."""
        vars(self).update(state)
        self._take_examples()
        self._take_steps()

    @property
    def is_cheap(self) -> bool:
        return all(call.augmentation.is_cheap for call in self._calls)

    @property
    def is_simple(self) -> bool:
        """Whether it is only torchvision's flips, crops and the like, on images of one size."""
        return self.is_cheap and not any(
            self._uneven[place] or isinstance(leaf, Traced) or takes_keywords(leaf.pipeline)
            for place, leaf in self._examples.items()
        )

    def sizes_differ(self, place: int) -> bool:
        """Whether this field has images that may differ in size."""
        return self._uneven.get(place, False)

    def inputs(self, fixed: Item) -> Item:
        """A fixed part, with each image and mask as a tensor of (C, H, W). Raises `Irregular`."""
        leaves, structure = flatten(fixed)
        sizes: dict[int, torch.Size] = {}
        for place, origin in self._origins.items():
            if place >= len(leaves) or _origin(leaves[place], place) != origin:
                raise Irregular
            leaves[place] = planes_of(leaves[place].value)
            size = leaves[place].shape[1:]
            if sizes.setdefault(self._chains[place][0].number, size) != size:
                raise Irregular  # a mask must have its image's size
        return unflatten(structure, iter(leaves))

    def finish(self, fields: list[Any]) -> list[Any]:
        """The fields of a batch, from those of its `inputs`, which it may write over."""
        replay(self._chains, fields, lambda stage, batches: self._batched[stage.number](batches))
        seen = set()
        for place, stages in self._chains.items():  # two fields may be made of one result
            field, root = fields[place].contiguous(), stages[0][:2]
            fields[place] = field.clone() if root in seen else field
            seen.add(root)
        return fields

    def finish_one(self, leaves: list[Any]) -> list[Any]:
        """One item, by the user's own steps, so it equals the original under equal seeds."""
        for place, example in self._examples.items():
            planes, device = leaves[place], leaves[place].device
            is_flat = isinstance(example.value, torch.Tensor) and example.value.ndim == 2
            leaves[place] = value_like(planes[0] if is_flat else planes, example.value)
        replay(self._chains, leaves)
        for place in self._examples:
            leaves[place] = as_tensor(leaves[place]).to(device)
        return leaves

    def follow_steps(self) -> bool:
        """Takes up a new `p`, `size` or the like. False if a step can no longer be batched."""
        if self._changes.quick():
            try:
                self._take_steps()
            except NotBatched:
                return False
        return True

    def ensure_quicker(self, device: torch.device, workers: int) -> None:
        """Raises `NotBatched` unless it beats the user's own steps, run in so many workers."""
        if self.is_cheap or is_cuda(device):
            return
        if device.type != "cpu":
            raise NotBatched(f"batched steps have not been tried on {device.type}")
        augmentations = [call.augmentation for call in self._calls]
        own = sum(each.own_seconds() for each in augmentations)
        nbytes = sum(each.nbytes for each in augmentations)
        handling = _ITEM_SECONDS + nbytes * _ITEM_SECONDS_PER_BYTE
        theirs = own / min(max(1, workers), usable_cores()) + handling
        if theirs < sum(call.seconds() for call in self._calls):
            raise NotBatched("that measures faster than whole batches on this CPU")

    def _take_examples(self) -> None:
        self._chains = {place: stages_of(leaf, place) for place, leaf in self._examples.items()}
        self._origins = {place: _origin(leaf, place) for place, leaf in self._examples.items()}

    def _take_steps(self) -> None:
        """Follows the examples through a copy of the user's steps, and watches the originals."""
        batched: dict[int, Callable[[Values], Values]] = {}
        calls: list[BatchedCall] = []
        stored = {stages[0][:2]: place for place, stages in self._chains.items()}

        def learn(stage: Stage, examples: Values) -> Values:
            if not isinstance(stage.action, Steps):
                equal = operations.batched(stage.action, examples[0])
                batched[stage.number] = lambda batches: {0: equal(batches[0])}
                return stage.action({0: copy_of(examples[0])})
            places = {key: stored.get((stage.number, key)) for key in examples}
            uneven = {place is not None and self._uneven[place] for place in places.values()}
            if len(uneven) > 1:
                raise NotBatched("their images and masks differ in size")
            calls.append(call := BatchedCall(stage.action, examples, sizes_differ=uneven.pop()))
            earlier = {key: examples[key] for key, place in places.items() if place is None}
            batched[stage.number] = partial(_call_on_results, call, earlier)
            return call.results

        values = [None] * (max(self._examples) + 1)
        for place, example in self._examples.items():
            values[place] = example.value
        with Generators(gpus=False).preserved():
            replay(Replica(self._chains).root, values, learn)
        self._batched, self._calls = batched, calls
        fingerprint = Fingerprint(hashing=False)
        for stage in (stage for stages in self._chains.values() for stage in stages):
            if isinstance(stage.action, Steps):
                fingerprint.add(stage.action.pipeline)
        self._changes = fingerprint.watched()


def is_fastais(fixed: Item) -> bool:
    """Whether fastai's item transforms are what is left to run."""
    waiting = (leaf for leaf in flatten(fixed)[0] if isinstance(leaf, Deferred))
    return any(package(leaf.pipeline) == "fasttransform" for leaf in waiting)


def ensure_known_library(fixed: Item) -> None:
    """Raises `NotBatched` if the steps that are left are of a library with none batched."""
    if is_fastais(fixed):
        raise NotBatched(
            "they are fastai's item transforms, and only its batch_tfms run on batches"
        )


def _call_on_results(call: BatchedCall, earlier: Values, batches: Values) -> Values:
    """Calls with copies of those in `earlier`: results, which another field may need too."""
    return call(batches | {key: planes_in(batches[key], e).clone() for key, e in earlier.items()})


def _origin(leaf: Any, place: int) -> tuple[object, ...] | None:
    if not isinstance(leaf, Deferred):
        return None
    value = leaf.value
    layout = value.mode if isinstance(value, Image.Image) else getattr(value, "ndim", None)
    return identity(stages_of(leaf, place)), kind_of(value) or type(value), layout
