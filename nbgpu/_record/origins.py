"""Remembers which of the user's calls built a loader, for those that no variable holds."""

import ast
import functools
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from nbgpu._record.lines.stacks import Stack, capture, position
from nbgpu._record.patches import Patches
from nbgpu._record.recording import Binding
from nbgpu._record.torch_private import uncompiled
from nbgpu._record.user_code import binding_at, parse, source_of
from nbgpu._whose import is_users_text

_stacks: WeakKeyDictionary[Any, Stack] = WeakKeyDictionary()


def note_origins(patches: Patches) -> None:
    def noting(original: Any) -> Any:
        @uncompiled
        @functools.wraps(original)
        def build(loader: Any, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            original(loader, *args, **kwargs)
            with suppress(TypeError):  # a subclass may have no hash
                _stacks[loader] = capture(sys._getframe(1))

        return build

    patches.wrap(DataLoader, "__init__", noting)


def origin_of(loader: Any) -> Binding | None:
    """The call of the loader's own class. There is none if a library built it."""
    for code, offset, module in _stacks.get(loader, ()) if isinstance(loader, DataLoader) else ():
        if not is_users_text(code.co_filename):
            continue
        source, where = source_of(code.co_filename), position(code, offset)
        for node in ast.walk(parse(source)):
            if (
                isinstance(node, ast.Call)
                and (node.end_lineno, node.end_col_offset) == (where[1], where[3])
                and ast.unparse(node.func).rpartition(".")[2] == type(loader).__name__
            ):
                binding = binding_at(ast.get_source_segment(source, node) or "", code, node.lineno)
                binding.is_call = True
                binding.imported = hasattr(sys.modules.get(module), "nbgpu")
                return binding
    return None
