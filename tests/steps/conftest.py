import itertools
import types

import pytest

from nbgpu import _tryout
from nbgpu._steps import sizing


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Every step takes a tenth of a second, and whatever a test adds to `extra`."""
    ticks = itertools.count()
    fake = types.SimpleNamespace(extra=0.0)
    fake.perf_counter = lambda: next(ticks) / 10 + fake.extra
    monkeypatch.setattr(_tryout, "time", fake)
    monkeypatch.setitem(sizing.SECONDS, "cpu", 1000)
    return fake
