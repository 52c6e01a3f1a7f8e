"""`preload` for fastai's loaders."""

import copy
from functools import partial
from typing import Any

from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fasttransform import ItemTransform, Pipeline, Transform

from nbgpu._fastai.fed import Feed, fed
from nbgpu._fastai.resident import ResidentDL, ordinary_copy, serve
from nbgpu._fastai.sources import source_for
from nbgpu._feed.holding import Holding
from nbgpu._feed.plan import Plan, ensure_all_fit
from nbgpu._feed.preload import preload as preload_any
from nbgpu._machine.devices import DeviceLike, resolve_device

_LAST = 1000  # fastai sorts transforms by `order`; its Normalize has 99


def is_loader(source: Any) -> bool:
    return isinstance(source, DataLoader | DataLoaders)


def preload(source: Any, device: DeviceLike, batch_transform: Any, freeze: bool) -> Any:
    loaders = source.loaders if isinstance(source, DataLoaders) else [source]
    if not all(isinstance(dl, DataLoader) for dl in loaders):  # torch's loaders, wrapped
        options = {"device": device, "batch_transform": batch_transform, "freeze": freeze}
        return _with_loaders(source, [preload_any(dl, **options) for dl in loaders])
    place = resolve_device(loaders[0].device if loaders and device is None else device)
    kept = [_holding_to_keep(dl, place, freeze) for dl in loaders]
    if all(kept) and batch_transform is None:
        return source
    plans = [
        None if holding else Plan.of(source_for(dl), place, freeze=freeze)
        for dl, holding in zip(loaders, kept, strict=True)
    ]
    ensure_all_fit([plan for plan in plans if plan])
    served: list[Any] = []
    try:
        for dl, holding, plan in zip(loaders, kept, plans, strict=True):
            filled = Holding.filled(plan) if plan else holding
            assert filled
            served.append(serve(ordinary_copy(dl), filled))
    except BaseException:
        _release([dl for dl, plan in zip(served, plans, strict=False) if plan])
        raise
    for dl in served:
        dl.to(place)
        if batch_transform is not None:
            set_batch_transform(dl, batch_transform, "preload")
    return _with_loaders(source, served).to(place) if isinstance(source, DataLoaders) else served[0]


def source_beneath(dl: Any) -> Any:
    """What would be preloaded of one loader, under any `prefetch` or `echo`."""
    return source_for(fed(dl, Feed()))


def _with_loaders(dls: Any, loaders: list[Any]) -> Any:
    result = copy.copy(dls)
    result.loaders, result.release = loaders, partial(_release, loaders)
    return result


def _holding_to_keep(dl: Any, device: Any, freeze: bool) -> Holding | None:
    holding = dl._holding if isinstance(dl, ResidentDL) else None
    return holding if holding and holding.serves(device, freeze) else None


def set_batch_transform(dl: Any, function: Any, fix: str) -> None:
    """As the last batch transform, so that `test_dl`, `predict` and `export` have it too."""
    step = function
    if not isinstance(function, Transform):
        step = ItemTransform(lambda batch: function(tuple(batch)), order=_LAST)
    step.given_to = fix  # a cell that is run again replaces it
    steps = dl.after_batch.fs if isinstance(dl.after_batch, Pipeline) else [dl.after_batch]
    others = [other for other in steps if getattr(other, "given_to", None) != fix]
    dl.after_batch = Pipeline([*others, step])


def _release(loaders: list[Any]) -> None:
    for dl in loaders:
        dl.release()
