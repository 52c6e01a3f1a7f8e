"""The magic's commands."""

import argparse
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from IPython.display import display

from nbgpu._magics.cells import EveryCell, run_cell
from nbgpu._run import Run, compare, runs, watch
from nbgpu._show.displays import WAYS
from nbgpu._show.machine import machine_text
from nbgpu._user_code.edits import edited_cell

USAGE = """\
%%gpu [name] [--seconds N] [--show widget|picture|text]   watch this cell
%gpu on [--show ...], %gpu off                            watch every cell
%gpu                                                      describe this machine
%gpu report [name]                                        show a run again
%gpu compare [names]                                      show runs side by side
%gpu fix [name]                                           write a run's fix into a new cell
%gpu load [name or path]                                  put a dataset on the GPU"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Usage:\n{USAGE}")

    def read(self, line: str) -> argparse.Namespace:
        try:
            words = shlex.split(line)
        except ValueError:  # a name with an apostrophe
            words = line.split()
        return self.parse_intermixed_args(words)


def _parser(*options: str) -> _Parser:
    parser = _Parser(add_help=False, allow_abbrev=False)
    known: dict[str, dict[str, Any]] = {
        "names": {"nargs": "*"},
        "--seconds": {"type": float},
        "--show": {"choices": WAYS, "default": True},
    }
    for option in options:
        parser.add_argument(option, **known[option])
    return parser


@magics_class
class GpuMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.every_cell = EveryCell(shell)
        self._shell = shell

    @no_var_expand
    @line_cell_magic
    def gpu(self, line: str, cell: str | None = None) -> Any:
        __tracebackhide__ = True
        if cell is not None:
            options = _parser("names", "--seconds", "--show").read(line)
            name = " ".join(options.names) or None
            return run_cell(
                self._shell, cell, watch(name, show=options.show, seconds=options.seconds)
            )
        command, _, rest = line.strip().partition(" ")
        match command:
            case "":
                print(machine_text())
            case "on":
                self.every_cell.turn_on(_parser("--show").read(rest).show)
            case "off":
                _parser().read(rest)
                self.every_cell.turn_off()
            case "report":
                display(_find(" ".join(_parser("names").read(rest).names)))
            case "compare":
                display(compare(*_pair(_parser("names").read(rest).names)))
            case "fix":
                name = " ".join(_parser("names").read(rest).names)
                self._write_fix(_find(name) if name or not runs else _trainings()[-1])
            case "load":
                from nbgpu._magics.picker import pick

                pick(self._shell, rest.strip())
            case _:
                raise UsageError(f"%gpu has no command {command!r}. Usage:\n{USAGE}")
        return None

    gpu.__doc__ = f"See why the GPU is idle.\n\n{USAGE}"

    def _write_fix(self, run: Run) -> None:
        findings = run.findings
        if finding := next((each for each in findings if each.fix), None):
            cells = self._shell.history_manager.input_hist_raw
            cell = edited_cell(cells, finding._edits) if finding._edits else None
            self._shell.set_next_input(cell or finding.fix, replace=False)
        elif not findings:
            print("That run was too short to judge, so there is no fix.")
        else:
            print(f"There is no code to write. {findings[0].message} {findings[0].advice or ''}")


def _find(name: str) -> Run:
    """The latest run, or the latest of that name."""
    if not runs:
        raise UsageError("Nothing has been watched yet. Put %%gpu on a training cell's first line.")
    for run in reversed(runs):
        if not name or run.name == name:
            return run
    names = ", ".join(sorted({repr(run.name) for run in runs if run.name})) or "none"
    raise UsageError(f"No run is named {name!r}. Named runs: {names}. Name one with %%gpu name.")


def _trainings() -> list[Run]:
    """Without the cells that only peeked at a batch, or failed before their second."""
    return [run for run in runs if run.name or run.steps > 1] or runs


def _pair(names: list[str]) -> list[Run]:
    """The named runs; one name is compared with the latest run, and none means the last two."""
    chosen = [_find(name) for name in names]
    latest = _trainings()[-2:]
    if len(chosen) == 1 and chosen[0] is not latest[-1]:
        return [*chosen, latest[-1]]
    if len(chosen) < 2 and len(latest) < 2:
        raise UsageError("Comparing takes two runs. Watch the cell before a change, and after it.")
    return chosen if len(chosen) > 1 else latest
