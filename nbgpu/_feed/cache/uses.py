"""Which outside names a function reads, from its bytecode: a cell's source is not always there."""

import dis
import functools
import sys
import types
from typing import Any, NamedTuple

from nbgpu._sources.parts import nested
from nbgpu._user_code.source import is_users_file

Chain = tuple[str, ...]  # `self.config.size`

_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME"}
_STORE = {"STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF"}
_SEEDED = {"default_rng", "Random", "RandomState", "seed", "SeedSequence", "PCG64"}
_ENTROPY = {"SystemRandom", "secrets", "urandom", "uuid4", "time_ns"}
_TALLY = {"add", "add_", "append", "extend", "put", "touch", "update", "write"}


class Uses(NamedTuple):
    reads: dict[tuple[bool, Chain], None]  # in order; the flag is true for a global
    tallies: set[Chain]  # what it only counts or logs in, as in `self.reads += 1`
    imports: list[str]
    hidden_draws: list[str]  # sources of randomness that no generator's state would show


@functools.lru_cache(maxsize=1024)
def uses(code: types.CodeType) -> Uses:
    found = Uses({}, set(), [], [])
    for part in nested(code):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        stores = {_start(step) for step in steps if step.opname in _STORE} - {None}
        loads = []
        for place, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                found.imports.append(step.argval)
            if _is_entropy(steps, place):
                found.hidden_draws.append(step.argval)
            names = _loaded(step, part)
            for number, name in enumerate(names, 1):
                chain = (name, *_attributes(steps, place + 1)) if number == len(names) else (name,)
                loads.append((step, chain, len(names) == 1))
        written = {
            (_line(step), chain[:-1] if chain[-1] in _TALLY else chain)
            for step, chain, alone in loads
            if alone and (_start(step) in stores or _is_statement(step, chain, steps))
        }
        found.tallies.update(chain for _, chain in written)
        for step, chain, _ in loads:
            # `counts[key] = counts.get(key, 0) + 1` reads only what it writes.
            if not {(_line(step), chain), (_line(step), chain[:-1] or chain)} & written:
                found.reads[step.opname in _GLOBAL, chain] = None
    found.tallies.difference_update(c[:n] for _, c in found.reads for n in range(1, len(c) + 1))
    return found


def class_name(kind: Any) -> str:
    """A spawned worker knows the main module by another name."""
    return f"{kind.__module__}:{kind.__qualname__}".replace("__mp_main__", "__main__")


def is_users_module(module: Any) -> bool:
    attributes = getattr(module, "__dict__", {})
    if file := attributes.get("__file__"):
        return attributes.get("__name__") == "__main__" or is_users_file(file)
    return module is None or attributes.get("__name__") in ("__main__", "__mp_main__")


def is_users_class(kind: type) -> bool:
    if kind.__module__ == "builtins":  # also the module of a class made by `exec`
        return hasattr(kind, "__weakref__") and kind.__flags__ & (1 << 8) == 0
    return is_users_module(sys.modules.get(kind.__module__))


def _loaded(step: dis.Instruction, code: types.CodeType) -> list[str]:
    """From 3.13 on, one instruction may load two variables, or store one and load another."""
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
    """`calls.append(path)` is a tally; `torch.add(a, b)`, whose result is used, is not."""
    return (
        len(chain) > 1
        and chain[-1] in _TALLY
        and any(step.opname == "POP_TOP" and _start(step) == _start(load) for step in steps)
    )


def _is_entropy(steps: list[dis.Instruction], place: int) -> bool:
    step = steps[place]
    if step.opname not in _ATTRIBUTE | _GLOBAL:
        return False
    if step.argval not in _SEEDED:
        return step.argval in _ENTROPY
    # Called with nothing, or with None.
    after = next(s for s in steps[place + 1 :] if s.opname != "PUSH_NULL")
    return after.arg == 0 if after.opname in ("CALL", "PRECALL") else after.argrepr == "None"


def _line(step: dis.Instruction) -> int | None:
    return step.positions.lineno if step.positions else None


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    where = step.positions
    return (where.lineno, where.col_offset) if where and where.col_offset is not None else None
