"""The magic's commands."""

import argparse
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from IPython.display import display

from nbgpu._errors import NbgpuError
from nbgpu._magics import choosing
from nbgpu._magics.cells import EveryCell, run_cell
from nbgpu._run import Run, compare
from nbgpu._run.comparison import Comparison
from nbgpu._run.watching import Watch
from nbgpu._show.displays import DISPLAYS
from nbgpu._show.fix_text import diff_text
from nbgpu._show.machine import machine_text
from nbgpu._show.report_text import printable
from nbgpu._user_code.cells import edited_cell

USAGE = """\
%%gpu [name] [--seconds N] [--show picture|text]   watch this cell
%gpu on [--show ...], %gpu off                     watch every cell
%gpu                                               describe this machine
%gpu report [name] [--save PATH]                   show a run again
%gpu compare [names] [--save PATH]                 show runs side by side
%gpu fix [name]                                    turn this line into a run's fix
%gpu load [name or path]                           put a dataset on the GPU"""
_OPTIONS: dict[str, dict[str, Any]] = {
    "names": {"nargs": "*"},
    "--seconds": {"type": float},
    "--show": {"choices": list(DISPLAYS), "default": True},
    "--save": {},
}

# How `%gpu on` showed runs, by the cell that unloaded it: `%reload_ext` loads again in that cell.
_unloaded: dict[int, bool | str] = {}


def register(shell: InteractiveShell) -> None:
    unregister(shell)
    shell.register_magics(magics := GpuMagics(shell))
    if show := _unloaded.pop(shell.execution_count, False):
        magics.every_cell.turn_on(show)
    shell.user_ns.setdefault("nbgpu", sys.modules["nbgpu"])  # for the fixes that verdicts write


def unregister(shell: InteractiveShell) -> None:
    manager = shell.magics_manager
    if magics := manager.registry.pop(GpuMagics.__name__, None):
        _unloaded[shell.execution_count] = magics.every_cell.show
        magics.every_cell.turn_off()
        for table in manager.magics.values():
            table.pop("gpu", None)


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
        with _refusing_in_one_line():
            if cell is None:
                command, _, rest = line.strip().partition(" ")
                return self._run_command(command, rest)
            options = _parse(line, "names", "--seconds", "--show")
            watch = Watch(" ".join(options.names) or None, options.show, options.seconds)
        return run_cell(self._shell, cell, watch)

    gpu.__doc__ = f"See why the GPU is idle.\n\n{USAGE}"

    def _run_command(self, command: str, rest: str) -> None:
        match command:
            case "":
                print(machine_text())
            case "on":
                self.every_cell.turn_on(_parse(rest, "--show").show)
            case "off":
                _parse(rest)
                self.every_cell.turn_off()
            case "report":
                options = _parse(rest, "names", "--save")
                _show(choosing.find(" ".join(options.names)), options.save)
            case "compare":
                options = _parse(rest, "names", "--save")
                chosen = choosing.to_compare(options.names)
                _show(compare(*chosen), options.save)
                if not options.names and (left_out := choosing.passed_over(chosen)):
                    print(printable(left_out))
            case "fix":
                self._write_fix(choosing.to_fix(" ".join(_parse(rest, "names").names)))
            case "load":
                from nbgpu._magics.picker import pick

                pick(self._shell, rest.strip())
            case _:
                raise UsageError(f"%gpu has no command {command!r}. Usage:\n{USAGE}")

    def _write_fix(self, run: Run) -> None:
        findings = run.findings
        if finding := next((each for each in findings if each.fix), None):
            assert self._shell.history_manager
            cells = self._shell.history_manager.input_hist_raw
            edits = [edit for edit in finding._edits if not edit.hunks]
            if diff := diff_text(finding):
                print(f"{diff}\nThen restart the kernel, so that it is imported again.")
            if edits or not diff:
                code = edited_cell(cells, edits, self._shell.transform_cell) or finding.fix or ""
                in_place = _in_place_of_magic(cells[-1], code)
                self._shell.set_next_input(in_place or code, replace=bool(in_place))
                print(
                    f"The fix is in {'this' if in_place else 'a new'} cell. Run it to apply it."
                )
        elif not findings:
            print("That run was too short to judge, so there is no fix.")
        else:
            words = f"{findings[0].message} {findings[0].advice or ''}"
            print(f"There is no code to write. {printable(words)}")


def _in_place_of_magic(cell: str, code: str) -> str | None:
    """The cell with `code` for its `%gpu fix`, as `%load` does, so that Run All adds nothing."""
    before, *after = re.split(r"(?m)^%gpu +fix\b.*$", cell, maxsplit=1)
    if not after:
        return None
    if not code.lstrip().startswith("%%"):
        return before + code + after[0]
    # A cell magic must come first, and takes the whole cell.
    others = [line for line in (before + after[0]).splitlines() if line.strip()]
    return "\n".join([code, *others]) if all(line[0] == "#" for line in others) else None


def _show(shown: Run | Comparison, path: str | None) -> None:
    display(shown)
    if path:
        print(f"Wrote {printable(str(shown.save(path)))}")


@contextmanager
def _refusing_in_one_line() -> Iterator[None]:
    """Shows a refusal without its traceback: no code of the user's is in it."""
    try:
        yield
    except NbgpuError as error:
        lines = [f"NbgpuError: {error}"]
        vars(error)["_render_traceback_"] = lambda: lines  # IPython's hook for this
        raise
