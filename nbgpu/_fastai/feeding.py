"""`prefetch` and `echo` for fastai's loaders."""

from collections.abc import Callable
from typing import Any

import torch

from nbgpu._fastai.fed import FedDL, Feed, fed
from nbgpu._fastai.loaders import loaders_of, move, set_batch_transform, with_loaders
from nbgpu._machine.devices import DeviceLike, resolve_device


def prefetch(source: Any, device: DeviceLike, batch_transform: Any) -> Any:
    loaders = [fed(dl, _feed_of(dl)._replace(prefetches=True)) for dl in loaders_of(source)]
    place = resolve_device(loaders[0].device if device is None else device)
    for dl in loaders:
        move(dl, place)
        if batch_transform is not None:
            set_batch_transform(dl, batch_transform, "prefetch")
    result = with_loaders(source, loaders)
    result.to(place)
    return result


def echo(source: Any, passes: int, device: torch.device | None) -> Any:
    train, *others = loaders_of(source)
    train = fed(train, _feed_of(train)._replace(passes=passes, buffer=device))
    return with_loaders(source, [train, *(fed(dl, _feed_of(dl)) for dl in others)])


def is_fed(source: Any) -> bool:
    return any(isinstance(dl, FedDL) for dl in loaders_of(source))


def beneath(source: Any, fix: Callable[[Any], Any]) -> Any:
    loaders = loaders_of(source)
    plain = with_loaders(source, [fed(dl, Feed()) for dl in loaders])
    if (fixed := fix(plain)) is plain:
        return source
    pairs = zip(loaders_of(fixed), loaders, strict=True)
    return with_loaders(fixed, [fed(new, _feed_of(old)) for new, old in pairs])


def _feed_of(dl: Any) -> Feed:
    return dl._feed if isinstance(dl, FedDL) else Feed()
