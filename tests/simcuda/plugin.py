"""A pytest plugin, since `-p` loads before any conftest has imported torch."""

import os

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
