"""A Python function, recompiled so that it can pause before a statement and resume there."""

import ast
import copy
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from nbgpu._items.parts import cells_of
from nbgpu._items.pipelines import Call
from nbgpu._items.split import rewrite

_PROLOGUE = "if _nbgpu_pause({0}): return _nbgpu_Pause({0}, _nbgpu_locals())"


class Pause(NamedTuple):
    """Where a function has stopped, and its variables there."""

    point: int
    variables: dict[str, Any]


class Resumable:
    """A function that can pause. Raises OSError or SyntaxError if its source cannot be had."""

    def __init__(self, function: types.FunctionType) -> None:
        self._function = function
        self._definition = _definition(function.__code__)
        self._body = rewrite.one_call_a_statement(self._definition)
        self._points = list(rewrite.stopping_points(self._body))
        prologues = {
            point: _statement(_PROLOGUE.format(number), point)
            for number, point in enumerate(self._points)
        }
        self._pausing = self._compile(
            self._definition.args, rewrite.with_prologues(self._body, prologues)
        )
        self._rests: dict[tuple[int, bool], tuple[types.CodeType, set[str]]] = {}
        self._calls: dict[int, types.CodeType] = {}

    @property
    def code(self) -> types.CodeType:
        return self._function.__code__

    def on(self, function: types.FunctionType) -> "Resumable":
        """The same code, with the globals and the closure of another copy of the function."""
        moved = copy.copy(self)
        moved._function = function
        return moved

    def line_of_last(self, points: set[int]) -> int | None:
        """Where the last of these points ends, if every call that gets so far must pass it."""
        last = self._points[max(points)] if points else None
        return last.end_lineno if last and last in self._body else None

    def run(self, call: Call, pause: Callable[[int], bool]) -> Any:
        """The function's result, or a `Pause` at the first point for which `pause` is true."""
        function = self._bind(self._pausing, pause=pause, Pause=Pause, locals=locals)
        function.__defaults__ = self._function.__defaults__
        function.__kwdefaults__ = self._function.__kwdefaults__
        return function(*call.args, **call.kwargs)

    def pending_call(self, pause: Pause) -> tuple[Any, Call] | None:
        """The function and arguments of the paused statement, if it is a call."""
        if pause.point not in self._calls:
            statement = self._points[pause.point]
            value = getattr(statement, "value", None)
            if isinstance(value, ast.Subscript):
                method = ast.Attribute(value.value, "__getitem__", ast.Load())
                value = ast.Call(method, [value.slice], [])
            if not (isinstance(statement, ast.Assign) and isinstance(value, ast.Call)):
                return None
            pack = ast.Call(ast.Name("_nbgpu_pack", ast.Load()), value.args, value.keywords)
            result = ast.Return(ast.Tuple([value.func, pack], ast.Load()))
            self._calls[pause.point] = self._resuming([ast.copy_location(result, statement)])[0]
        function = self._bind(self._calls[pause.point], pack=lambda *a, **k: Call(a, k))
        pending: tuple[Any, Call] = function(pause.variables)
        return pending

    def handles_errors_at(self, pause: Pause) -> bool:
        tries = (point for point in self._points if isinstance(point, ast.Try))
        return any(self._points[pause.point] in ast.walk(block) for block in tries)

    def trimmed(self, pause: Pause, *, call_begun: bool) -> Pause:
        """`pause` with only the variables that the rest of the function can read."""
        needed = self._rest(pause.point, call_begun)[1]
        return Pause(pause.point, {k: v for k, v in pause.variables.items() if k in needed})

    def resume(self, pause: Pause, finish_call: Callable[[], Any] | None) -> Any:
        """Runs the rest. `finish_call` stands for the paused statement's call, if that is begun."""
        code = self._rest(pause.point, finish_call is not None)[0]
        return self._bind(code, finish=finish_call)(pause.variables)

    def _rest(self, number: int, call_begun: bool) -> tuple[types.CodeType, set[str]]:
        if (number, call_begun) not in self._rests:
            first = point = self._points[number]
            if call_begun and isinstance(point, ast.Assign):
                first = _statement(f"{ast.unparse(point.targets[0])} = _nbgpu_finish()", point)
            body = rewrite.remainder(self._body, point, first)
            self._rests[number, call_begun] = self._resuming(body)
        return self._rests[number, call_begun]

    def _resuming(self, body: list[ast.stmt]) -> tuple[types.CodeType, set[str]]:
        """A function of the saved variables that runs `body`, and the variables that it needs."""
        own = {*self._pausing.co_varnames, *self._pausing.co_cellvars}
        needed = rewrite.names_needed(body, set()) & own
        scopes = [s for s in self._points if isinstance(s, ast.Global | ast.Nonlocal)]
        restores = [
            _statement(f"if {name!r} in _nbgpu_saved: {name} = _nbgpu_saved[{name!r}]", body[0])
            for name in sorted(needed)
        ]
        arguments = ast.arguments([], [ast.arg("_nbgpu_saved")], None, [], [], None, [])
        body = [*scopes, *restores, *(s for s in body if s not in scopes)]
        return self._compile(arguments, body), needed

    def _compile(self, arguments: ast.arguments, body: list[ast.stmt]) -> types.CodeType:
        """Compiles in scopes like the original's, so closures and `__private` names resolve."""
        code = self._function.__code__
        hooks = [f"_nbgpu_{name}" for name in ("pause", "Pause", "locals", "pack", "finish")]
        owner = [part for part in code.co_qualname.split(".")[:-1] if part.isidentifier()]
        module: Any = ast.parse(
            f"def scope({', '.join([*code.co_freevars, *hooks])}):\n"
            f" class _{owner[-1] if owner else ''}:\n"
            f"  def {code.co_name}(): pass"
        )
        definition = ast.copy_location(module.body[0].body[0].body[0], self._definition)
        definition.args, definition.body = arguments, body
        compiled = compile(ast.fix_missing_locations(module), code.co_filename, "exec")
        for _ in range(3):  # down through the scope and the class, to the function
            compiled = [c for c in compiled.co_consts if isinstance(c, types.CodeType)][-1]
        return compiled

    def _bind(self, code: types.CodeType, **hooks: Any) -> types.FunctionType:
        cells = cells_of(self._function)
        cells |= {f"_nbgpu_{name}": types.CellType(hook) for name, hook in hooks.items()}
        closure = tuple(cells[name] for name in code.co_freevars)
        return types.FunctionType(code, self._function.__globals__, closure=closure)


def _definition(code: types.CodeType) -> ast.FunctionDef:
    lines, first = inspect.getsourcelines(code)
    indented = lines[0][0].isspace()
    node: Any = ast.parse("if 1:\n" * indented + "".join(lines)).body[0]
    node = node.body[0] if indented else node
    is_plain = isinstance(node, ast.FunctionDef) and not code.co_flags & inspect.CO_GENERATOR
    if not is_plain or node.name != code.co_name:
        raise OSError(f"the source of {code.co_name} is not a plain function")
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None  # would be compiled as a second function, from 3.14 on
    definition: ast.FunctionDef = ast.increment_lineno(node, first - 1 - indented)
    return definition


def _statement(text: str, at: ast.stmt) -> ast.stmt:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return statement
