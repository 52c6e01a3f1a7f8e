"""What release 0.1.0 stored and served, which every later one must open and serve alike."""

import json
import sys
from pathlib import Path

from tests.conftest import missing

FIXTURES = Path(__file__).with_name("0.1.0")


def stored(name):
    return json.loads((FIXTURES / name).read_text())


def need_the_same_bytecode():
    if sys.version_info[:2] != (3, 11):
        missing("this fixture depends on the bytecode of Python 3.11")
