"""The magic's commands."""

import argparse
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from IPython.display import display

from nbgpu._magics.cells import EveryCell, run_cell
from nbgpu._run import Run, compare, runs
from nbgpu._run.watching import Watch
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
_OPTIONS: dict[str, dict[str, Any]] = {
    "names": {"nargs": "*"},
    "--seconds": {"type": float},
    "--show": {"choices": WAYS, "default": True},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Usage:\n{USAGE}")


def _parse(line: str, *options: str) -> argparse.Namespace:
    """Reads a command's words. It takes only the named `options`."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for option in options:
        parser.add_argument(option, **_OPTIONS[option])
    try:
        words = shlex.split(line)
    except ValueError:  # a name with an apostrophe
        words = line.split()
    return parser.parse_intermixed_args(words)


@magics_class
class GpuMagics(Magics):
    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self.every_cell = EveryCell(shell)
        self._shell = shell

    @no_var_expand
    @line_cell_magic
    def gpu(self, line: str, cell: str | None = None) -> Any:
        __tracebackhide__ = True
        if cell is not None:
            options = _parse(line, "names", "--seconds", "--show")
            name = " ".join(options.names) or None
            return run_cell(self._shell, cell, Watch(name, options.show, options.seconds))
        command, _, rest = line.strip().partition(" ")
        match command:
            case "":
                print(machine_text())
            case "on":
                self.every_cell.turn_on(_parse(rest, "--show").show)
            case "off":
                _parse(rest)
                self.every_cell.turn_off()
            case "report":
                display(_find(" ".join(_parse(rest, "names").names)))
            case "compare":
                display(compare(*_pair(_parse(rest, "names").names)))
            case "fix":
                name = " ".join(_parse(rest, "names").names)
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
            assert self._shell.history_manager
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
    """The runs, without cells that only peeked at a batch or failed before their second."""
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
