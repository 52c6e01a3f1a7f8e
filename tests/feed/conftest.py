import gc
import signal

import pytest

from tests.feed.leaks import assert_stopped, running


@pytest.fixture
def nothing_is_left_running():
    before = running()
    yield
    gc.collect()
    assert_stopped(before)


@pytest.fixture(autouse=True)
def interruptible():
    """A shell starts a background job with interrupts ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
