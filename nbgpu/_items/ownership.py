"""Telling the user's own code, classes and modules from those of libraries."""

import sys
import types
from typing import Any, TypeGuard

from nbgpu._user_code.source import is_users_file


def is_users(code: types.CodeType) -> bool:
    return is_users_file(code.co_filename)


def is_users_function(function: object) -> TypeGuard[types.FunctionType]:
    return isinstance(function, types.FunctionType) and is_users(function.__code__)


def is_users_module(module: Any) -> bool:
    attributes = getattr(module, "__dict__", {})
    if file := attributes.get("__file__"):
        return attributes.get("__name__") == "__main__" or is_users_file(file)
    return module is None or attributes.get("__name__") in ("__main__", "__mp_main__")


def is_users_class(kind: type) -> bool:
    if kind.__module__ == "builtins":  # also the module of a class made by `exec`
        return hasattr(kind, "__weakref__") and kind.__flags__ & (1 << 8) == 0
    return is_users_module(sys.modules.get(kind.__module__))
