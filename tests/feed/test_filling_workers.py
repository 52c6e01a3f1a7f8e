"""When the first pass is shared among workers."""

import os
import time

import pytest

import nbgpu
from nbgpu._stores.preload import filling
from tests.feed.helpers import Items


@pytest.mark.parametrize(("seconds", "forks"), [(0.02, True), (0, False)])
def test_a_second_of_slow_items_is_read_by_workers(monkeypatch, seconds, forks):
    monkeypatch.setattr(filling, "usable_cores", lambda: 2)
    here = os.getpid()
    preloaded = nbgpu.preload(Items(lambda _: time.sleep(seconds) or os.getpid(), 40), freeze=True)
    assert (preloaded[20] != here) == forks
