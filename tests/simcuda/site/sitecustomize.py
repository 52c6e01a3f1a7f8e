"""Python imports this at start-up if its folder is on PYTHONPATH."""

from tests.simcuda import install

install()
