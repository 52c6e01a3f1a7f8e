"""Running one cell, or every cell, under a watch."""

import ast
from typing import Any

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

from nbgpu._run.watching import Watch


def run_cell(shell: Any, cell: str, watch: Watch) -> Any:
    """Run a `%%gpu` cell's body as the shell would, and give its last expression's value.

    `shell.run_cell` would swallow errors, and "Run All" would carry on past them.
    """
    __tracebackhide__ = True
    # Lines are numbered as in the cell, where the magic is the first and blank ones count.
    blank_lines = cell[: len(cell) - len(cell.lstrip())].count("\n")
    source = "\n" * (1 + blank_lines) + shell.transform_cell(cell)
    # IPython versions differ on whether `execution_count` has moved on by now.
    file = shell.compile.cache(source, len(shell.history_manager.input_hist_raw) - 1)
    tree = shell.transform_ast(shell.compile.ast_parse(source, file))
    value = None
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        last_line = source.split("\n")[(last.end_lineno or 1) - 1].encode()
        if not last_line[last.end_col_offset :].strip().startswith(b";"):
            tree.body.pop()
            value = shell.compile(ast.Expression(last.value), file, "eval")
    body = shell.compile(tree, file, "exec")
    with watch:
        exec(body, shell.user_global_ns, shell.user_ns)
        return eval(value, shell.user_global_ns, shell.user_ns) if value else None
    return None  # a trial ended


class EveryCell:
    """Watches every cell, for `%gpu on`."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self.show: bool | str = False  # False while it is off
        self._watch: Watch | None = None
        self._depth = 0  # magics such as %%capture run cells within cells
        self._events: dict[str, Any] = {"pre_run_cell": self._begin, "post_run_cell": self._end}

    def turn_on(self, show: bool | str) -> None:
        if not self.show:
            for event, callback in self._events.items():
                self._shell.events.register(event, callback)
        self.show = show

    def turn_off(self) -> None:
        if self.show:
            for event, callback in self._events.items():
                self._shell.events.unregister(event, callback)
        self.show, self._depth = False, 0
        self._close(None)

    def _begin(self, info: ExecutionInfo) -> None:
        self._depth += 1
        if self._depth == 1 and not (info.raw_cell or "").lstrip().startswith("%%gpu"):
            self._close(None)  # in case an interrupt kept the last cell's watch from ending
            self._watch = Watch(None, self.show, lazy=True)
            self._watch.__enter__()

    def _end(self, result: ExecutionResult | None) -> None:
        self._depth = max(0, self._depth - 1)
        if not self._depth:
            self._close(result.error_in_exec if result else None)

    def _close(self, error: BaseException | None) -> None:
        if self._watch:
            self._watch.stop(error)
            self._watch = None
