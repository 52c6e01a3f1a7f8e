"""Replacing attributes for a while."""

from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]

# Replacements that were undone while another lay on top, by id, with what each had replaced.
_buried: dict[int, tuple[object, object]] = {}


class Patches:
    """A set of replacements. Sets may overlap, and may be undone in any order."""

    def __init__(self) -> None:
        self._applied: dict[tuple[object, str], tuple[object, object]] = {}
        self._is_undone = False  # a buried replacement still runs, and must add no more

    def wrap(self, owner: object, name: str, wrapper_for: Callable[[Method], object]) -> None:
        """Wraps an attribute once, leaving base classes alone. A missing one is skipped."""
        own = vars(owner).get(name)
        original = own or getattr(owner, name, None)
        if original is not None and (owner, name) not in self._applied and not self._is_undone:
            replacement = wrapper_for(original)
            self._applied[owner, name] = (replacement, own)
            setattr(owner, name, replacement)

    def undo(self) -> None:
        """Restores what was replaced. If it is interrupted, a second call finishes the job."""
        self._is_undone = True
        for (owner, name), (replacement, original) in reversed(list(self._applied.items())):
            _buried[id(replacement)] = (replacement, original)
            while entry := _buried.get(id(vars(owner).get(name))):
                if entry[1] is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, entry[1])
                del _buried[id(entry[0])]
            del self._applied[owner, name]
