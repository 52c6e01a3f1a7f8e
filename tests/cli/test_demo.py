"""The demo, from nbgpu as it is installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def from_wheel(folder):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def from_git(folder):
    shutil.copytree(ROOT / "nbgpu", folder / "nbgpu")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=nbgpu", "-c", "user.email=nbgpu@example.invalid")
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        call("git", *command, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("package", [from_wheel, from_git])
def test_the_installed_demo_trains_before_and_after(tmp_path, package):
    source, site = tmp_path / "source", tmp_path / "site-packages"
    source.mkdir()
    install = ("install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site)
    call(sys.executable, "-m", "pip", *install, package(source))
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in call(sys.executable, "-c", "import nbgpu; print(nbgpu)", **options)

    output = call(sys.executable, site / "bin/nbgpu", "demo", **options)
    assert "(offline)" in output
    assert "loader = nbgpu.preload(loader)" in output
    before, after = map(float, re.search(r"([\d.]+)% before, ([\d.]+)% after", output).groups())
    assert before > 90
    assert after == pytest.approx(before, abs=2)
    assert (tmp_path / "nbgpu-demo.html").read_text().count("<img") == 3
