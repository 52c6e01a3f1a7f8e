"""A seeded run gets the batches that the release gave it."""

import pytest

from tests.release import stored
from tests.release.batches import CASES, batch_hash

pytestmark = pytest.mark.usefixtures("few_rereads")


@pytest.mark.parametrize("case", CASES)
def test_the_same_batches(case):
    """If a case with no fix fails too, it is torch or fastai that has changed its draws."""
    assert batch_hash(case) == stored("batches.json")[case]
