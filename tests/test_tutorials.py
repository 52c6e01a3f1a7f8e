"""Each tutorial runs offline from top to bottom, and its outputs bear out its prose."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from nbgpu import samples
from nbgpu._address import ADDRESS
from tests import warm
from tests.kernel import AsyncWarmKernelManager, running_kernel

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
REFRESH = runpy.run_path(str(ROOT / "notebooks/refresh.py"))
# Only amounts of data and training are cut: every line runs, and every claim is checked.
SHORTER = {
    "02": {"else (20_000, 64)": "else (8_000, 64)"},
    "03": {"min(120,": "min(20,", 'ram="10MB"': 'ram="4MB"'},
    "04": {"[:600]": "[:48]"},
    "05": {"22_050, 5, 320": "22_050, 5, 96", "--seconds 5": "--seconds 3"},
    "06": {"images=3000": "images=600", "images=12_000": "images=1200"},
    "07": {"15_000 //": "6_000 //"},
    "08": {"epochs=4": "epochs=3"},
    "09": {"else (640, 64)": "else (160, 64)"},
    "10": {"else (4, 16)": "else (12, 16)"},
}
HELPERS = """
def fixes_in(run):
    return {fix for loader in run._read().loaders for fix in loader.fixes}
"""
CLAIMS = {
    "01": """
before, after = nbgpu.runs
assert "preload(dls)" in before.findings[0].fix and fixes_in(after) == {"preload"}
assert accuracy_before > 0.75 and abs(accuracy_after - accuracy_before) < 0.02""",
    "02": """
workers, preloaded, _ = nbgpu.runs
assert any("preload(loader)" in (finding.fix or "") for finding in workers.findings)
assert fixes_in(preloaded) == {"preload"} and preloaded.samples == workers.samples
assert found.batch_size * found.accumulation_steps >= 20_000""",
    "03": """
assert "librosa" in nbgpu.runs[0].findings[0].source
assert np.array_equal(cached.dataset[7][0], torch.as_tensor(preloaded.dataset[7][0]).cpu())""",
    "04": """
plain, _, prefetched = nbgpu.runs
assert fixes_in(prefetched) == {"prefetch"} and prefetched.samples == plain.samples
assert len(names) == len(paths)""",
    "05": """
assert "whole audio file" in nbgpu.runs[0].findings[0].message
echo = nbgpu.runs[-1].summary()
assert abs(echo["samples_per_second"] / echo["fresh_samples_per_second"] - 4) < 0.01""",
    "06": """
assert versions(kept_by_hand) == 1 and versions(loader.dataset) > 10
assert images.dtype == torch.uint8""",
    "07": """
assert nbgpu.runs[0].findings[0].cause == "straggler"
assert len({run.samples for run in nbgpu.runs}) == 1""",
    "08": """
per_item, on_batches = nbgpu.runs
assert "augment(image)" in per_item.findings[0].source
assert "preload(loader)" in per_item.findings[0].fix
assert fixes_in(on_batches) == {"preload"} and on_batches.samples == per_item.samples
assert len(top.unique(dim=0)) == len(bottom.unique(dim=0)) == 12
assert accuracy(model_before) > 0.75
assert abs(accuracy(model_after) - accuracy(model_before)) < 0.05""",
    "09": """
plain, tuned = nbgpu.runs
assert plain.findings[0].cause == "padding" and plain.findings[0].fix
assert "trim_padding" in step.options and tuned.samples == plain.samples
assert abs(loss_after - loss_before) < 1e-3""",
    "10": """
(in_turn,) = nbgpu.runs
assert in_turn.findings[0].cause == "compute_bound"
assert min(scores_before) > 0.75 and scores_before[0] != scores_before[1]
assert scores_after == scores_before""",
}

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def shorten(notebook, changes):
    for old, new in changes.items():
        (cell,) = (c for c in notebook.cells if c.cell_type == "code" and old in c.source)
        cell.source = cell.source.replace(old, new)


@each_notebook
def test_it_runs_and_its_claims_hold(path, tmp_path):
    notebook, number = nbformat.read(path, 4), path.name[:2]
    shorten(notebook, SHORTER.get(number, {}))
    notebook.cells.append(nbformat.v4.new_code_cell(HELPERS + CLAIMS[number]))
    client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    client.kernel_manager_class = AsyncWarmKernelManager
    variables = {"IPYTHONDIR": str(tmp_path / "ipython"), "PYTHON_EXEC": warm.python()}
    client.execute(env=os.environ | variables)
    data = notebook.cells[3]
    assert ("(offline)" in str(data.outputs)) == ("samples." in data.source)


@each_notebook
def test_it_is_saved_stamped_and_with_small_outputs(path):
    saved, stamped = nbformat.read(path, 4), nbformat.read(path, 4)
    REFRESH["stamp"](stamped, path.name, ADDRESS)
    assert stamped == saved, "run `make tutorials`"
    assert "Cores" in saved.cells[1].outputs[0].text
    assert "Waiting for data" in path.read_text()
    assert "widgets" not in saved.metadata  # GitHub would refuse the whole notebook
    assert path.stat().st_size < 150_000


@each_notebook
def test_it_imports_nothing_private_and_its_links_lead_somewhere(path):
    text = "\n".join(cell.source for cell in nbformat.read(path, 4).cells)
    assert not re.search(r"nbgpu(\.| import )_", text)
    assert set(re.findall(r"\]\((?!https:)(.+?)\)", text)) <= {each.name for each in NOTEBOOKS}


def test_copies_of_the_first_tutorials_still_find_the_samples():
    from nbgpu._datasets import samples as private

    assert samples.__all__ == ["digits", "photos", "recordings"]
    assert all(getattr(private, name) is getattr(samples, name) for name in samples.__all__)


def test_badges_come_and_go_with_the_address():
    notebook, name = nbformat.read(NOTEBOOKS[0], 4), NOTEBOOKS[0].name
    for _ in range(2):
        REFRESH["stamp"](notebook, name, "https://github.com/owner/repo")
    assert notebook.cells[0].source.count("[![Open in") == 3
    assert f"/github/owner/repo/blob/main/notebooks/{name})" in notebook.cells[0].source
    REFRESH["stamp"](notebook, name, None)
    assert "Open in" not in notebook.cells[0].source


@pytest.mark.parametrize("source", ["checkout", "wheel", "address", "nothing"])
def test_the_install_cell_finds_the_project(source, tmp_path, checkout):
    """pip really runs, into a folder of its own; the kernel only starts out blind to nbgpu."""
    site, folder = tmp_path / "site", checkout / "notebooks" if source == "checkout" else tmp_path
    folder.mkdir(exist_ok=True)
    if source == "wheel":
        build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder]
        subprocess.run([*build, checkout], check=True, capture_output=True)
    address = f"file://localhost{checkout}" if source == "address" else None  # old pips need a host
    cell = REFRESH["INSTALL"].format(address=repr(address))
    cell = cell.replace('["nbgpu",', '["not_installed",').partition("%load_ext")[0]
    pip = {"TARGET": str(site), "NO_DEPS": "1", "NO_INDEX": "1", "NO_BUILD_ISOLATION": "0"}
    with running_kernel(folder, **{f"PIP_{name}": value for name, value in pip.items()}) as kernel:
        result = kernel.run(cell, fails=source == "nothing")
    assert (site / "nbgpu/__init__.py").exists() == (source != "nothing"), result.text
    assert ("make wheel" in result.traceback) == (source == "nothing")
