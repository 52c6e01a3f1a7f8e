"""A finished fingerprint, which knows when it is out of date."""

import os

from nbgpu._items.file_tracking import is_file, looks_like_path
from nbgpu._items.fingerprint import Fingerprint
from nbgpu._stores.cache.codec import Names
from nbgpu._stores.cache.tiers import Tiers


class Identity:
    """What some code or object is now. `last` is what it was before it changed, if known."""

    def __init__(
        self, fingerprint: Fingerprint, tiers: Tiers, last: "Identity | None", *, warns: bool = True
    ) -> None:
        self.digest = self._known = fingerprint.finish()
        self.names = Names(fingerprint.classes, fingerprint.parts)
        self.class_names = Names(fingerprint.classes)
        self.generators, self.builtins = fingerprint.generators, fingerprint.builtins
        self.called, self.may_hide_draws = fingerprint.names, fingerprint.may_hide_draws
        self.files = [p for p in {*fingerprint.paths} if looks_like_path(p) and is_file(p)]
        self.changes, self._tiers, self.changes_itself = fingerprint.changes, tiers, False
        self.changes.start()
        self._opaque: list[object] = fingerprint.opaque if tiers.options.key is None else []
        if self._opaque:  # nothing can be said to equal such an object but itself
            same_objects = last and [*map(id, last._opaque)] == [*map(id, self._opaque)]
            is_same = last and same_objects and last._known == self._known
            self.digest = last.digest if last and is_same else os.urandom(16)
        if self._opaque and warns and last is None:
            tiers.warn(
                "odd state",
                f"nbgpu.cache cannot look inside a {type(self._opaque[0]).__name__} that the "
                "items depend on, so other processes and later runs will compute them again. Pass "
                "key='a name', and change the name whenever that object changes.",
            )

    def is_outdated(self, index: int | None = None, *, thorough: bool = False) -> bool:
        if self.changes_itself:
            change = self.changes.quick()
        else:
            change = self.changes.thorough() if thorough else self.changes.poll(index)
        # Only with a folder do records know their own files.
        if change and self._tiers.disk is None and not self.changes.files_are_same():
            self._tiers.clear()
        return change is not None

    def accept(self) -> bool:
        """Accepts what a computation has changed, such as a memo. True if it did so before too."""
        if not self.changes.quick():
            return False
        self.changes.accept()
        again, self.changes_itself = self.changes_itself, True
        return again
