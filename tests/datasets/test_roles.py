"""`load` says which part took which role, and never guesses or leaves out without a word."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import save_file

import nbgpu
from nbgpu._datasets import disk_cache
from tests.datasets.helpers import greys, load, load_warned, refusal, write


def rows(header, row, count):
    return "\n".join([header, *map(row, range(count))]) + "\n"


def table(tmp_path, contents):
    return write(tmp_path, {"t.csv": contents}) / "t.csv"


def test_a_table_names_its_roles_whether_read_or_cached(tmp_path):
    files = {
        "train.csv": "Wines\n,acid,sugar,kind\n0,1,2,red\n1,3,4,white\n",
        "test.csv": ",acid,sugar\n0,5,6\n",
        "sample_submission.csv": "id,kind\n0,red\n",
    }
    said = repr(load(write(tmp_path, files)))
    assert said.splitlines()[1:] == [
        "  train    2 rows of 2, from train.csv",
        "  test     1 row of 2, no labels, from test.csv",
        "  features 'acid', 'sugar'",
        "  label    column 'kind', which the held-out table lacks",
        "  classes  red, white",
        "  unused   column '' (it only names the rows)",
        "  skipped  1 line above the data (titles or empty rows)",
        "  ignored  sample_submission.csv",
    ]
    assert repr(load(tmp_path)) == said


def test_a_guess_in_an_entry_of_the_first_release_is_not_served(tmp_path, cache):
    path = table(tmp_path, rows("a,label", lambda n: f"{n / 4},{n % 2}", 4))
    load(path)
    [entry] = cache.rglob("*.safetensors")
    wrong = {"train.x": np.zeros((4, 2), np.float32)}
    about = {"version": disk_cache.VERSION, "splits": '["train"]', "classes": "null", "notes": "[]"}
    save_file(wrong, entry, about)
    assert load(path).train.tensors[0].tolist() == [[0], [0.25], [0.5], [0.75]]


def test_images_name_their_roles(tmp_path):
    write(tmp_path / "a", {"train/cat/1.png": 1, "train/dog/2.png": 2, "val/cat/3.png": 3})
    said = repr(load(tmp_path / "a"))
    assert "from val/cat" in said
    assert "the folder's name, such as 'cat' for train/cat/1.png" in said
    listed = "file,breed,age\n1.png,pug,3\n2.png,lab,4\n"
    said = repr(load(write(tmp_path / "b", {"1.png": 1, "2.png": 2, "dogs.csv": listed})))
    assert all(
        part in said for part in ("'breed' of dogs.csv", "'file' of", "unused   column 'age'")
    )


def test_arrays_name_their_roles(tmp_path):
    path, x = tmp_path / "a.npz", np.zeros((4, 3))
    np.savez(path, x=x, y=np.arange(4), weights=np.ones(4))
    assert "from x and y" in repr(load_warned(path, "weights"))
    np.savez(path, eeg=x, ecg=x + 1, stage=np.arange(4))
    assert "features= and label=" in refusal(path)
    data = load_warned(path, "eeg", features="ecg", label="stage")
    assert data.train.tensors[0].eq(1).all()


def test_whole_numbers_that_may_be_amounts_or_classes_need_task(tmp_path):
    path = table(tmp_path, rows("bmi,target", lambda n: f"{n / 7:.2f},{25 + n * 37 % 322}", 442))
    assert "task='regression'" in refusal(path)
    amounts, classes = load(path, task="regression"), load(path, task="classification")
    assert (amounts.classes, amounts.train.tensors[1].dtype) == (None, torch.float32)
    assert classes.train.tensors[1].tolist() == amounts.train.tensors[1].tolist()
    assert len(classes.classes) == 347


def test_class_numbers_need_no_task(tmp_path):
    path = table(tmp_path, rows("a,target", lambda n: f"{n / 7:.2f},{n % 100}", 400))
    assert len(load(path).classes) == 100
    assert "task='regression' reads them as amounts" in repr(load(path))


def test_text_labels_are_no_amounts(tmp_path):
    assert "task='regression'" in refusal(table(tmp_path, "a,label\n1,x\n"), task="regression")


@pytest.mark.parametrize("name", ["PassengerId", "customer_id", "ID", "Row Id"])
def test_an_id_is_left_out_unless_asked_for(tmp_path, name):
    path = table(tmp_path, rows(f"{name},Fare,label", lambda n: f"{n + 7},{n / 4},{n % 2}", 30))
    assert load_warned(path, name).train.tensors[0].shape == (30, 1)
    assert load(path, features=["fare", name]).train.tensors[0][1].tolist() == [0.25, 8]


def test_a_column_that_counts_the_rows_is_named(tmp_path):
    columns = pd.MultiIndex.from_product([[1, 2], ["left", "right"]], names=["area", "side"])
    pd.DataFrame(np.full((50, 4), 0.5), columns=columns).to_csv(path := tmp_path / "t.csv")
    load_warned(path, "counts the rows")
    assert load(path, features=[1, 2, 3, 4]).train.tensors[0].eq(0.5).all()


def test_text_columns_are_refused_with_the_columns_that_would_do(tmp_path):
    path = table(tmp_path, "Name,Age,Fare,label\nAda,36,7.5,1\nBo,4,8,0\n")
    assert "features=['Age', 'Fare']" in refusal(path)
    assert "'Name' (not in features=)" in repr(load(path, features=["Age", "Fare"]))
    assert "take it out of features=" in refusal(path, features=["Age"], label="Age")
    assert "no column 'Sex'" in refusal(path, features=["Sex"])


@pytest.mark.parametrize(
    ("name", "way_out"),
    [("train.zip", "unpack"), ("clips/1.wav", "nbgpu.audio"), ("train.h5", "no such file")],
)
def test_a_file_that_may_be_the_real_data_is_named(tmp_path, name, way_out):
    data = load_warned(write(tmp_path, {name: "?", "meta.csv": "a,b\n1,2\n3,4\n"}), name)
    assert way_out in repr(data)


@pytest.mark.parametrize(
    "listed", ["path,label\n1000.ogg,dog\n1001.ogg,cat\n", "fname,fold,label\n1000,1,0\n1001,2,1\n"]
)
def test_a_list_of_recordings_points_to_clips(tmp_path, listed):
    write(tmp_path, {"train.csv": listed, "audio/1000.ogg": "OggS", "audio/1001.ogg": "OggS"})
    assert "pass the paths and labels to nbgpu.audio.Clips" in refusal(tmp_path)


@pytest.mark.parametrize(
    "held_out",
    [
        {"val/val_annotations.txt": "a.png\tn07\t0\t32\nb.png\t11\t0\t32\n"},
        {"Test.csv": "Width,ClassId,Path\n4,n07,val/images/a.png\n4,11,val/images/b.png\n"},
    ],
    ids=["tiny imagenet", "gtsrb"],
)
def test_a_table_labels_the_split_that_has_no_class_folders(tmp_path, held_out):
    images = {"train/n07/1.png": 1, "train/11/2.png": 2, "val/images/a.png": 3}
    data = load(write(tmp_path, images | {"val/images/b.png": 4} | held_out))
    assert greys(data)["valid"] == [(3, "n07"), (4, "11")]
    assert next(iter(held_out)) in repr(data)


def test_masks_are_not_a_class(tmp_path):
    pairs = {f"{kind}/{n}.png": n for kind in ("images", "masks") for n in (1, 2)}
    assert greys(load_warned(write(tmp_path, pairs), "masks/1.png")) == {
        "train": [(1, None), (2, None)]
    }


def test_faces_with_masks_are_a_class(tmp_path):
    faces = {f"{kind}/{n}.png": n for kind in ("mask", "no_mask") for n in (1, 2)}
    assert load(write(tmp_path, faces)).classes == ["mask", "no_mask"]


def test_a_vast_image_size_is_not_blamed_on_the_file(tmp_path):
    assert "will not fit" in refusal(write(tmp_path, {"cat/1.png": 1}), image_size=100_000)


@pytest.mark.parametrize("options", [{"task": "binary"}, {"features": []}, {"features": [1.5]}])
def test_an_unusable_option_is_named(options):
    with pytest.raises(nbgpu.NbgpuError, match=f"^{next(iter(options))}="):
        nbgpu.load("digits", **options)
