"""The demo, from nbgpu as it is installed outside the checkout."""

import os
import re
import subprocess
import sys

import pytest


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def installed(package, site):
    """The package's files, with their contents."""
    install = ("install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile")
    call(sys.executable, "-m", "pip", *install, "--target", site, package)
    files = (path for path in (site / "nbgpu").rglob("*") if path.is_file())
    return {path.relative_to(site): path.read_bytes() for path in files}


def test_the_installed_demo_trains_before_and_after(tmp_path, checkout):
    site = tmp_path / "site-packages"
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", checkout)
    from_wheel = installed(next(checkout.glob("dist/*.whl")), site)
    assert installed(f"git+{checkout.as_uri()}", tmp_path / "from-git") == from_wheel
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in call(sys.executable, "-c", "import nbgpu; print(nbgpu)", **options)

    script = site / "nbgpu/_cli/train_digits.py"
    text, count = re.subn(r"SAMPLES = [\d_]+", "SAMPLES = 30_000", script.read_text())
    assert count == 1
    script.write_text(text)  # fewer epochs reach the same bar
    output = call(sys.executable, site / "bin/nbgpu", "demo", **options)
    assert "(offline)" in output
    assert "loader = nbgpu.preload(loader)" in output
    before, after = map(float, re.search(r"([\d.]+)% before, ([\d.]+)% after", output).groups())
    assert before > 90
    assert after == pytest.approx(before, abs=2)
    assert (tmp_path / "nbgpu-demo.html").read_text().count("<img") == 2 * 3
