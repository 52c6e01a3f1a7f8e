"""A fingerprint that is kept up to date."""

import os
import time
from collections.abc import Callable

from nbgpu._feed.cache.codec import Names
from nbgpu._feed.cache.files import is_file, looks_like_path
from nbgpu._feed.cache.fingerprint import Fingerprint
from nbgpu._feed.cache.tiers import Tiers


class Identity:
    """What some code or object is now. Make a new one when it `is_outdated`."""

    def __init__(self, fingerprint: Fingerprint, started: float, tiers: Tiers) -> None:
        self.digest = self.known = fingerprint.finish()
        self.names = Names(fingerprint.classes, fingerprint.parts)
        self.class_names = Names(fingerprint.classes)
        self.generators, self.may_hide_draws = fingerprint.generators, fingerprint.may_hide_draws
        self.files = [p for p in {*fingerprint.paths} if looks_like_path(p) and is_file(p)]
        self.opaque = fingerprint.opaque if tiers.options.key is None else []
        self._changes, self._changes_itself = fingerprint.changes, False
        self._changes.accept()
        self._made = time.perf_counter()
        self.cost = self._made - started

    @classmethod
    def of(
        cls,
        describe: Callable[[Fingerprint], None],
        tiers: Tiers,
        last: "Identity | None",
        cuts: dict[int, int] | None = None,
    ) -> "Identity":
        started, fingerprint = time.perf_counter(), Fingerprint(cuts)
        describe(fingerprint)
        identity = cls(fingerprint, started, tiers)
        if not identity.opaque:
            return identity
        same_objects = last and [*map(id, last.opaque)] == [*map(id, identity.opaque)]
        # Nothing can be said to equal such an object but itself.
        is_same = last and same_objects and last.known == identity.known
        identity.digest = last.digest if last and is_same else os.urandom(16)
        if last is None and (tiers.options.folder or cuts is None):
            tiers.warn(
                "odd state",
                f"nbgpu.cache cannot look inside a {type(identity.opaque[0]).__name__} that the "
                "items depend on, so other processes will not find them. Pass key='a name', and "
                "change the name whenever that object changes.",
            )
        return identity

    def is_outdated(self, patience: float = float("inf")) -> bool:
        """An edit inside a long array or table shows only in a new fingerprint.

        So one is due after `patience` times as long as this one took.
        """
        is_due = time.perf_counter() - self._made > patience * self.cost
        return (is_due and not self._changes_itself) or self._changes.any()

    def absorb(self) -> None:
        """What a computation changes, such as a file opened on first use, is not a new setting."""
        if self._changes.any():
            self._changes_itself = True
            self._changes.accept()
