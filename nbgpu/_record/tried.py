"""What came of trying a fix on a loader after the run, as plain data."""

from dataclasses import dataclass

from nbgpu._user_code.edits import Edit


@dataclass
class Tried:
    """One fix, run on a sample of a loader's data. Sizes and times are scaled to all of it."""

    loader: int
    fix: str
    on_dataset: bool = False  # and not on the loader
    refusal: str | None = None
    is_warm: bool = False  # it is refused since only the first reading of each item was slow
    replaced: str | None = None  # or since the loop replaces this attribute of the dataset
    nbytes: float = 0.0  # that it keeps
    on_gpu: bool = False
    is_random: bool = False  # random steps are left, which stay fresh
    is_batched: bool = False  # and run on whole batches
    shrink: int | None = None  # that `preload` was given
    useful_shrink: int | None = None  # if it kept far larger images than the batches need
    one_off_seconds: float = 0.0  # in applying it
    # The fixed loader's own time, with no step beside it.
    start_seconds: float = 0.0  # for each pass
    batch_seconds: float = 0.0
    workers: int = 0
    # A function that was cached in place of the items, and the edit that does so.
    function: str | None = None
    edit: Edit | None = None
