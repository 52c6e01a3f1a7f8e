"""A pytest plugin, since `-p` loads before any conftest has imported torch."""

import os

import pytest

from tests.simcuda import build, card

try:
    card.install()
    card.offer_to_children()
    _header = "CUDA is SIMULATED"
except build.UnavailableError as error:
    if os.environ.get("CI"):
        raise
    _header = f"GPU tests are skipped: the simulated card {error}"


def pytest_report_header():
    return _header


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI has every part, so a test that skips there is a fault."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report
