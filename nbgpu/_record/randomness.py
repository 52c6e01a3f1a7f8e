"""Notices draws from the global random generators, without drawing."""

import random

import numpy as np
import torch


def generator_states() -> int:
    """A hash that changes when Python's, NumPy's or torch's global generator is used."""
    _, key, position, *_ = np.random.get_state()
    states = random.getstate()[1], np.asarray(key).tobytes(), position
    return hash((states, torch.get_rng_state().numpy().tobytes()))
