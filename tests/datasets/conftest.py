import pytest

pytest.register_assert_rewrite("tests.datasets.helpers")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("NBGPU_CACHE", str(folder))
    return folder
