"""The choices that a case number stands for."""

import random
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from tests.differential import snippets

EPOCHS = 3
FIXES = {
    "preload": 32,
    "cache": 20,
    "cache(folder)": 14,
    "cache(gpu)": 7,
    "prefetch": 9,
    "echo": 7,
    "tune": 4,
    "speed_up": 7,
}
TAKE_DATASETS = ("preload", "cache", "cache(folder)", "speed_up")
VALUE_CHANGES = ("one label", "all labels", "one row", "all rows", "setting")


class Change(NamedTuple):
    kind: str
    epoch: int  # made just before it, unless `midway`
    value: int  # chooses the item or the new setting
    midway: bool = False


@dataclass(frozen=True)
class Case:
    number: int
    # The dataset
    store: str = "lists"
    size: int = 40
    long: bool = False
    global_store: bool = False
    dict_items: bool = False
    setting: str = ""
    setting_is_width: bool = False
    wrapper: str = ""
    harmless: str = ""
    hidden: str = ""
    slow: bool = False
    # Its augmentation
    draw: str = ""
    library: str = ""
    steps: str = ""  # "fixed", "batched" or "unbatched"
    flip: float = 0.5
    pipeline_home: str = ""
    # The loader and the loop
    fastai: str = ""
    batch_size: int = 8
    sampler: str = "in order"
    drop_last: bool = False
    collate: str = ""
    generator: bool = False
    workers: int = 0
    worker_init: str = ""
    persistent: bool = False
    loop_draws: bool = False
    # What is done to them
    fixes: tuple[str, ...] = ()
    on_dataset: str = ""  # the first fix takes the dataset, and this makes the loader
    changes: tuple[Change, ...] = ()
    through_loader: bool = False  # the changes go to `loader.dataset`

    def __str__(self):
        chosen = {f.name: getattr(self, f.name) for f in fields(self)[1:]}
        chosen = {f.name: chosen[f.name] for f in fields(self)[1:] if chosen[f.name] != f.default}
        chosen["fixes"] = "+".join(self.fixes)
        chosen["changes"] = [f"{c.kind}@{c.epoch}{'.5' * c.midway}" for c in self.changes]
        return ", ".join(name if v is True else f"{name}={v}" for name, v in chosen.items() if v)

    @property
    def is_planted(self):
        """Whether items hide their randomness or depend on the worker, so refusing is expected."""
        return bool(self.hidden) or self.worker_init.startswith("sets")

    @property
    def field_names(self):
        optional = {"draw": self.draw, "hidden": self.hidden, "image": self.library}
        return ["id", "x", "label", *(name for name, used in optional.items() if used)]

    def uses(self, *fixes):
        return any(fix in fixes for fix in self.fixes)

    def makes(self, *kinds):
        return any(change.kind in kinds for change in self.changes)


class _Dice(random.Random):
    def chance(self, share):
        return self.random() < share

    def maybe(self, share, options):
        return self.choice(list(options)) if self.chance(share) else ""

    def weighted(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]


def generate(number):
    dice, case = _Dice(number), Case(number)
    for choose in (_dataset, _augmentation, _loader, _fixes, _changes):
        case = replace(case, **choose(dice, case))
    return case


def _dataset(dice, case):
    store = dice.choice(list(snippets.STORES))
    shared = {"store": store, "wrapper": dice.maybe(0.2, ["Subset", "ConcatDataset"])}
    size = 300 if dice.chance(0.05) else dice.choice([40, 43])
    if store == "TensorDataset":
        return shared | {"size": size}
    hidden = dice.maybe(0.15, snippets.HIDDEN)
    return shared | {
        "size": size,
        "long": size < 300 and dice.chance(0.4),
        "global_store": dice.chance(0.15),
        "dict_items": dice.chance(0.3),
        "setting": dice.maybe(0.7, snippets.SETTING_HOMES),
        "setting_is_width": dice.chance(0.25),
        "harmless": dice.maybe(0.2, snippets.HARMLESS),
        "hidden": "" if hidden == "clock" and dice.chance(0.5) else hidden,
    }


def _augmentation(dice, case):
    if case.store == "TensorDataset":
        return {}
    if case.size > 100 or not dice.chance(0.22):
        return {"draw": dice.maybe(0.3, snippets.DRAWS)}
    return {
        "draw": dice.maybe(0.1, snippets.DRAWS),
        "library": dice.choice(list(snippets.LIBRARIES)),
        "steps": dice.weighted({"fixed": 1, "batched": 3, "unbatched": 2}),
        "flip": dice.choice([0.0, 0.5, 0.5, 1.0]),
        "pipeline_home": dice.choice(["attribute"] * 4 + list(snippets.HOMES)),
    }


def _loader(dice, case):
    needs_workers = case.hidden in ("worker seed", "worker id", "initial seed")
    workers = dice.weighted({1: 3, 2: 1}) if dice.chance(0.8 if needs_workers else 0.15) else 0
    shared = {
        "workers": 2 if workers and case.hidden == "worker id" else workers,
        "batch_size": dice.choice([7, 8, 16]) if case.size < 100 else 64,
        "loop_draws": dice.chance(0.15),
        "drop_last": dice.chance(0.2),
    }
    if dice.chance(0.1):
        kind, sampler = dice.choice(["TfmdDL", "DataLoaders"]), dice.choice(["in order", "shuffle"])
        return shared | {"fastai": kind, "sampler": sampler, "dict_items": False}
    sampler = dice.choice(["in order"] * 2 + ["shuffle"] * 6 + list(snippets.SAMPLERS))
    inits = list(snippets.WORKER_INITS)
    if case.wrapper or case.store == "TensorDataset":
        inits = inits[:2]
    return shared | {
        "sampler": sampler,
        "drop_last": shared["drop_last"] and sampler != "own batches",
        "collate": dice.maybe(0.2, snippets.COLLATES),
        "generator": dice.chance(0.25),
        "worker_init": dice.maybe(0.4 * bool(workers), inits),
        "persistent": dice.chance(0.35 * bool(workers)),
    }


def _fixes(dice, case):
    fixes = (dice.weighted(FIXES),)
    if dice.chance(0.25):
        fixes += (dice.weighted({fix: n for fix, n in FIXES.items() if fix != fixes[0]}),)
    on_dataset = ""
    if fixes[0] in TAKE_DATASETS and not case.fastai:
        on_dataset = dice.maybe(0.2, ["DataLoader", "loader()"][: 1 + (fixes[0] == "preload")])
    # Only reads that wait make other worker settings win.
    may_wait = "tune" in fixes and case.size < 100 and case.store != "TensorDataset"
    return {"fixes": fixes, "on_dataset": on_dataset, "slow": may_wait and dice.chance(0.2)}


def _changes(dice, case):
    possible = _possible_changes(case)
    kinds = dict.fromkeys(dice.weighted(possible) for _ in range(dice.weighted({0: 2, 1: 5, 2: 3})))
    if case.persistent and "files" in kinds:  # such workers would see one change and not the other
        kinds = ["files"]
    changes = [
        Change(kind, dice.weighted({0: 1, 1: 4, 2: 3}), dice.randrange(1000)) for kind in kinds
    ]
    if len(changes) == 1 and changes[0].kind in VALUE_CHANGES:
        keeps_shapes = not (changes[0].kind == "setting" and case.setting_is_width)
        if keeps_shapes and not case.workers and dice.chance(0.12):
            changes = [changes[0]._replace(midway=True)]
    assigns = "collate_fn" in kinds or "num_workers" in kinds
    if case.uses("cache(folder)") and not (assigns or case.persistent) and dice.chance(0.6):
        changes.append(Change("reopen", dice.choice([1, 2]), 0))
    changes.sort(key=lambda change: (change.epoch, change.midway, change.kind == "extra iter"))
    through_loader = not (case.wrapper or case.fastai) and dice.chance(0.3)
    return {"changes": tuple(changes), "through_loader": through_loader}


def _possible_changes(case):
    """Those that the plain loader survives, with their weights."""
    is_torch = not case.fastai
    may_grow = is_torch and not (case.wrapper or case.persistent or case.store == "TensorDataset")
    bound_to_workers = case.persistent or case.worker_init or case.store == "lazily opened file"
    weights = {
        "one label": 3,
        "all labels": 2,
        "one row": 2,
        "all rows": 1,
        "extra iter": 2,
        "setting": 7 * bool(case.setting),
        "files": 4 * ("file" in case.store),
        "growth": 3 * (may_grow and case.sampler in ("in order", "shuffle")),
        "training": 20 * (case.draw == "switched on later"),
        "pipeline": 5 * bool(case.library),
        "one step": 3 * bool(case.library),
        "crop size": 4 * bool(case.library),
        "flip p": 5 * (case.steps in ("batched", "unbatched")),
        "mean": 3 * (case.library in ("v1", "v2")),
        "collate_fn": 1.5 * is_torch,
        "num_workers": 0.7 * (is_torch and not bound_to_workers),
    }
    return {kind: weight for kind, weight in weights.items() if weight}
