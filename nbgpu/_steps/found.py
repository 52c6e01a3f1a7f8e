"""The batch size that was found, and accumulating it into larger updates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbgpu._sources.lookup import fastai_adapter
from nbgpu._steps.batches import counted, training_loader
from nbgpu._steps.trials import Trial
from nbgpu._units import format_bytes, format_count

_PLAIN_LOOP = """\
    for group in found.groups(train_dl):
        for (x, y), share in group:
            (loss_fn(model(x), y) * share).backward()
        optimizer.step()
        optimizer.zero_grad()"""


@dataclass(frozen=True, repr=False)
class Found:
    """Each update takes `accumulation_steps` batches of `batch_size` samples."""

    batch_size: int
    accumulation_steps: int
    trials: list[Trial]
    _own: int
    _note: str
    _is_fastai: bool

    def groups(self, loader: Any) -> Iterator[list[tuple[Any, float]]]:
        """An epoch's updates, each a list of `(batch, share)`: weigh a mean loss by its share."""
        group, samples = [], 0
        for batch, count in counted(training_loader(loader, "find_batch_size(...).groups")):
            group.append((batch, count))
            samples += count
            if samples >= self._update_size:
                yield [(batch, count / samples) for batch, count in group]
                group, samples = [], 0
        if group:
            yield [(batch, count / samples) for batch, count in group]

    def callback(self) -> Any:
        """fastai's `GradientAccumulation`, made to finish each epoch's short last group."""
        return fastai_adapter().steps.WholeAccumulation(self._update_size)

    @property
    def _update_size(self) -> int:
        return self.batch_size * self.accumulation_steps

    def __repr__(self) -> str:
        lines = ["batch size   samples/s   memory", *map(self._row, self.trials), self._note]
        lines.append(f"Use {'bs' if self._is_fastai else 'batch_size'}={self.batch_size}.")
        if self.accumulation_steps > 1:
            lines[-1] += (
                f" Accumulate {self.accumulation_steps} batches, for {self._update_size} samples "
                "in each update (`found` is this result):"
            )
            fit = "    learn.fit(epochs, cbs=found.callback())"
            lines.append(fit if self._is_fastai else _PLAIN_LOOP)
        lines.append("Batch size changes training: check the learning rate and the final score.")
        return "\n".join(lines)

    def _row(self, trial: Trial) -> str:
        size, rate, memory = trial
        remarks = ["yours"] * (size == self._own) + ["chosen"] * (size == self.batch_size)
        figures = f"{format_count(rate):>11} {format_bytes(memory or 0):>8}" if rate else None
        return f"{size:10} {figures or 'out of memory':>20}  {', '.join(remarks)}".rstrip()
