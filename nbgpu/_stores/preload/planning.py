"""Deciding from a sample how a source will be stored."""

import torch

from nbgpu._items.probe import Probe
from nbgpu._items.source import Source, unwrap
from nbgpu._stores.preload.item_plan import ItemPlan
from nbgpu._stores.preload.plan import DEFAULTS, KeepsRecordings, Plan, PreloadOptions
from nbgpu._stores.preload.windows.plan import WindowPlan


def probed(source: Source, options: PreloadOptions = DEFAULTS) -> Probe:
    source.examine()
    return Probe(source, spares_iterators=not options.freeze)


def plan_from(probe: Probe, device: torch.device, options: PreloadOptions = DEFAULTS) -> Plan:
    dataset, rows = unwrap(probe.source.dataset)
    plan = None
    as_it_is = probe.source.is_plain and not options.freeze and options.shrink is None
    if isinstance(dataset, KeepsRecordings) and as_it_is:
        plan = dataset._preload_plan(probe, device, rows)
    if plan:
        return plan
    items = ItemPlan(probe, device, options)
    return WindowPlan.in_place_of(items) or items


def plan_for(source: Source, device: torch.device, options: PreloadOptions) -> Plan:
    return plan_from(probed(source, options), device, options)
