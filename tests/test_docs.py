"""The code in the manual and the tutorials runs as written, offline."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks_of(p)], ids=lambda page: page.name)
def test_a_pages_code_runs_in_order(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks_of(page)))
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_first_tutorial_loses_its_wait_and_keeps_its_accuracy(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/01-digits-in-a-folder.ipynb", 4)
    checks = """
before, after = nbgpu.runs
assert "preload(dls)" in before.findings[0].fix
assert after.data_wait < before.data_wait
assert accuracy_before > 0.75 and abs(accuracy_after - accuracy_before) < 0.02
"""
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    client.execute(env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})
