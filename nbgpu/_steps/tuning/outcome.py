"""What a search found, as a table."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from nbgpu._steps.tuning.recipe import MIXED, Recipe
from nbgpu._units import format_seconds, format_table


class Row(NamedTuple):
    """One option's trial. `speed` includes the options kept before it; the plain step's is 1."""

    remark: str
    speed: float | None = None


@dataclass
class Outcome:
    """The best recipe, and how each option fared."""

    best: Recipe
    device: torch.device
    plain_seconds: float = 0.0
    speed: float = 1.0
    draws_differ: bool = False
    rows: dict[str, Row] = field(default_factory=dict)
    untried: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        rows = [["", "a step", "speed", ""], self._cells("plain", Row("", 1.0))]
        rows += [self._cells(f"+ {option}", row) for option, row in self.rows.items()]
        return "\n".join([format_table(rows, "<>><"), *self._untried(), "", *self._conclusion()])

    def _cells(self, name: str, row: Row) -> list[str]:
        if row.speed is None:
            return [name, "", "", row.remark]
        seconds = format_seconds(self.plain_seconds / row.speed)
        return [name, seconds, f"{row.speed:.2f}×", row.remark]

    def _untried(self) -> list[str]:
        options: dict[str, list[str]] = {}
        for option, reason in self.untried.items():
            options.setdefault(reason, []).append(option)
        lines = [f"  {', '.join(names)}: {reason}" for reason, names in options.items()]
        return ["Not tried", *lines] if lines else []

    def _conclusion(self) -> list[str]:
        if not self.best.options:
            return [f"Kept the plain step: on {self.device}, nothing was faster beyond noise."]
        chosen = ", ".join(self.best.options)
        lines = [f"Chose {chosen}: {self.speed:.2f}× the plain step's speed on {self.device}."]
        if MIXED in self.best:
            lines.append("Mixed precision changes the results a little: check the final score.")
        else:
            lines.append("Its loss and gradients match the plain step's, apart from rounding.")
        if self.draws_differ:
            lines.append("That was checked with dropout off: it now drops other random units.")
        return lines
