"""Which outside names a function reads, from its bytecode: a cell's source is not always there."""

import dis
import functools
import types
from collections.abc import Iterable
from typing import NamedTuple

from nbgpu._items.ownership import is_users_function

Chain = tuple[str, ...]  # `self.config.size`
Load = tuple[bool, Chain]  # the flag is true for a global

_ASIDE = {"__init__", "__eq__", "__repr__"}  # which a dataclass has, even in a library
_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME"}
_STORE = {"STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF"}
_SEEDED = {"default_rng", "Random", "RandomState", "seed", "SeedSequence", "PCG64"}
_ENTROPY = {"SystemRandom", "secrets", "urandom", "uuid4", "time_ns"}
_COPYING = {"array", "astype", "clone", "copy", "deepcopy", "tensor"}
_TALLY = {"add", "add_", "append", "extend", "put", "touch", "update", "write"}


class Uses(NamedTuple):
    """What a function does with names from outside itself."""

    reads: dict[Load, int]  # in order, each with its first line
    writes: set[Chain]
    tallies: set[Chain]  # of those, what it only counts or logs in, as in `self.reads += 1`
    logging_calls: dict[Load, list[Load]]  # such as `log.append(x)`, with the reads left out
    written_names: set[str]  # the last of each of those chains, and every attribute that it sets
    rebinds: set[str]  # globals and closure variables
    globals: set[str]
    names: set[str]  # the last of each chain that starts at a global or an import
    imports: list[str]
    hidden_draws: list[str]  # sources of randomness that no generator's state would show


@functools.lru_cache(maxsize=1024)
def uses(code: types.CodeType) -> Uses:
    found = Uses({}, set(), set(), {}, set(), set(), set(), set(), [], [])
    for part in nested(code):
        steps = _instructions(part)
        stores = {_start(step) for step in steps if step.opname in _STORE} - {None}
        loads = []
        for place, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                found.imports.append(step.argval)
            if step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                found.rebinds.add(step.argval)
            if step.opname == "STORE_ATTR":
                found.written_names.add(step.argval)
            if _is_entropy(steps, place):
                found.hidden_draws.append(step.argval)
            names = _loaded(step, part)
            for number, name in enumerate(names, 1):
                chain = (name, *_attributes(steps, place + 1)) if number == len(names) else (name,)
                loads.append((step, chain, len(names) == 1))
        written: dict[tuple[int, Chain], Load] = {
            (_line(step), chain[:-1] if chain[-1] in _TALLY else chain): (_is_global(step), chain)
            for step, chain, alone in loads
            if alone and (_start(step) in stores or _is_statement(step, chain, steps))
        }
        found.writes.update(chain for _, chain in written)
        for step, chain, _ in loads:
            load, line = (_is_global(step), chain), _line(step)
            found.globals.update(chain[:1] if load[0] else ())
            found.names.update(chain[-1:] if load[0] or chain[0] in found.imports else ())
            # `counts[key] = counts.get(key, 0) + 1` reads only what it writes.
            if write := written.get((line, chain)) or written.get((line, chain[:-1] or chain)):
                if write[1][-1] in _TALLY:
                    found.logging_calls.setdefault(write, []).append(load)
            else:
                found.reads[load] = min(line, found.reads.get(load, line))
    read = {chain[:n] for _, chain in found.reads for n in range(1, len(chain) + 1)}
    found.writes.update((name,) for name in found.rebinds)
    found.written_names.update(chain[-1] for chain in found.writes)
    found.tallies.update(found.writes - read)
    return found


@functools.lru_cache(maxsize=1024)
def edited_through_locals(code: types.CodeType) -> set[str]:
    """What a function may edit through a variable, as `data` in `x = self.data[i]; x /= 255`."""
    steps = _instructions(code)
    edits = {_start(step) for step in steps if _is_edit(step)}
    edited, sources, on_line = set[str](), dict[str, set[str]](), dict[int, set[str]]()
    for place, step in enumerate(steps):
        named = on_line.setdefault(_line(step), set())
        if step.opname.startswith("STORE_FAST"):
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            sources |= dict.fromkeys(names, set() if named & _COPYING else {*named})
        named.update([step.argval] if step.opname in _ATTRIBUTE | _GLOBAL else ())
        for name in _loaded(step, code):
            named.update(sources.get(name, ()))
            is_method = any(method.endswith("_") for method in _attributes(steps, place + 1))
            edited.update(sources.get(name, ()) if is_method or _start(step) in edits else ())
    return edited


def nested(code: types.CodeType) -> list[types.CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    codes = [code]
    for outer in codes:
        codes += [inner for inner in outer.co_consts if isinstance(inner, types.CodeType)]
    return codes


@functools.lru_cache(maxsize=1024)
def instructions_in(code: types.CodeType) -> frozenset[str]:
    """The names of the code's instructions, in its inner functions and comprehensions too."""
    return frozenset(step.opname for part in nested(code) for step in dis.get_instructions(part))


def runs_any(parts: Iterable[object], instruction: str) -> bool:
    """Whether the user's code among these has an instruction with this in its name."""
    codes = (f.__code__ for f in filter(is_users_function, parts) if f.__name__ not in _ASIDE)
    return any(instruction in name for code in codes for name in instructions_in(code))


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _loaded(step: dis.Instruction, code: types.CodeType) -> list[str]:
    """The outside names and variables that an instruction loads.

    From 3.13 on, one instruction may load two variables, or store one and load another.
    """
    if step.opname in _GLOBAL or step.opname == "LOAD_DEREF":
        return [step.argval]
    if "LOAD_FAST" not in step.opname:
        return []
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    names = names[1:] if step.opname.startswith("STORE") else names
    return [name for name in names if name not in code.co_cellvars + code.co_freevars]


def _attributes(steps: list[dis.Instruction], place: int) -> list[str]:
    names = []
    for step, following in zip(steps[place:], steps[place + 1 :], strict=False):
        if step.opname in _ATTRIBUTE or step.opname == "STORE_ATTR":
            names.append(step.argval)
        is_increment = step.opname == "COPY" and following.opname == "LOAD_ATTR"
        if not (step.opname in _ATTRIBUTE or is_increment):
            break
    return names


def _is_statement(load: dis.Instruction, chain: Chain, steps: list[dis.Instruction]) -> bool:
    """Whether a call only adds to a tally.

    `calls.append(path)` is a tally; `torch.add(a, b)`, whose result is used, is not.
    """
    return (
        len(chain) > 1
        and chain[-1] in _TALLY
        and any(step.opname == "POP_TOP" and _start(step) == _start(load) for step in steps)
    )


def _is_edit(step: dis.Instruction) -> bool:
    is_augmented = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    return is_augmented or step.opname in ("STORE_SUBSCR", "STORE_SLICE")


def _is_entropy(steps: list[dis.Instruction], place: int) -> bool:
    step = steps[place]
    if step.opname not in _ATTRIBUTE | _GLOBAL:
        return False
    if step.argval not in _SEEDED:
        return step.argval in _ENTROPY
    # Called with nothing, or with None.
    after = next(s for s in steps[place + 1 :] if s.opname != "PUSH_NULL")
    return after.arg == 0 if after.opname in ("CALL", "PRECALL") else after.argrepr == "None"


def _is_global(step: dis.Instruction) -> bool:
    return step.opname in _GLOBAL


def _line(step: dis.Instruction) -> int:
    return (step.positions and step.positions.lineno) or 0


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    where = step.positions
    return (where.lineno, where.col_offset) if where and where.col_offset is not None else None
