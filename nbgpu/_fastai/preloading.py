"""`preload` for fastai's loaders."""

from functools import partial
from typing import Any

from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader

from nbgpu._fastai.loaders import loaders_of, move, ordinary_copy, set_batch_transform, with_loaders
from nbgpu._fastai.resident import ResidentDL, serve
from nbgpu._fastai.sources import source_for
from nbgpu._feed.holding import Holding
from nbgpu._feed.plan import Plan, ensure_all_fit
from nbgpu._feed.preload import preload as preload_any
from nbgpu._machine.devices import DeviceLike, resolve_device


def preload(source: Any, device: DeviceLike, batch_transform: Any, freeze: bool) -> Any:
    loaders = loaders_of(source)
    if not all(isinstance(dl, DataLoader) for dl in loaders):  # torch's loaders, wrapped
        options = {"device": device, "batch_transform": batch_transform, "freeze": freeze}
        return _releasable(source, [preload_any(dl, **options) for dl in loaders])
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
        move(dl, place)
        if batch_transform is not None:
            set_batch_transform(dl, batch_transform, "preload")
    return _releasable(source, served).to(place) if isinstance(source, DataLoaders) else served[0]


def _releasable(dls: Any, loaders: list[Any]) -> Any:
    result = with_loaders(dls, loaders)
    result.release = partial(_release, loaders)
    return result


def _holding_to_keep(dl: Any, device: Any, freeze: bool) -> Holding | None:
    holding = dl._holding if isinstance(dl, ResidentDL) else None
    return holding if holding and holding.serves(device, freeze) else None


def _release(loaders: list[Any]) -> None:
    for dl in loaders:
        dl.release()
