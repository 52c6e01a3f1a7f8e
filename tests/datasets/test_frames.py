"""DataFrames and parquet files load as the same table would from a CSV."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch

from nbgpu._datasets import frames
from tests.datasets.helpers import load, refusal, write


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "acid": random.normal(size=300),
            "age": pd.array(random.integers(0, 90, 300), "Int64"),
            "organic": random.random(300) > 0.5,
            "label": pd.Categorical(random.choice(["red", "white", "rosé"], 300)),
        },
        index=random.permutation(300),
    )


def assert_same(data, expected):
    assert data.classes == expected.classes
    for got, wanted in zip(data.train.tensors, expected.train.tensors, strict=True):
        torch.testing.assert_close(got, wanted)


def test_a_frame_and_its_files_agree(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "_BLOCK_CELLS", 100)
    frame.to_csv(tmp_path / "t.csv")
    frame.to_parquet(tmp_path / "t.parquet")
    kept, expected = frame.copy(), load(tmp_path / "t.csv")
    assert expected.train.tensors[0][:, 1].tolist() == frame["age"].tolist()
    assert_same(load(tmp_path / "t.parquet"), expected)
    assert_same(load(frame), expected)
    assert len(load(frame, valid=0.2).valid) == 60
    pd.testing.assert_frame_equal(frame, kept)


def test_numbered_parts_are_one_table(frame, tmp_path):
    for number, start in enumerate(range(0, 300, 25)):
        frame[start : start + 25].to_parquet(tmp_path / f"train-{number}.parquet")
    frame.drop(columns="label").to_parquet(tmp_path / "test.parquet")
    data = load(tmp_path)
    assert_same(data, load(frame))
    assert torch.equal(data.test.tensors[0], data.train.tensors[0])


def test_options_choose_the_columns(frame):
    data = load(frame, features=["organic"], label="acid")
    assert data.train.tensors[0][:, 0].tolist() == frame["organic"].tolist()
    assert data.train.tensors[1].tolist() == pytest.approx(frame["acid"].tolist())


def test_columns_without_names_are_numbered():
    data = load(pd.DataFrame([[0.5, 1, 0], [2, 3, 1]]), label=2)
    assert [tensor.tolist() for tensor in data.train.tensors] == [[[0.5, 1], [2, 3]], [0, 1]]


@pytest.mark.parametrize(
    ("column", "values", "named"),
    [
        ("acid", [1.0] * 299 + [np.nan], "row 299, column 'acid': the value is missing"),
        ("age", pd.array([1] * 299 + [None], "Int64"), "row 299, column 'age'"),
        ("label", ["a"] * 299 + [None], "row 299, column 'label': the label is missing"),
        ("town", ["Lyon"] * 300, "has text in 'town'"),
        ("day", pd.date_range("2024-01-01", periods=300), "has text in 'day'"),
        ("vector", [[1, 2]] * 300, "has text in 'vector'"),
    ],
)
def test_what_is_no_number_is_named(frame, column, values, named):
    assert named in refusal(frame.reset_index(drop=True).assign(**{column: values}))


def test_an_empty_frame_is_refused(frame):
    assert "is empty" in refusal(frame[:0])


def test_a_damaged_file_is_named(tmp_path):
    assert "train.parquet cannot be read" in refusal(write(tmp_path, {"train.parquet": "PAR1"}))


def test_parquet_without_pyarrow_says_what_to_install(frame, tmp_path, monkeypatch):
    frame.to_parquet(tmp_path / "t.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install pyarrow" in refusal(tmp_path)
