"""`nbgpu.prefetch`."""

import warnings
from dataclasses import replace
from typing import cast

from nbgpu._adapters.registry import Loaders, view_of
from nbgpu._augment.declining import refusal, remark
from nbgpu._engine.augment_plan import AugmentPlan
from nbgpu._engine.view import LoaderView
from nbgpu._errors import NbgpuWarning
from nbgpu._fixes.arguments import Batches, check_batch_augment, check_batch_transform
from nbgpu._machine.devices import DeviceLike, resolve_device
from nbgpu._marks import IGNORED, marked
from nbgpu._stores.base import BatchTransform
from nbgpu._stores.preload.store import Preloaded


@marked(IGNORED)
def prefetch(
    loader: Batches,
    *,
    device: DeviceLike = None,
    batch_transform: BatchTransform | None = None,
    batch_augment: bool | None = False,
) -> Batches:
    """Fetches the next batches and copies them to the device while the model works on this one.

    The batches and the random draws are the same as without it, unless `batch_augment` is given.

    Args:
        loader: A loader, a group of loaders, or any other iterable of batches.
        device: Where batches are served. By default a usable CUDA device, else the CPU.
        batch_transform: Called with each batch on the device; what it returns is served.
        batch_augment: With True, the end of the dataset's pipeline runs on the device, on whole
            batches, with other draws. With None it does if it can, and on a CPU if that measures
            faster. In a group, this is for the training loader.

    Returns:
        The same kind of thing for a loader or a group of them, and else an iterable.

    Raises:
        NbgpuError: `batch_augment` is True, and no step can be batched.
    """
    check_batch_augment(batch_augment)
    check_batch_transform(batch_transform)
    loaders, fixed = Loaders.checked(loader, "prefetch"), list[object]()
    place = resolve_device(loaders.device if device is None else device)
    for view in loaders.views:
        # A cell that is run again replaces its last transform.
        transform = view.feed.batch_transform if batch_transform is None else batch_transform
        feed = replace(view.feed, prefetch=True, device=place, batch_transform=transform)
        fixed.append(view.rebuild(replace(feed, batch_augment=False if fixed else batch_augment)))
    if batch_augment is not False and (
        message := plan_augmentation(view_of(fixed[0]), is_forced=bool(batch_augment))
    ):
        warnings.warn(message, NbgpuWarning, stacklevel=2)
    return cast(Batches, loaders.rebuild(fixed))


def plan_augmentation(view: LoaderView, *, is_forced: bool) -> str | None:
    """Plans now, so that a refusal comes with the user's line. Says what is not batched."""
    plan, store = AugmentPlan.of(view), view.feed.store
    why = plan.why if plan else ""
    if isinstance(store, Preloaded) and store.data.is_unfinished:
        why = "the data is preloaded, so pass batch_augment=True to nbgpu.preload instead"
    if why and is_forced:
        raise refusal(why)
    if plan and plan.cut and plan.cut.obstacle:
        return remark(plan.cut.obstacle, steps="Some steps still")
    return remark(why) if why else None
