"""Notes which of nbgpu's quick paths an epoch takes, to show that the cases reach each."""

import pkgutil
from contextlib import ExitStack, contextmanager
from unittest import mock

_METHODS = {
    "batched steps": "nbgpu._stores.batched.rest:BatchedRest.finish",
    "photos": "nbgpu._stores.preload.augmented:_PhotoColumn.take",
    "windows": "nbgpu._stores.preload.windows.table:WindowColumn.take",
    "padding": "nbgpu._stores.preload.sequences.padding:Padding._gathered",
}


@contextmanager
def noted(taken):
    def noting(name, method):
        def call(*args, **kwargs):
            taken.add(name)
            return method(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for name, path in _METHODS.items():
            owner, _, attribute = path.rpartition(".")
            spy = noting(name, pkgutil.resolve_name(path))
            stack.enter_context(mock.patch.object(pkgutil.resolve_name(owner), attribute, spy))
        yield
