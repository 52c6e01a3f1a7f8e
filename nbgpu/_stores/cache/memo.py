"""Looking a result up, or else computing and keeping it: the step that every cache shares."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbgpu._batches import same
from nbgpu._items.file_tracking import FilesRead, Stamps, are_current
from nbgpu._items.rng import Generators, entropy_watch
from nbgpu._stores.base import is_beside_training
from nbgpu._stores.cache.codec import Decoder, Encoder, Names
from nbgpu._stores.cache.records import KEY_BYTES, Record
from nbgpu._stores.cache.tiers import Outcome, Tiers

_AUDITS = 4  # results that are searched for draws which no generator shows
_REPEATS, _SUSPECT_REPEATS = 2, 8


class NotFixed(Exception):
    """The computation is random, so its result must not be kept."""

    def __init__(self, result: Any) -> None:
        self.result = result


class Hit(NamedTuple):
    """A result that was kept, and where it was found."""

    result: Any
    tier: Outcome
    record: Record
    stamps: Stamps


@dataclass
class Job:
    """A computation, and what is known of it beforehand."""

    compute: Callable[[], Any]
    facts: Sequence[bytes]  # together they decide the result
    names: Names
    generators: Sequence[object]
    given_files: Sequence[str] = ()
    other_files: Sequence[str] = ()
    is_suspect: bool = False  # it may be random in a way that no generator shows
    rows: slice | None = None  # the part of the result that is wanted
    wants_ram: bool = True
    is_probed: bool = False  # an `ItemReader` has tried its like already


def key_of(facts: Sequence[bytes]) -> bytes:
    return hashlib.blake2b(b"".join(facts), digest_size=KEY_BYTES).digest()


def look_up(
    tiers: Tiers, job: Job, bad: dict[Outcome, Record] | None = None, *, lacks_files: bool = False
) -> Hit | None:
    """The job's result, if it is kept. Records that are of no use are put in `bad`."""
    for tier, record in tiers.records(key_of(job.facts)):
        with suppress(Exception):  # damaged, or of a class that is not loaded: it is made again
            decoder = Decoder(record, job.names)
            if are_current(decoder.stamps, or_removed=lacks_files):
                result = decoder.item() if job.rows is None else decoder.rows(job.rows)
                return Hit(result, tier, record, decoder.stamps)
        if bad is not None:
            bad[tier] = record
    return None


def fetch(tiers: Tiers, job: Job) -> tuple[Any, Outcome]:
    """The job's result, and where it came from. Raises `NotFixed` if it may not be kept."""
    bad: dict[Outcome, Record] = {}
    if hit := look_up(tiers, job, bad):
        tiers.add(hit.tier)
        if hit.tier == "disk" and job.wants_ram:
            tiers.promote(hit.record, bad.get("RAM"))
        return hit.result, hit.tier
    try:
        result = _compute_and_keep(tiers, job, bad)
    except Exception as error:
        # A dataset's files may have been removed to make room, once their items were kept.
        may_be_gone = job.is_probed and not isinstance(error, NotFixed)
        if not (may_be_gone and (hit := look_up(tiers, job, lacks_files=True))):
            raise
        return hit.result, "computed"
    return result if job.rows is None else result[job.rows], "computed"


def _compute_and_keep(tiers: Tiers, job: Job, bad: dict[Outcome, Record]) -> Any:
    files, has_disk = FilesRead(job.given_files, job.other_files), tiers.disk is not None

    def compute() -> Any:
        with files.following(closely=has_disk):
            return job.compute()

    is_audited = not job.is_probed and tiers.count("audited") < _AUDITS
    try:
        result, is_sure = _fixed_result(compute, job, is_audited=is_audited)
    finally:
        tiers.add("computed")
    if is_audited:
        tiers.add("audited")
    if not is_sure:
        return result
    try:
        encoder = Encoder(result, files.stamps(checksums=has_disk), job.names)
        # Read back, so that a miss gives what a hit will, and no view of the dataset's own arrays.
        result = Decoder(encoder.record(), job.names).item()
    except Exception as error:
        message = f"nbgpu.cache cannot keep an item, so it is computed each time: {error}."
        tiers.warn("odd item", f"{message} Return arrays, tensors, images or plain values.")
        return result
    if encoder.pickled and has_disk:
        tiers.warn(
            "odd item",
            f"An item holds a {encoder.pickled}, which nbgpu.cache cannot safely put on disk, so "
            "it is kept in RAM alone. Return arrays, tensors, images or plain values instead.",
        )
    tiers.keep(key_of(job.facts), encoder.parts, bad, disk=not encoder.pickled, ram=job.wants_ram)
    return result


def _fixed_result(compute: Callable[[], Any], job: Job, *, is_audited: bool) -> tuple[Any, bool]:
    """`compute()`, and whether it surely drew nothing. A fixed one is computed only once.

    An audit also looks for generators that are made on the spot.
    """
    on_main_thread = not is_beside_training()
    generators = Generators(job.generators, gpus=on_main_thread)
    before = generators.mark()
    watch: AbstractContextManager[list[object]] = entropy_watch() if is_audited else nullcontext([])
    with watch as hidden:
        result = compute()
    drew, is_suspect = generators.mark() != before, is_audited and (job.is_suspect or bool(hidden))
    if drew and job.is_probed and on_main_thread:
        raise NotFixed(result)
    # The draw may be a library's as it loads, or beside a training loop the model's.
    for _ in range(_SUSPECT_REPEATS if is_suspect else _REPEATS):
        if not (drew or is_suspect):
            break
        before = generators.mark()
        if not same(compute(), result):
            raise NotFixed(result)
        drew = drew and generators.mark() != before
    if drew and on_main_thread:
        raise NotFixed(result)
    return result, not drew
