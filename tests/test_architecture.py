"""What the import contract cannot say: which words stay in which package."""

import ast

import pytest

from tests.conftest import ROOT

PACKAGE = ROOT / "nbgpu"


def sources(*left_out):
    paths = (path.relative_to(PACKAGE) for path in sorted(PACKAGE.rglob("*.py")))
    return [path for path in paths if path.parts[0] not in left_out]


def names_cuda(node):
    """`torch.cuda`, `x.is_cuda`, or a comparison with "cuda"."""
    if isinstance(node, ast.Attribute):
        is_helper = getattr(node.value, "id", None) == "accelerator"
        return node.attr in ("cuda", "is_cuda") and not is_helper
    compared = node.comparators if isinstance(node, ast.Compare) else ()
    return any(getattr(each, "value", None) == "cuda" for each in compared)


def test_only_the_machine_package_says_cuda():
    def saying_it(paths):
        trees = {path: ast.parse((PACKAGE / path).read_text()) for path in paths}
        return [str(path) for path, tree in trees.items() if any(map(names_cuda, ast.walk(tree)))]

    assert saying_it(sources("_machine")) == []
    assert "_machine/accelerator.py" in saying_it(sources())


@pytest.mark.parametrize("package", ["_fixes", "_engine"])
def test_the_fixes_never_mention_fastai(package):
    paths = [path for path in sources() if path.parts[0] == package]
    assert paths
    assert [path for path in paths if "fastai" in (PACKAGE / path).read_text().lower()] == []


def test_the_architecture_page_names_every_package():
    page = (ROOT / "docs/architecture.md").read_text()
    folders = {path.parts[0] for path in sources() if len(path.parts) > 1}
    assert [folder for folder in folders if f"`{folder}/`" not in page] == []
