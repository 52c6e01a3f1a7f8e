"""Runs Python on the simulated cards, with the arguments given. With none, only builds them."""

import os
import sys

from tests.simcuda import build, card

try:
    build.libraries()
except build.UnavailableError as error:
    sys.exit(f"The simulated card {error}.")
if sys.argv[1:]:
    card.offer_to_children()
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
