"""The verdict on windows over a series, which a sample of scattered rows would not show."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from tests.feed.helpers import Items
from tests.trial.parts import cure, watched
from tests.trial.test_offers import stated_bytes


def test_windows_are_offered_preload_at_the_size_of_their_series():
    frame = pd.DataFrame(np.ones((400_000, 5)), columns=[*"abcd", "target"])

    def window(i):  # all of them would take 128 GB
        values = frame[[*"abcd"]].iloc[i : i + 20_000].values
        return torch.tensor(values, dtype=torch.float32), frame["target"].iloc[i + 20_000]

    loader = DataLoader(Items(window, 380_000), 4, shuffle=True)
    finding = cure(watched(loader, seconds=1))
    assert "nbgpu.preload(" in finding.fix
    assert stated_bytes(finding) == pytest.approx(400_000 * 4 * 4 + 380_000 * 8, rel=0.05)
