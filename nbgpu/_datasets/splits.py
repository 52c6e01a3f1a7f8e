"""Names a dataset's splits, and holds out the share that `valid=` asks for."""

import numpy as np
import torch

from nbgpu._datasets.contents import Contents, Split, row_chunks
from nbgpu._engine.order import permutation
from nbgpu._errors import NbgpuError
from nbgpu._units import plural


def assign_splits(contents: Contents, source: str, valid: float | None, seed: int) -> None:
    """Call a labelled held-out split `valid` and an unlabelled one `test`, and apply `valid=`."""
    splits = contents.splits
    if "train" not in splits:
        first = splits.pop(name := "valid" if "valid" in splits else "test")
        splits["train" if first.labels is not None or splits or name == "valid" else "test"] = first
    if "train" in splits and splits["train"].labels is not None:
        if "valid" in splits and splits["valid"].labels is None and "test" not in splits:
            splits["test"] = splits.pop("valid")
        if "test" in splits and splits["test"].labels is not None and "valid" not in splits:
            splits["valid"] = splits.pop("test")
    if not valid:
        return
    if "train" not in splits or len(splits) == 3:
        has = "its own valid and test splits" if "train" in splits else "no training samples"
        raise NbgpuError(f"{source} has {has}, so valid={valid} cannot apply. Leave it out.")
    if "valid" in splits:
        splits["test"] = splits["valid"]
    total = len(splits["train"].x)
    held = round(total * valid)
    if not 0 < held < total:
        raise NbgpuError(
            f"valid={valid} would hold out {held} of the {plural(total, 'sample')} in {source}. "
            "Pass a share that leaves samples on both sides."
        )
    origin = splits["train"].origin
    splits["train"], splits["valid"] = _hold_out(splits["train"], held, seed)
    splits["train"].origin, splits["valid"].origin = origin, f"train, by valid={valid}"


def _hold_out(split: Split, held: int, seed: int) -> tuple[Split, Split]:
    """Swap the chosen rows to the end and cut there, so that no second copy is ever needed."""
    total = len(split.x)
    cut = total - held
    generator = torch.Generator().manual_seed(int(seed))
    chosen = np.zeros(total, bool)
    chosen[permutation(total, generator)[:held].numpy()] = True
    leaving, coming = np.flatnonzero(chosen[:cut]), cut + np.flatnonzero(~chosen[cut:])
    arrays = [array for array in (split.x, split.labels) if array is not None]
    for rows in row_chunks(len(leaving), split.x[0].nbytes):
        front, back = leaving[rows], coming[rows]
        for array in arrays:
            array[front], array[back] = array[back], array[front]
    labels = (None, None) if split.labels is None else np.split(split.labels, [cut])
    return Split(split.x[:cut], labels[0]), Split(split.x[cut:], labels[1])
