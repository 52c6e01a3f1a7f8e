"""No tensor of ours lands where `torch.set_default_device` happens to point."""

import ast

from torch.utils._device import _device_constructors

from tests.conftest import ROOT

FACTORIES = {f"torch.{function.__name__}" for function in _device_constructors()}


def test_every_new_tensor_names_its_device():
    calls = [
        (path.relative_to(ROOT), node)
        for path in sorted(ROOT.glob("nbgpu/**/*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in FACTORIES
    ]
    assert calls
    assert not [
        f"{path}:{call.lineno}"
        for path, call in calls
        if "device" not in (keyword.arg for keyword in call.keywords)
    ]
