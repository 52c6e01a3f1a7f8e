import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from nbgpu import NbgpuError
from nbgpu.audio import Clips
from tests.audio.helpers import assert_close

BIRDS = ["owl", "jay", "tit"]
HOT = [[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]]


@pytest.mark.parametrize(
    ("labels", "classes", "served", "found"),
    [
        ([4, 2], None, [4, 2], None),
        (torch.tensor([4, 2]), None, [4, 2], None),
        (pd.Series([4, 2], [1, 0], "Int64"), None, [4, 2], None),
        ([True, False], None, [1, 0], None),
        (np.array([0.5, 2]), None, [0.5, 2.0], None),
        (pd.Series(["owl", "jay"], [9, 4]), None, [1, 0], ["jay", "owl"]),
        (pd.Series(["owl", "jay"], dtype="category"), None, [1, 0], ["jay", "owl"]),
        (np.array(["tit", "jay"]), pd.Index(BIRDS), [2, 1], BIRDS),
        ([2, 1], BIRDS, [2, 1], BIRDS),
        ([700, 1], [1, 700], [1, 0], [1, 700]),
        (pd.Series([["owl", "tit"], ["jay"]], [1, 0]), BIRDS, HOT, BIRDS),
        ([{"a", "c"}, "b"], None, HOT, ["a", "b", "c"]),
        ([[0, 2], [1]], range(3), HOT, [0, 1, 2]),
        ([[0, 2], [1, 1]], range(3), HOT, [0, 1, 2]),
        ([[], []], BIRDS, [[0.0] * 3] * 2, BIRDS),
        ([{"owl": 1, "tit": 0.25}, []], BIRDS, [[1, 0, 0.25], [0, 0, 0]], BIRDS),
        (np.array(HOT, bool), None, HOT, None),
        (list(torch.tensor(HOT)), BIRDS, HOT, BIRDS),
        (pd.DataFrame(HOT, [5, 2], BIRDS), None, HOT, BIRDS),
        (pd.DataFrame(HOT, columns=BIRDS)[sorted(BIRDS)], BIRDS, HOT, BIRDS),
    ],
)
def test_labels_as_people_have_them(wavs, labels, classes, served, found):
    clips = Clips(wavs[:2], labels, seconds=1, classes=classes)
    assert_close(next(iter(DataLoader(clips, 2)))[1], torch.tensor(served))
    assert clips.classes == found


@pytest.mark.parametrize(
    ("labels", "classes", "cause"),
    [
        (pd.Series(["owl", None]), None, "Label 1.*missing"),
        ([1, np.nan], None, "Label 1.*missing"),
        (pd.Series([1, None], dtype="Int64"), None, "Label 1.*missing"),
        ([[["owl"]], []], None, "Label 0"),
        (["['owl']", "[]"], None, "literal_eval"),
        (["owl", "emu"], BIRDS, "not in classes: 'emu'"),
        ([0, 3], BIRDS, "not in classes: 3"),
        (["owl", "jay"], ["owl", "jay", "owl"], "same class twice"),
        ([[0, 2], [1]], None, "classes="),
        (["owl", 1], None, "classes="),
        (np.array(HOT), ["a", "b"], "3 columns"),
        (pd.DataFrame(HOT, columns=["a", "b", "c"]), BIRDS, "no column 'owl'"),
        ({"a.wav": 0, "b.wav": 1}, None, "in order"),
    ],
)
def test_doubtful_labels_are_refused(wavs, labels, classes, cause):
    with pytest.raises(NbgpuError, match=cause):
        Clips(wavs[:2], labels, seconds=1, classes=classes)
