"""A function that is paused and resumed does what the original does, in the same order.

NBGPU_TEST_FUNCTIONS sets how many random functions are tried.
"""

import itertools
import linecache
import os
import types

import pytest
import torch

import nbgpu
from nbgpu._items.pipelines import Call
from nbgpu._items.split.resumable import Pause, Resumable
from tests.split import functions

FUNCTIONS = int(os.environ.get("NBGPU_TEST_FUNCTIONS", "150"))


class NotUsed(Exception):
    """No fix splits so: the pause cannot be stored, or its call fails before it is begun."""


class Subject:
    """A function, compiled from text that `inspect` can find."""

    def __init__(self, text):
        name = "<rewritten>"
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
        self.names = {}
        exec(compile(text, name, "exec"), self.names)
        self.function = self.names["__getitem__"]
        self.resumable = Resumable(self.function)

    def outcome(self, read, index):
        """The result or error of a reading from a new dataset, and all of its side effects."""
        dataset, names = functions.environment()
        self.names.update(names)
        try:
            result = read(dataset, index)
        except (functions.Failure, AssertionError, NameError) as error:
            result = repr(error)
        return result, dataset.log, dataset.cursor, dataset.inner.cursor, self.names["total"]

    def points(self, index):
        """The stopping points that a reading passes, and its outcome when it stops at none."""
        passed = []
        return passed, self.outcome(
            lambda *args: self.resumable.run(Call(args, {}), passed.append), index
        )

    def pause(self, point, *args):
        return self.resumable.run(Call(args, {}), lambda reached: reached == point)

    def split_at(self, point, *, begins_call):
        def read(*args):
            pause = self.pause(point, *args)
            try:
                pending = self.resumable.pending_call(pause) if begins_call else None
            except Exception as error:
                if self.resumable.handles_errors_at(pause):
                    raise NotUsed from error
                raise
            pause = self.resumable.trimmed(pause, call_begun=bool(pending))
            held = [*pause.variables.values(), *(pending[:1] if pending else ())]
            if any(_is_local_function(value, self.names) for value in held):
                raise NotUsed
            finish = pending and (lambda: pending[0](*pending[1].args, **pending[1].kwargs))
            return self.resumable.resume(pause, finish)

        return read


def _is_local_function(value, home):
    return isinstance(value, types.FunctionType) and value.__globals__ is home


def check(text, indices=(0, 1)):
    subject = Subject(text)
    for index in indices:
        expected = subject.outcome(subject.function, index)
        points, unpaused = subject.points(index)
        assert unpaused == expected, f"item {index}, with no pause:\n{text}"
        for point, begins_call in itertools.product(points, (False, True)):
            try:
                got = subject.outcome(subject.split_at(point, begins_call=begins_call), index)
            except NotUsed:
                continue
            assert got == expected, f"item {index}, point {point}, {begins_call=}:\n{text}"


def test_random_functions():
    for seed in range(FUNCTIONS):
        check(functions.source(seed))


@pytest.mark.parametrize(
    "body",
    [
        "return self.cursor, self.advance(i)",
        "return self.inner.cursor + bump(self.inner)",
        "self.cursor += self.advance()",
        "return note(*self.queue, self.advance())",
        "return (note(1) if i else note(2)), note(3)",
        "return {note(1): note(2), note(3): note(4)}",
        "return i + note(i := 5), i",
    ],
)
def test_the_order_of_evaluation_is_kept(body):
    check(f"def __getitem__(self, i):\n    {body}\n")


def saved_at(subject, point):
    """The variables that a cache would hold, and the number of calls made by then."""
    dataset, names = functions.environment()
    subject.names.update(names)
    pause = subject.resumable.trimmed(subject.pause(point, dataset, 1), call_begun=False)
    return " ".join(sorted(pause.variables)), len(dataset.log)


@pytest.mark.parametrize(
    ("body", "released"),
    [
        (
            "return self.advance(note(table[i])), self.inner[i]",
            [
                "i self",
                "_nbgpu_1 i self",
                "_nbgpu_2 i self",
                "_nbgpu_3 i self",
                "_nbgpu_3 _nbgpu_4",
            ],
        ),
        ("return self.advance(self.inner[i])", ["i self", "_nbgpu_1 self", "_nbgpu_2"]),
        ("return note(lambda x: x[0], note(i))", ["i", "_nbgpu_1", "_nbgpu_2"]),
        ("return i + self.cursor * note(i)", ["i self", "_nbgpu_1 i self"]),
    ],
)
def test_ordinary_code_keeps_the_released_points_and_variables(body, released):
    subject = Subject(f"def __getitem__(self, i):\n    {body}\n")
    assert subject.points(1)[0] == list(range(len(released)))
    for point, variables in enumerate(released):
        assert saved_at(subject, point) == (variables, point)


def test_only_the_calls_that_would_overtake_stay_together():
    subject = Subject("def __getitem__(self, i):\n    return note(note(self.cursor, bump(self)))\n")
    assert subject.points(1)[0] == [4, 2, 3]
    assert saved_at(subject, 2) == ("_nbgpu_2", 2)


def test_a_released_pause_still_resumes_where_none_is_made_now():
    subject = Subject("def __getitem__(self, i):\n    return self.cursor, self.advance(i)\n")
    dataset, _ = functions.environment()
    released = Pause(1, {"self": dataset, "_nbgpu_1": "kept"})
    assert subject.resumable.resume(released, None) == (0, "kept")


class Forgiving:
    """Its last item has no `noise`, and is served as it is."""

    def __init__(self):
        self.rows = [types.SimpleNamespace(noise=2)] * 3 + [None]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, row = torch.full((2,), float(index)), self.rows[index]
        try:
            noise = torch.rand(row.noise)
        except AttributeError:
            noise = 0
        return x + noise


def test_an_error_in_the_arguments_of_a_paused_call_reaches_the_users_handler():
    cached = nbgpu.cache(Forgiving())
    assert not torch.equal(cached[0], cached[0])
    assert cached[3].tolist() == [3, 3]
