"""Writes a case out as the module that a user would have written.

It defines `base` (the dataset that changes), `dataset` (with its wrapper), `make_loader`, and
`change_0`, `change_1` and so on.
"""

import re
import textwrap

from tests.differential import pictures, snippets


def source(case):
    pieces = [
        snippets.PRELUDE,
        snippets.WRITE_FILES if "file" in case.store else "",
        _pictures(case) if case.library else "",
        *(_dataset_class(case) if case.has_own_class else _ready_made_dataset(case)),
        "base = Data(0)",
        _wrapped(case),
        *_loader(case),
        *(
            _block(f"def change_{place}(ds, loader):", _change(case, change))
            for place, change in enumerate(case.changes)
        ),
    ]
    return "\n\n".join(piece.strip() for piece in pieces if piece) + "\n"


def _block(head, *statements):
    return head + "\n" + textwrap.indent("\n".join(filter(None, statements)), "    ")


def _stride(case):
    return snippets.STORES[case.store].long if case.long else 1


def _pictures(case):
    zoom = pictures.ZOOM if case.shrink else 1
    return pictures.PICTURE.format(sizes=pictures.SIZES[case.sizes_differ], zoom=zoom)


def _ready_made_dataset(case):
    n = case.size
    if case.store != "TensorDataset":
        x = f"[[k + 1] * {'(2 + k % 5)' if case.is_ragged else 4} for k in range({n})]"
        columns = f"dict(id=range(first, first + {n}), x={x}, label=[k % 5 for k in range({n})])"
        table = f"datasets.Dataset.from_dict({columns}).with_format('torch')"
        return [_block("def Data(first):", f"return {table}")]
    columns = f"torch.arange({n}) + first, torch.arange({4.0 * n}).view({n}, 4), torch.ones({n})"
    return [_block("def Data(first):", f"return TensorDataset({columns})")]


def _dataset_class(case):
    store, owner = snippets.STORES[case.store], "" if case.global_store else "self."
    build = f"n = {case.size * _stride(case)}\n" + store.build.format(o=owner)
    homes, reading = [], [f"k = i * {_stride(case)}", store.read.format(o=owner)]
    if case.slow:
        reading.append("time.sleep(0.002)")
    if case.worker_init.startswith("sets"):
        reading.append("label = label + self.offset")
    if case.setting:
        homes.append(home := _filled(snippets.SETTING_HOMES[case.setting], "gain", 2))
        reading.append(f"x = x[:{home.read}]" if case.setting_is_width else f"x = x * {home.read}")
    tables = (snippets.HARMLESS, case.harmless), (snippets.HIDDEN, case.hidden)
    parts = [table[name] for table, name in (*tables, (snippets.DRAWS, case.draw)) if name]
    reading += [part.read for part in parts]
    if case.library:
        homes.append(home := _pipeline_home(case, _pipeline(case, 6, case.flip)))
        reading += _augmenting(case, home.read)
    if case.effect:
        homes.append(_filled(snippets.HOMES["attribute"], "effects", _effects(case)))
    values = {name: "self.first + i" if name == "id" else name for name in case.field_names}
    item = repr(values) if case.dict_items else ", ".join(values.values())
    item = re.sub(r": '(.*?)'", r": \1", item)
    return [
        build if case.global_store else "",
        *(piece.module for piece in (*homes, *parts)),
        _block(
            "class Data(Dataset):",
            "offset = 0" if case.worker_init.startswith("sets") else "",
            *(home.body for home in homes),
            _block(
                "def __init__(self, first):",
                "self.first = first",
                "self.file = None" if case.store == "lazily opened file" else "",
                "" if case.global_store else build,
                *(piece.init for piece in (*homes, *parts)),
            ),
            _block(
                "def __len__(self):", f"return {store.count.format(o=owner)} // {_stride(case)}"
            ),
            _block("def __getitem__(self, i):", *reading, f"return {item}"),
        ),
    ]


def _filled(home, name, value):
    return snippets.Home(*(text.format(name=name, value=value) for text in home))


def _pipeline_home(case, value):
    return _filled(snippets.HOMES[case.pipeline_home], "transform", value)


def _pipeline(case, size, p):
    library = pictures.LIBRARIES[case.library]
    steps = {
        "fixed": [library.center],
        "batched": [library.crop, library.flip],
        "choices": [library.crop, library.flip, library.choice],
        "unbatched": [library.crop, library.flip, library.unbatched],
    }[case.steps]
    steps += [] if case.after else [library.finish]
    return library.compose.format(steps=", ".join(steps).format(size=size, p=p))


def _effects(case):
    if case.effect in pictures.TIMM:
        return case.effect
    library = pictures.LIBRARIES[case.library]
    return library.compose.format(steps=f"{library.resize}, {case.effect}, {library.finish}")


def _augmenting(case, pipeline):
    library = pictures.LIBRARIES[case.library]
    call = library.call_with_mask if case.mask else library.call
    lines = [
        "pixels = picture(label, i)",
        call.format(pipeline=pipeline, pixels="pixels", image="image", mask="mask"),
    ]
    if case.after:
        image, mask = pictures.AFTER[case.after]
        lines += ["image = " + image.format(array=library.as_array), f"mask = {mask}" * case.mask]
    if case.effect:
        names = {"image": case.view_name, "mask": f"{case.view_name}_mask"}
        lines.append(call.format(pipeline="self.effects", pixels="texture(pixels)", **names))
    return lines


def _wrapped(case):
    may_reshape = case.setting_is_width or case.library  # which both halves must do together
    other = "base" if may_reshape else "Data(1000)"
    halves = f"Subset(base, range(8, len(base))), Subset({other}, range(8))"
    return {
        "": "dataset = base",
        "Subset": "dataset = Subset(base, list(range(len(base) - 1, 1, -1)))",
        "Stream": snippets.STREAM + "dataset = Stream(base)",
        "ConcatDataset": f"dataset = ConcatDataset([{halves}])",
    }[case.wrapper]


def _loader(case):
    if case.fastai:
        made = (
            f"TfmdDL(data, bs={case.batch_size}, shuffle={case.sampler == 'shuffle'}, "
            f"drop_last={case.drop_last}, num_workers={case.workers})"
        )
        if case.fastai == "DataLoaders":
            made = f"DataLoaders({made}, TfmdDL(data, bs=16, num_workers=0), device='cpu')"
        return [_block("def make_loader(data, make):", f"return {made}")]
    options = [
        snippets.SAMPLERS[case.sampler].format(size=case.batch_size),
        case.drop_last and "drop_last=True",
        case.collate and f"collate_fn={case.collate}",
        case.generator and "generator=generator",
        f"num_workers={case.workers}",
        case.worker_init and "worker_init_fn=start_worker",
        case.persistent and "persistent_workers=True",
    ]
    shift = "[*batch[:2], batch[2] + 100, *batch[3:]]"
    if case.dict_items:
        shift = "batch, label=batch['label'] + 100"
    collates = snippets.COLLATES.values() if case.collate or case.makes("collate_fn") else []
    init = snippets.WORKER_INITS.get(case.worker_init)
    return [
        snippets.PADDED if case.is_ragged else "",
        *(collate.format(shift=shift) for collate in collates),
        init and _block("def start_worker(worker):", init),
        "generator = " + ("torch.Generator().manual_seed(2)" if case.generator else "None"),
        _block(
            "def make_loader(data, make):", f"return make(data, {', '.join(filter(None, options))})"
        ),
    ]


def _change(case, change):
    kind, value = change.kind, change.value
    if kind in ("pipeline", "one step", "crop size", "flip p", "mean"):
        return _pipeline_change(case, kind, value)
    if kind == "setting":
        return _filled(snippets.SETTING_HOMES[case.setting], "gain", 3).write
    store, owner = snippets.STORES[case.store], "" if case.global_store else "ds."
    one = f"k = {value % case.size * _stride(case)}\n"
    every = f"for k in range(0, {store.count}, {_stride(case)}):"
    collate = "unstacked" if case.collate in ("shifted", "padded") else "shifted"
    rebinds = "global rows, labels, frame\n" if case.global_store else ""
    return {
        "one label": one + store.set_label,
        "all labels": _block(every, store.set_label),
        "one row": one + store.set_row,
        "all rows": _block(every, store.set_row),
        "growth": f"{rebinds}n = {5 * _stride(case)}\n{store.grow}",
        "files": "time.sleep(0.01)  # a tick of the file system's clock\nwrite_files(100)",
        "format": "ds.set_format('torch', dtype=torch.int32)",
        "training": "ds.training = True",
        "collate_fn": f"loader.collate_fn = {collate}",
        "num_workers": "loader.num_workers, loader.prefetch_factor = "
        + ("0, None" if case.workers else "1, 2"),
        "extra iter": "iter(loader)",
        "reopen": "pass  # the loader is made and fixed again, on the same folder",
    }[kind].format(o=owner)


def _pipeline_change(case, kind, value):
    library = pictures.LIBRARIES[case.library]
    steps = _pipeline_home(case, "").read.replace("self", "ds") + ".transforms"
    p = [other for other in (0.0, 0.5, 1.0) if other != case.flip][value % 2]
    return {
        "pipeline": _pipeline_home(case, _pipeline(case, 5 + value % 2, p)).write,
        "one step": f"{steps}[0] = {library.center.format(size=4)}",
        "crop size": library.set_size.format(step=f"{steps}[0]", size=3),
        "flip p": f"{steps}[1].p = {p}",
        "mean": f"{steps}[-1].mean = [0.25] * 3",
    }[kind]
