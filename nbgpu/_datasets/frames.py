"""Tables whose columns have types already: DataFrames and parquet files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import pandas as pd

from nbgpu._datasets.opening import damaged
from nbgpu._datasets.table import SAMPLE_ROWS, Row, Table
from nbgpu._errors import NbgpuError

_BLOCK_CELLS = 500_000


@dataclass(frozen=True)
class FrameTable(Table):
    """A table that `frames` gives piece by piece, with so many rows in each."""

    length: int
    frames: Callable[[int], Iterator[pd.DataFrame]]

    def counts(self) -> Iterator[int]:
        yield self.length

    def rows(self, start: int = 0) -> Iterator[Row]:
        done = 0
        for frame in self.blocks([], "."):
            if done + len(frame) > start:
                cells = frame.astype(object).where(frame.notna(), "").to_numpy()
                for at in range(max(0, start - done), len(frame)):
                    yield f"row {done + at:,}", [str(cell) for cell in cells[at]]
            done += len(frame)

    def blocks(self, as_text: list[int], decimal: str) -> Iterator[pd.DataFrame]:
        for frame in self.frames(max(1, _BLOCK_CELLS // len(self.names))):
            yield frame.set_axis(range(frame.shape[1]), axis=1)


def open_frame(name: str, frame: pd.DataFrame) -> Table:
    def frames(step: int) -> Iterator[pd.DataFrame]:
        return (frame.iloc[start : start + step] for start in range(0, len(frame), step))

    return _sampled(FrameTable(name, None, [], len(frame), frames))


def open_parquet(*shards: Path) -> Table:
    """One table from one or more files. pandas would read each whole, so its engine is used."""
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise NbgpuError(f"Reading {shards[0]} needs pyarrow. Run: pip install pyarrow") from error

    def frames(step: int) -> Iterator[pd.DataFrame]:
        for path in shards:
            try:
                with parquet.ParquetFile(path) as file:
                    yield from (batch.to_pandas() for batch in file.iter_batches(step))
            except (ArrowException, OSError) as error:
                raise damaged(path, error) from error

    length = 0
    for path in shards:
        try:
            length += parquet.read_metadata(path).num_rows
            if parquet.read_schema(path).names != parquet.read_schema(shards[0]).names:
                raise NbgpuError(
                    f"{shards[0]} and {path} differ in their columns. Load each alone."
                )
        except (ArrowException, OSError) as error:
            raise damaged(path, error) from error
    name = f"{shards[0]} and its {len(shards) - 1:,} other parts" if shards[1:] else str(shards[0])
    return _sampled(FrameTable(name, None, [], length, frames))


def _sampled(table: FrameTable) -> Table:
    first = next(table.frames(1), None)
    if first is None or first.empty:
        raise NbgpuError(f"{table.path} is empty. Pass a table with a row for each sample.")
    table = replace(table, header=[str(name) for name in first.columns])
    return replace(table, sample=list(islice(table.rows(), SAMPLE_ROWS)))
