import pytest

from tests.cache.helpers import Log, write_images


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


@pytest.fixture
def paths(tmp_path):
    return write_images(tmp_path / "images", 24)
