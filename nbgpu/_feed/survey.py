"""What a few items and this machine say about a source, for choosing its fix."""

from collections import Counter
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from nbgpu._feed.ahead.draws import is_in_lockstep
from nbgpu._feed.budget import CPU, budget_on, place_name
from nbgpu._feed.choose import Situation
from nbgpu._feed.loader import Loader
from nbgpu._feed.plan import Plan
from nbgpu._feed.resident import Resident
from nbgpu._feed.wrapping import Wrapper, is_fastai
from nbgpu._machine.devices import resolve_device
from nbgpu._sources.lookup import fastai_adapter
from nbgpu._sources.torch_source import TorchSource, unwrap
from nbgpu._units import format_bytes


class Survey:
    """`notes` says why the data cannot be preloaded, if so; `place` is where it would be kept."""

    def __init__(self, source: Any) -> None:
        parts = fastai_adapter().loaders_of(source) if is_fastai(source) else [source]
        device = resolve_device(getattr(source, "device", None) if is_fastai(source) else None)
        applied = frozenset(f for p in parts if hasattr(type(p), "_fixes") for f in p._fixes)
        self.notes: list[str] = []
        is_loader = all(map(_is_loader, parts))
        plans = self._plans(parts, device, applied)
        self.is_random = any(plan.is_random for plan in plans)
        by_item = any(plan.by_item for plan in plans)
        items_matter = any(plan.spares_work for plan in plans)
        needs = Counter[torch.device]()
        for plan in plans:
            place, nbytes = plan.needs
            needs[place] += 0 if _is_resident(plan.probe.source.dataset) else nbytes
        budgets = {place: budget_on(place) for place in {*needs, device, CPU}}
        place = max(needs, key=lambda p: needs[p] / max(1, budgets[p].room), default=device)
        self.place = place_name(place)
        # fastai's batches go there with or without a fix.
        self.moves_batches = device.type == "cuda" and not is_fastai(source)
        helps = bool(plans) and (items_matter or (is_loader and not by_item))
        is_free = is_loader and not is_in_lockstep(source)
        self.situation = Situation(
            preloaded_bytes=needs[place] if helps else None,
            preload_room=budgets[place].room,
            cached_bytes=sum(plan.cached_bytes for plan in plans) if helps else None,
            ram_room=budgets[CPU].room,
            items_matter=items_matter,
            workers_wrong=is_free and not any(map(_is_stream, parts)),  # trials will tell
            overlap_helps=is_free and device.type == "cuda",
            applied=applied,
            # A dataset may yet go to a loader's workers, which cannot use the GPU.
            ruled_out=frozenset(() if is_loader else ["preload"]),
            by_item=by_item,
        )
        if plans and not helps:
            self.notes.append("Making an item takes no longer than fetching a kept one would.")
        elif needs[place] > budgets[place].room:
            self.notes.append(
                f"Too large to preload: about {format_bytes(needs[place])}, and {self.place} has "
                + budgets[place].account()
            )
        if any(plan.probe.source.own_adapter() for plan in plans):
            self.notes.append("Recordings are kept in 16 bits, unless the clips have exact=True.")
        if not is_loader:
            self.notes.append("This is not a loader, so it can only be cached. Pass its loader.")

    def _plans(self, parts: list[Any], device: torch.device, applied: frozenset[str]) -> list[Plan]:
        if "preload" in applied:
            self.notes.append("The data is preloaded already.")
            return []
        try:
            return [Plan.of(_source_for(part), device, freeze=False) for part in parts]
        except Exception as error:  # whatever cannot be probed may still be tuned
            self.notes.append(f"nbgpu.preload does not apply: {error}")
            return []


def _source_for(part: Any) -> Any:
    while isinstance(part, Wrapper):
        part = part._loader
    return fastai_adapter().source_for(part) if is_fastai(part) else TorchSource(part)


def _is_loader(part: Any) -> bool:
    return isinstance(part, DataLoader | Loader) or is_fastai(part)


def _is_stream(part: Any) -> bool:
    return isinstance(getattr(part, "dataset", None), IterableDataset)


def _is_resident(dataset: Any) -> bool:
    return isinstance(unwrap(dataset)[0], Resident)
