"""The choices that a case number stands for."""

import random
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from tests.differential import pictures, snippets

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
# Where a case aims at one of the quick paths, which few others would reach.
AIMS = {"": 48, "pictures": 35, "series": 6, "tokens": 6, "stream": 5}
TAKE_BATCH_AUGMENT = ("preload", "cache(gpu)", "prefetch")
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
    aim: str = ""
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
    steps: str = ""  # "fixed", "batched", "choices" or "unbatched"
    flip: float = 0.5
    pipeline_home: str = ""
    sizes_differ: bool = False
    mask: bool = False
    after: str = ""  # what is done to the pipeline's results
    effect: str = ""  # a step for a second view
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
    batch_augment: object = ...  # which leaves it out
    shrink: bool = False  # the pictures are larger than the plain loader's, and are shrunk to them
    on_dataset: str = ""  # the first fix takes the dataset, and this makes the loader
    changes: tuple[Change, ...] = ()
    through_loader: bool = False  # the changes go to `loader.dataset`

    def __str__(self):
        chosen = {f.name: getattr(self, f.name) for f in fields(self)[1:]}
        chosen = {f.name: chosen[f.name] for f in fields(self)[1:] if chosen[f.name] != f.default}
        chosen["batch_augment"] = "" if self.batch_augment is ... else str(self.batch_augment)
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
        optional |= {"mask": self.mask, self.view_name: self.effect}
        optional[f"{self.view_name}_mask"] = self.effect and self.mask
        return ["id", "x", "label", *(name for name, used in optional.items() if used)]

    @property
    def view_name(self):
        return "pinned" if self.effect in pictures.PINNED.get(self.library, ()) else "free"

    @property
    def has_own_class(self):
        return self.store != "TensorDataset" and "Hugging Face" not in self.store

    @property
    def is_ragged(self):
        return "tokens" in self.store

    @property
    def has_random_steps(self):
        return self.steps not in ("", "fixed")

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
    dice = _Dice(number)
    case = Case(number, dice.weighted(AIMS))
    for choose in (_dataset, _augmentation, _loader, _fixes, _fix_options, _changes):
        case = replace(case, **choose(dice, case))
    return case


def _dataset(dice, case):
    stores = [name for name in snippets.STORES if case.aim in name]
    if case.aim in ("pictures", "stream"):
        stores = [name for name in snippets.STORES if snippets.STORES[name].read]
        stores = [name for name in stores if case.aim == "stream" or name != "tokens"]
    store = dice.choice(stores)
    shared = {"store": store, "wrapper": dice.maybe(0.2, ["Subset", "ConcatDataset"])}
    shared |= {"wrapper": "Stream"} if case.aim == "stream" else {}
    size = 300 if dice.chance(0.05) and case.aim != "pictures" else dice.choice([40, 43])
    if not replace(case, store=store).has_own_class:
        return shared | {"size": size, "dict_items": store != "TensorDataset"}
    hidden = dice.maybe(0.05 if case.aim else 0.15, snippets.HIDDEN)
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
    if not case.has_own_class or case.aim in ("series", "tokens", "stream"):
        return {}
    if case.size > 100 or not (case.aim or dice.chance(0.15)):
        return {"draw": dice.maybe(0.3, snippets.DRAWS)}
    library = list(pictures.LIBRARIES)[case.number % 3]
    steps = dice.weighted({"fixed": 1, "batched": 4, "choices": 2, "unbatched": 1})
    free = pictures.FREE[library] + pictures.TIMM * 3 * (library == "v1")
    effect = dice.maybe(0.6 * (steps != "fixed"), dice.choice([pictures.PINNED[library], free]))
    takes_mask = library != "v1" and not effect.endswith(tuple(pictures.POLICIES))
    return {
        "draw": dice.maybe(0.1, snippets.DRAWS),
        "library": library,
        "steps": steps,
        "effect": effect,
        "sizes_differ": dice.chance(0.3),
        "mask": takes_mask and dice.chance(0.5),
        "after": dice.maybe(0.4, ["numpy", "torch", "numpy", "torch", "untraceable"]),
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
    if dice.chance(0.1) and not (case.aim or case.is_ragged or "Hugging Face" in case.store):
        kind, sampler = dice.choice(["TfmdDL", "DataLoaders"]), dice.choice(["in order", "shuffle"])
        return shared | {"fastai": kind, "sampler": sampler, "dict_items": False}
    sampler = dice.choice(["in order"] * 2 + ["shuffle"] * 6 + list(snippets.SAMPLERS))
    collate = dice.maybe(0.1 if case.aim else 0.2, snippets.COLLATES)
    sampler = "in order" if case.aim == "stream" else sampler
    inits = list(snippets.WORKER_INITS)
    if case.wrapper or not case.has_own_class:
        inits = inits[:2]
    return shared | {
        "sampler": sampler,
        "drop_last": shared["drop_last"] and sampler != "own batches",
        "collate": "padded" if case.is_ragged else collate,
        "generator": dice.chance(0.25),
        "worker_init": dice.maybe(0.4 * bool(workers), inits),
        "persistent": dice.chance(0.35 * bool(workers)),
    }


def _fixes(dice, case):
    aimed = {"preload": 2, "cache(gpu)": 1, "prefetch": 1} if case.library else {"preload": 1}
    fixes = (dice.weighted(aimed if case.aim else FIXES),)
    if dice.chance({"": 0.25, "stream": 0}.get(case.aim, 0.15)):
        fixes += (dice.weighted({fix: n for fix, n in FIXES.items() if fix != fixes[0]}),)
    on_dataset = ""
    if fixes[0] in TAKE_DATASETS and not (case.fastai or (case.aim == "stream" and case.workers)):
        on_dataset = dice.maybe(0.2, ["DataLoader", "loader()"][: 1 + (fixes[0] == "preload")])
    # Only reads that wait make other worker settings win.
    may_wait = "tune" in fixes and case.size < 100 and case.has_own_class
    return {"fixes": fixes, "on_dataset": on_dataset, "slow": may_wait and dice.chance(0.2)}


def _fix_options(dice, case):
    if not (case.has_random_steps and case.uses(*TAKE_BATCH_AUGMENT)) or case.fastai:
        return {}
    is_plain = not (case.draw or case.collate or case.after == "untraceable")
    can_insist = is_plain and case.steps != "unbatched" and len(case.fixes) == 1
    can_insist &= not (case.sizes_differ and case.uses("cache(gpu)"))  # its rows have one size
    may_shrink = case.fixes[0] == "preload" and not (case.draw or case.effect)
    return {
        "batch_augment": dice.weighted({...: 2, None: 2, False: 1, True: 12 * can_insist}),
        "shrink": may_shrink and dice.chance(0.35),
    }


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
        if keeps_shapes and not (case.workers or case.aim == "stream") and dice.chance(0.12):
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
    may_grow = is_torch and case.has_own_class and not (case.wrapper or case.persistent)
    is_editable = "Hugging Face" not in case.store
    bound_to_workers = case.persistent or case.worker_init or case.store == "lazily opened file"
    # Only the net sees a file that no list names. It runs when a sampler asks a bare dataset for
    # its length, and over a stream only if that has taken long enough.
    asks_length = case.sampler in ("in order", "shuffle", "replacement") or not case.on_dataset
    sees_files = case.store == "files" or (asks_length and case.aim != "stream")
    weights = {
        "one label": 3 * is_editable,
        "all labels": 2 * is_editable,
        "one row": 2 * is_editable,
        "all rows": 1 * is_editable,
        # Beside another dataset's dtype, an item's own would depend on its batch.
        "format": 4 * (not is_editable and case.wrapper != "ConcatDataset"),
        "extra iter": 2,
        "setting": 7 * bool(case.setting),
        "files": 4 * ("file" in case.store and sees_files),
        "growth": 3 * (may_grow and case.sampler in ("in order", "shuffle")),
        "training": 20 * (case.draw == "switched on later"),
        "pipeline": 5 * bool(case.library),
        "one step": 3 * bool(case.library and not case.shrink),  # its crop would come first
        "crop size": 4 * bool(case.library),
        "flip p": 5 * case.has_random_steps,
        "mean": 3 * (case.library in ("v1", "v2") and not case.after),
        "collate_fn": 1.5 * (is_torch and case.batch_augment is not True),
        "num_workers": 0.7 * (is_torch and not bound_to_workers),
    }
    return {kind: weight for kind, weight in weights.items() if weight}
