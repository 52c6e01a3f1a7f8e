import gc

import pytest


@pytest.fixture(autouse=True)
def no_garbage():
    """Tests count the device's memory, so an earlier test's must not be freed midway."""
    gc.collect()
