"""Random `__getitem__` functions, whose every step leaves a trace in a log.

They keep to what the rewriter promises. Settings must be read on resuming, so it reads a callee,
a subscripted object and whatever a call is not handed after that call. So no call here changes
those, and no bare read or operator fails on the left of a call.
"""

import random
import textwrap


class Failure(Exception):
    pass


class Logging:
    """The dataset. `cursor` and `queue` are changed by its methods."""

    def __init__(self, log, inner=None):
        self.log, self.inner, self.cursor, self.queue = log, inner, 0, [1, 2]

    def advance(self, *args, **kwargs):
        self.log.append(("advance", self.cursor, repr(args), repr(kwargs)))
        self.cursor += 1
        self.queue.append(self.queue.pop(0) + 1)
        return len(self.log)

    def check(self, value):
        self.log.append(("check", value))
        if value % 3 == 0:
            raise Failure(value)
        return value

    def __getitem__(self, key):
        self.log.append(("get", repr(key)))
        return len(self.log)

    def __setitem__(self, key, value):
        self.log.append(("set", key, value))

    def __enter__(self):
        return self.advance("enter")

    def __exit__(self, kind, *_):
        self.log.append(("exit", kind))
        return kind is Failure and self.cursor % 2 == 0


def environment():
    """A new dataset, and the globals that its function needs."""
    log = []

    def note(*args, **kwargs):
        log.append(("note", repr(args), repr(kwargs)))
        return len(log)

    names = {"note": note, "bump": Logging.advance, "table": Logging(log), "Failure": Failure}
    return Logging(log, Logging(log)), names | {"total": 0}


# E is an expression, V a variable, and B an indented block.
LEAVES = ("V", "V", "i", "1", "2", "self.cursor", "self.inner.cursor", "total")
EXPRESSIONS = (
    *("note(E)", "note(E, E)", "note(E, key=E)", "note(*[E, E], E)", "note(E, **{'key': E})"),
    *("self.advance(E)", "self.advance()", "self.inner.advance(E)", "self.check(E)"),
    *("bump(self, E)", "bump(self=self.inner)", "note(*self.queue, E)"),
    *("table[E]", "table[E:E]", "table[E, E]", "[E, E][E % 2]", "(E + E)", "(E - 2 * E)", "(-E)"),
    *("note((E, E))", "note({'a': E, 'b': E})", "note({E: E, E: E})", "note({**{E: E}, E: E})"),
    *("(E if E % 2 else E)", "(E % 2 and E)", "(E % 2 or E)", "(E < E < E)", "(V := E)"),
    *("note(f'{V}{table[V]}', E)", "note([note(n, V) for n in range(2)], E)"),
    *("sum(self.advance(n, V) for n in range(2))", "(lambda n: note(n, V))(E)"),
)
STATEMENTS = (
    *("V = E", "V = E", "V = V = E", "V: int = E", "V += E", "V, V = E, E", "V, *rest = E, E, E"),
    *("self.cursor = E", "self.cursor += E", "table[E] = E", "table[E] += E", "V, table[V] = E, E"),
    *("total += E", "E", "E", "spare = E", "del spare", "note(spare)", "assert E % 7"),
    *("later = lambda: note(V)\nV = E\nV = later()", "if E % 4 == 0:\n    raise Failure(E)"),
    *("if E % 3 == 0:\n    return E, E", "if E % 5 == 0:\n    return"),
    "def change():\n    nonlocal a\n    a += 1\n    return a\nV = a + change() + E",
)
COMPOUNDS = (
    *("if E % 2:\nB", "if E % 2:\nB\nelse:\nB", "if E % 2:\nB\nelif E % 2:\nB\nelse:\nB"),
    *("for V in (E, E):\nB", "for V in range(2):\nB\n    if E % 2: break\nelse:\nB"),
    *("while note() % 3 == 0 and len(self.log) < 60:\nB", "with self as V:\nB"),
    *("try:\nB\nexcept Failure:\nB", "try:\nB\nexcept Failure as error:\n    V = error.args[0]"),
    *("try:\nB\nexcept (Failure, NameError):\nB\nelse:\nB", "try:\nB\nfinally:\nB"),
    "try:\nB\nexcept Failure:\nB\n    raise",
)


def source(seed):
    dice = random.Random(seed)

    def filled(template, depth):
        pieces = {
            "V": lambda: dice.choice("abc"),
            "E": lambda: expression(dice.randint(0, 2) if depth is None else depth),
            "B": lambda: block(dice.randint(1, 2), nests=dice.random() < 0.3),
        }
        return "".join(
            pieces[letter]() if letter in pieces and following != "r" else letter  # not NameError
            for letter, following in zip(template, template[1:] + " ", strict=True)
        )

    def expression(depth):
        options = EXPRESSIONS if depth else LEAVES
        return filled(dice.choice(options), dice.randrange(depth) if depth else 0)

    def block(length, nests):
        kinds = (COMPOUNDS if nests and dice.random() < 0.4 else STATEMENTS for _ in range(length))
        return textwrap.indent("\n".join(filled(dice.choice(k), None) for k in kinds), "    ")

    return (
        "def __getitem__(self, i):\n    global total\n    a, b, c = i, 1, 2\n"
        + "    spare = 0\n" * (dice.random() < 0.8)
        + block(dice.randint(1, 4), nests=True)
        + filled("\n    return E, E, V\n", None)
    )
