import gzip
import io
import itertools
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch

from nbgpu._datasets import text_table
from tests.datasets.helpers import load, load_warned, refusal, served, write

PLAIN = "a,b,label\n1.5,-2,1\n3000,0.25,0\n5,6,2\n"
X, LABELS = [[1.5, -2], [3000, 0.25], [5, 6]], [1, 0, 2]
ROWS = PLAIN.partition("\n")[2]


def zipped(text):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("t.csv", text)
    return file.getvalue()


FORMS = {
    "plain": PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "bars": PLAIN.replace(",", " | "),
    "aligned": "  a      b  label\n 1.5    -2  1\n3000  0.25  0\n   5     6  2\n",
    "spaces and commas": PLAIN.replace(",", " ").replace(".", ",").replace("5 6 2", "5,0 6,0 2"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "grouped, european": "a;b;label\n1,5;-2;1\n3.000;0,25;0\n5;6;2\n",
    "grouped, quoted": 'a,b,label\n1.5,-2,1\n"3,000",0.25,0\n5,6,2\n',
    "quoted commas": 'a,b,label\n"1,5",\N{MINUS SIGN}2,1\n3000,"0,25",0\n5,6,2\n',
    "windows": b"\xef\xbb\xbf" + PLAIN.upper().replace("\n", "\r\n").encode(),
    "old mac": PLAIN.replace("\n", "\r"),
    "utf-16": PLAIN.encode("utf-16"),
    "utf-16, no mark": PLAIN.encode("utf-16-be"),
    "latin-1": PLAIN.replace("a,", "größe,").encode("latin-1"),
    "empty rows": "\n" + PLAIN.replace("\n", "\n,,\n\n"),
    "title": "Results, 2024\nMade by,me,myself\n\n" + PLAIN,
    "padded title": "Results,2024,\n,,\n" + PLAIN,
    "excel's hint": "sep=;\n" + PLAIN.replace(",", ";"),
    "trailing separator": PLAIN.replace("\n", ",\n"),
    "saved index": ",a,b,label\n7,1.5,-2,1\n8,3000,0.25,0\n9,5,6,2\n",
    "saved twice": ",Unnamed: 0,a,b,label\n0,0,1.5,-2,1\n1,1,3000,0.25,0\n2,2,5,6,2\n",
    "r's row names": '"a" "b" "label"\n"1" 1.5 -2 1\n"2" 3000 0.25 0\n"3" 5 6 2\n',
    "numbered columns": "0,1,target\n" + ROWS,
    "savetxt": "# a b y\n1.5e0 -2e0 1.0e0\n3e3 2.5e-1 0e0\n5e0 6e0 2e0\n",
    "comments": "# made, by, hand\n" + PLAIN + "# the end\n",
    "gzip": gzip.compress(PLAIN.encode()),
    "zip": zipped(PLAIN),
}


def table(tmp_path, contents):
    return write(tmp_path, {"t.csv": contents}) / "t.csv"


@pytest.mark.parametrize("contents", FORMS.values(), ids=FORMS)
def test_forms(tmp_path, contents):
    x, labels = served(load(table(tmp_path, contents)).train)
    assert (x.tolist(), labels.tolist()) == (X, LABELS)
    assert (x.dtype, labels.dtype) == (torch.float32, torch.int64)


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("0,1,2\n0.5,1,2\n", [[0.5, 1, 2]]),
        (",0,1\n0,5,6\n1,7,8\n", [[5, 6], [7, 8]]),
        ("x,y,z\n1,2,3\n", [[1, 2, 3]]),
        ("weight in kg\n1.5\n2\n", [[1.5], [2]]),
        ("a,b\nTrue,1\nFALSE,2\n", [[1, 1], [0, 2]]),
    ],
)
def test_without_a_label_every_column_is_kept(tmp_path, contents, expected):
    data = load(table(tmp_path, contents))
    assert [tensor.tolist() for tensor in data.train.tensors] == [expected]
    assert data.classes is None


@pytest.mark.parametrize(
    ("cells", "labels", "classes"),
    [
        (["b", "Café", "Cafe\u0301"], [1, 0, 0], ["Café", "b"]),
        (["3", "1.0", "1"], [3, 1, 1], ["0", "1", "2", "3"]),
        (["-1", "1", "1"], [0, 1, 1], ["-1", "1"]),
        (["True", "False", "True"], [1, 0, 1], ["False", "True"]),
        (["0.5", "2", "1"], [0.5, 2, 1], None),
        (["208500", "181500", "223500"], [208500, 181500, 223500], None),
    ],
)
def test_kinds_of_label(tmp_path, cells, labels, classes):
    data = load(table(tmp_path, "a,Target\n" + "".join(f"7,{cell}\n" for cell in cells)))
    assert (data.train.tensors[1].tolist(), data.classes) == (labels, classes)


@pytest.mark.parametrize(
    ("contents", "named"),
    [
        (PLAIN + "1,,2\n", "line 5, column 'b': the value is missing"),
        (PLAIN + "1,NaN,2\n", "line 5, column 'b': the value is missing"),
        (PLAIN + "#N/A,1,2\n", "line 5, column 'a'"),
        (PLAIN + "1,2,\n", "line 5, column 'label': the label is missing"),
        (PLAIN + "1,2,O\n", "line 5, column 'label': 'O' is not a number"),
        (PLAIN + "1,1e60,2\n", "float32"),
        (PLAIN + "1,2\n", "line 5 has 2 cells"),
        (PLAIN + "1,2,3,4\n", "line 5 has 4 cells"),
        (PLAIN + PLAIN, "line 5"),
        ("a,b,id\n1,2,7\n3,4,8\n5,9\n", "line 4 has 2 cells"),
        (PLAIN + ROWS * 100 + '"1,5",2,1\n', "line 305, column 'a': '1,5' is unclear"),
        (PLAIN + '"1,2,0\n' + ROWS, "line 5"),
        ("a,b,label\n1,2\n" + ROWS, "line 2 has 2 cells"),
        ("a,b,label\n1,2,3,4\n" + ROWS, "line 2 has 4 cells"),
        ("a,b,label\ncm,kg,kind\n" + ROWS, "line 2"),
        ("a,b,label\n,,1\n" + ROWS, "line 2"),
        ("1,x,3\n" + ROWS, "line 1"),
        ("1,2\n" + ROWS, "line 1"),
        ("id,a\nx,1\ny,2\nTotal,3\n", "totals"),
        ("a;b\n1,5;2.5\n", "mixes decimal marks"),
        ("label,pixels\n1,70 80 82 72 58 58 60 63 54\n", "has text in 'pixels'"),
        ("a,colour\n1,red\n", "label='colour'"),
        ("1,2,red\n", "label=2"),
        ("a,label,target\n1,2,3\n", "'label', 'target'"),
        ("a,b\n", "no rows of numbers"),
        ("", "no rows of numbers"),
        (bytes(range(256)), "not a text table"),
        (PLAIN + "1,2,0\0\0\n", "has a NUL"),
        pytest.param(gzip.compress(PLAIN.encode())[:-9], "damaged", id="cut gzip"),
    ],
)
def test_refusals(tmp_path, contents, named):
    message = refusal(table(tmp_path, contents))
    assert named in message
    assert "t.csv" in message


def test_the_ways_out_exist(tmp_path):
    path = table(tmp_path, "a;b;c\n1,234;5;red\n")
    assert "decimal=" in refusal(path, label="c")
    assert load(path, label=-1, decimal=".").train.tensors[0][0, 0] == 1234
    assert load(path, label="C", decimal=",").train.tensors[0][0, 0] == pytest.approx(1.234)
    assert "no column 'd'" in refusal(path, label="d")


def test_labels_that_may_be_slips(tmp_path):
    load_warned(table(tmp_path, "a,label\n1,cat\n2,Cat\n3,dog\n"), "'Cat' and 'cat'")


def test_an_id_is_not_a_feature(tmp_path):
    data = load_warned(table(tmp_path, "Id,a,label\nx1,5,0\nx2,6,1\n"), "'Id'")
    assert data.train.tensors[0].tolist() == [[5], [6]]


def test_many_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(text_table, "_BLOCK_ROWS", 14)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 3)), columns=list("abc"))
    frame["label"] = ["1", "two\nlines", "1.5", "x,y"] * 125
    frame.to_csv(path := tmp_path / "t.csv")
    data = load(path)
    x, labels = data.train.tensors
    assert np.array_equal(x, frame[list("abc")].to_numpy(np.float32))
    assert [data.classes[n] for n in labels] == frame["label"].tolist()
    write(tmp_path, {"t.csv": path.read_text() + "500,1,oops,3,1\n"})
    assert "line 627, column 'b'" in refusal(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
@pytest.mark.parametrize("sampled", [100, 104, 108, 10_000])
def test_names_survive_each_encoding(tmp_path, monkeypatch, encoding, sampled):
    """Some of the samples end inside a character."""
    monkeypatch.setattr(text_table, "_ENCODING_SAMPLE_BYTES", sampled)
    text = "größe,label\n" + "1,café\n2,thé\n" * 50
    assert load(table(tmp_path, text.encode(encoding))).classes == ["café", "thé"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_accents_may_first_come_late(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text_table, "_ENCODING_SAMPLE_BYTES", 100)
    text = "a,label\n" + "1,tea\n" * 50 + "2,café\n"
    assert load(table(tmp_path, text.encode(encoding))).classes == ["café", "tea"]


def test_utf8_is_never_taken_for_windows_1252(tmp_path):
    names = ["café", "señor", "£5", "½", "猫", "собака", "Łódź"]
    for chosen in itertools.combinations(sorted(names), 2):
        text = "a,label\n" + "".join(f"1,{name}\n" for name in chosen)
        assert set(load(table(tmp_path, text.encode())).classes) == set(chosen)


def test_a_vast_table_is_refused_by_its_size(tmp_path):
    with table(tmp_path, "a,b,label\n" + ROWS * 50_000).open("ab") as file:
        file.truncate(10**12)  # sparse
    assert "will not fit" in refusal(tmp_path / "t.csv")
    (tmp_path / "t.csv").unlink()


def test_a_competition_folder(tmp_path):
    tree = {"train.csv": "a,won,b\n1,0,2\n3,1,4\n", "test.csv": "B,A\n6,5\n"}
    data = load(write(tmp_path, tree | {"sample_submission.csv": "id,won\n0,0\n"}))
    assert [tensor.tolist() for tensor in data.train.tensors] == [[[1, 2], [3, 4]], [0, 1]]
    assert [tensor.tolist() for tensor in data.test.tensors] == [[[5, 6]]]
    assert "be the label: 'won', 'b'" in refusal(write(tmp_path, {"test.csv": "a,c\n1,2\n"}))
    assert "differ in their columns: b, c" in refusal(tmp_path, label="won")


def test_unrelated_tables(tmp_path):
    assert "a.csv, b.csv" in refusal(write(tmp_path, {"a.csv": PLAIN, "b.csv": PLAIN}))


@pytest.fixture(scope="module")
def digits(real_data):
    return pd.read_csv(real_data / "digits-csv/train.csv.gz", nrows=60)


def assert_digits(split, frame):
    x, *labels = served(split)
    pixels = torch.tensor(frame.drop(columns="label").to_numpy()).view(-1, 1, 28, 28)
    assert torch.equal(x, pixels / 255)
    assert split.tensors[0].dtype == torch.uint8
    return labels and labels[0].tolist() == frame["label"].tolist()


def test_real_digits(real_data):
    path = real_data / "digits-csv/train.csv.gz"
    assert assert_digits(load(path).train, pd.read_csv(path))


@pytest.mark.parametrize(
    "save",
    [
        lambda frame: frame.to_csv(),
        lambda frame: frame[sorted(frame.columns)].to_csv(index=False),
        lambda frame: frame.to_csv(header=False, index=False),
        lambda frame: frame.iloc[:, [*range(1, 785), 0]].to_csv(header=False, index=False),
        lambda frame: frame.astype(float).to_csv(sep=";", decimal=",", index=False),
        lambda frame: frame.set_axis(range(785), axis=1).to_csv(index=False),
        lambda frame: frame.astype(float).to_csv(header=False, index=False, float_format="%.6e"),
    ],
)
def test_forms_of_digits(tmp_path, digits, save):
    assert assert_digits(load(table(tmp_path, save(digits))).train, digits)


def test_digit_recognizer(tmp_path, digits):
    digits[:40].to_csv(tmp_path / "train.csv", index=False)
    digits[40:].drop(columns="label").to_csv(tmp_path / "test.csv.gz", index_label="id")
    data, alone = load(tmp_path), load(tmp_path / "test.csv.gz")
    assert assert_digits(data.train, digits[:40])
    assert assert_digits(data.test, digits[40:]) == assert_digits(alone.test, digits[40:]) == []
    assert data.valid is alone.train is None


def test_pixels_already_scaled_are_not_scaled_again(tmp_path):
    [x, _] = served(load(table(tmp_path, "label,px0,px1,px2,px3\n1,0,0.5,1,0\n")).train)
    assert x.tolist() == [[[[0, 0.5], [1, 0]]]]


def test_a_pixel_out_of_range(tmp_path):
    path = table(tmp_path, "label,px0,px1,px2,px3\n1,0,300,1,0\n")
    assert "line 2, column 'px1': '300' is not a pixel" in refusal(path)
