"""What the adapters for torch's loaders and for other iterables share."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch.utils.data import BatchSampler, default_collate

from nbgpu._adapters.torch_source import restack
from nbgpu._engine.view import Feed, LoaderView
from nbgpu._errors import NbgpuError
from nbgpu._machine.uploads import to_device
from nbgpu._stores.base import Batch, BatchTransform


class ServesAsTorch(LoaderView):
    """A view that moves batches to its feed's device, and then runs the `batch_transform`s."""

    def to_device(self, batch: Batch) -> Batch:
        return batch if self.device is None else to_device(batch, self.device)

    def transform(self, batch: Batch) -> Batch:
        for step in self._batch_transforms:
            batch = step(batch)
        return batch

    @cached_property
    def _batch_transforms(self) -> list[BatchTransform]:
        owners = (owner for owner in (self.feed.store, self.feed) if owner is not None)
        return [owner.batch_transform for owner in owners if owner.batch_transform is not None]

    def _study(self, loader: Any) -> None:
        batches = getattr(loader, "batch_sampler", False)
        collate = getattr(loader, "collate_fn", default_collate)
        self.may_regroup = batches is False or type(batches) is BatchSampler
        if collate in (default_collate, restack) and batches is not None:
            self.stack = collate


def fixed_repr(feed: Feed, text: str) -> str:
    """`text`, within what `echo` and `prefetch` add to it."""
    text = f"<echoing {feed.passes} times from {text}>" if feed.passes else text
    return f"<prefetching to {feed.device} from {text}>" if feed.prefetch else text


def sampling_parts(loader: object) -> Iterator[object]:
    """The samplers' generators and code, without the dataset that they refer to."""
    for sampler in (getattr(loader, name, None) for name in ("sampler", "batch_sampler")):
        yield getattr(type(sampler), "__iter__", None)
        yield from getattr(sampler, "__dict__", {}).values()


def own_iter_refusal(kind: type) -> NbgpuError:
    """The error for a loader whose `__iter__` would not read from kept items."""
    return NbgpuError(
        f"{kind.__name__} has an __iter__ of its own, which would be lost. Pass its dataset "
        "instead, and build the loader on the result."
    )
