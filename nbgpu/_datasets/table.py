"""What every table offers, be it text, parquet or a DataFrame."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nbgpu._datasets.names import words

if TYPE_CHECKING:
    from pandas import DataFrame

SAMPLE_ROWS = 200
# Column names that say "label", the plainest first.
LABEL_NAMES = (
    {"label", "labels", "target", "targets", "class", "classes"}
    | {"classname", "classlabel", "labelname"},
    {"classid", "labelid"},
    {"species", "breed", "digit", "outcome", "diagnosis", "category", "variety"},
    {"y"},
)
ANY_LABEL_NAME = set().union(*LABEL_NAMES)

Row = tuple[str, list[str]]  # where it is, such as "line 7", and its cells as text


@dataclass(frozen=True)
class Table(ABC):
    """A table's columns, with its first rows as `sample`. Messages call it `path`."""

    path: str
    header: list[str] | None
    sample: list[Row]

    @property
    def names(self) -> list[str]:
        return self.header or [str(index) for index in range(len(self.sample[0][1]))]

    def option(self, column: int) -> str | int:
        """What the user writes for a column in `label=` or `features=`."""
        return self.header[column] if self.header else column

    def sample_cells(self, *columns: int) -> list[str]:
        return [cells[column] for _, cells in self.sample for column in columns]

    @abstractmethod
    def counts(self) -> Iterator[int]:
        """Growing counts of its rows, so that a vast table is refused early. The last is enough."""

    @abstractmethod
    def rows(self, start: int = 0) -> Iterator[Row]:
        """Its rows as text, which is slow."""

    @abstractmethod
    def blocks(self, as_text: list[int], decimal: str) -> Iterator["DataFrame"]:
        """Its rows, many at a time, with the columns numbered from 0."""


def simplify(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return "".join(words(name)) or name
