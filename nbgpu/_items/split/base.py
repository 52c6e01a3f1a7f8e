"""What every split offers."""

from collections.abc import Mapping
from typing import Protocol

from nbgpu._items.source import Item, Source

Versions = Mapping[int, object]  # the parts of one copy of a source, by the ids of another's


class Split(Protocol):
    """`rest(fixed(index))` is the item. `fixed` draws nothing, so its result may be kept."""

    def fixed(self, index: int) -> Item: ...

    def rest(self, kept: Item) -> Item: ...

    def saves_work(self, index: int) -> bool:
        """Whether the fixed part does more than look up what is in memory already."""

    def on(self, source: Source, versions: Versions) -> "Split":
        """The same split on another copy of its source."""


class Whole:
    """The split of an item that has no random step: all of it is fixed."""

    def __init__(self, source: Source) -> None:
        self.fixed = source.read

    def rest(self, kept: Item) -> Item:
        return kept

    def saves_work(self, index: int) -> bool:
        return True

    def on(self, source: Source, versions: Versions) -> "Whole":
        return Whole(source)
