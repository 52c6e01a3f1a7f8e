"""Looking a result up, or else computing and keeping it: the step that every cache shares."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nbgpu._feed.cache.codec import Decoder, Encoder, Names
from nbgpu._feed.cache.draws import fixed_result
from nbgpu._feed.cache.files import Reading, are_current
from nbgpu._feed.cache.shelf import KEY_BYTES, Record
from nbgpu._feed.cache.tiers import Outcome, Tiers

_AUDITS = 4  # results that are searched for draws which no generator shows


@dataclass
class Job:
    """A computation, and what is known of it beforehand."""

    compute: Callable[[], Any]
    facts: Sequence[bytes]  # together they decide the result
    names: Names
    generators: Sequence[Any]
    given_files: Sequence[str] = ()
    other_files: Sequence[str] = ()
    is_suspect: bool = False  # it may be random in a way that no generator shows
    rows: slice | None = None  # the part of the result that is wanted
    wants_ram: bool = True
    is_probed: bool = False  # the guard has tried its like already


def fetch(tiers: Tiers, job: Job) -> tuple[Any, Outcome]:
    key = hashlib.blake2b(b"".join(job.facts), digest_size=KEY_BYTES).digest()
    bad: dict[Outcome, Record] = {}
    for tier, record in tiers.records(key):
        bad[tier] = record
        try:
            decoder = Decoder(record, job.names)
            if not are_current(decoder.stamps):
                continue
            result = decoder.item() if job.rows is None else decoder.rows(job.rows)
        except Exception:  # damaged, or of a class that is not loaded: it is made again
            continue
        tiers.add(tier)
        if tier == "disk" and job.wants_ram:
            tiers.promote(record, bad.get("RAM"))
        return result, tier
    result = _compute_and_keep(tiers, job, key, bad)
    return result if job.rows is None else result[job.rows], "computed"


def _compute_and_keep(tiers: Tiers, job: Job, key: bytes, bad: dict[Outcome, Record]) -> Any:
    reading = Reading(job.given_files, job.other_files)

    def compute() -> Any:
        with reading.following(closely=tiers.disk is not None):
            return job.compute()

    is_audited = not job.is_probed and tiers.count("audited") < _AUDITS
    try:
        result = fixed_result(
            compute,
            job.generators,
            is_probed=job.is_probed,
            is_audited=is_audited,
            is_suspect=job.is_suspect,
        )
    finally:
        tiers.add("computed")
    if is_audited:
        tiers.add("audited")
    try:
        encoder = Encoder(result, reading.stamps(), job.names)
        # Read back, so that a miss gives what a hit will, and no view of the dataset's own arrays.
        result = Decoder(encoder.record(), job.names).item()
    except Exception as error:
        message = f"nbgpu.cache cannot keep an item, so it is computed each time: {error}."
        tiers.warn("odd item", f"{message} Return arrays, tensors, images or plain values.")
        return result
    if encoder.pickled and tiers.disk is not None:
        tiers.warn(
            "odd item",
            f"An item holds a {encoder.pickled}, which could only go to disk as a pickle, so it "
            "is kept in RAM alone. Return arrays, tensors, images or plain values instead.",
        )
    tiers.keep(key, encoder.parts, bad, disk=not encoder.pickled, ram=job.wants_ram)
    return result
