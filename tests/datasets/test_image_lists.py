import pytest

from tests.datasets.helpers import greys, load, load_warned, refusal, write

IMAGES = {"images/a.png": 1, "images/b.png": 2}
TRAIN = [(1, "cat"), (2, "dog")]

TABLES = {
    "plain": "filename,label\na.png,cat\nb.png,dog\n",
    "label first": "Class;File\r\ncat;A.PNG\r\n;\r\ndog;b.png\r\n",
    "no suffix": "id,kind\na,cat\nb,dog\n",
    "no header": "a.png,cat\nb.png,dog\n",
    "spaces": "images/a.png cat\nimages/b.png dog\n",
    "another machine": "path,label\nC:\\pets\\images\\a.png,cat\n/old/images/b.png,dog\n",
    "title and index": "Pets of 2024\n\n,image,kind\n0,a.png,cat\n1,b.png,dog\n",
    "more columns": 'image,note,label\na.png,"big,\nfluffy",cat\nb.png,,dog\n',
    "empty last column": "image,label,note\na.png,cat,\nb.png,dog,\n",
    "utf-16": "image\tlabel\na.png\tcat\nb.png\tdog\n".encode("utf-16"),
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("given", ["", "labels.csv"])
def test_forms_of_the_table(tmp_path, table, given):
    write(tmp_path, IMAGES | {"labels.csv": table})
    assert greys(load(tmp_path / given)) == {"train": TRAIN}


def test_kaggle_competition(tmp_path):
    tree = {"train/1.png": 1, "train/2.png": 2, "test/1.png": 3, "test/2.png": 4, "test/10.png": 5}
    tree |= {"trainLabels.csv": "id,label\n1,2\n2,1\n"}
    tree |= {"sampleSubmission.csv": "id,label\n1,0\n2,0\n10,0\n"}
    assert len(load(write(tmp_path, tree) / "trainLabels.csv").train) == 2
    assert greys(load(tmp_path)) == {
        "train": [(1, "2"), (2, "1")],
        "test": [(3, None), (4, None), (5, None)],
    }


@pytest.mark.parametrize(
    "tables",
    [
        {"l.csv": "name,label,is_valid\na.png,cat,False\nb.png,dog,True\n"},
        {"l.csv": "name,kind,split\na.png,cat,train\nb.png,dog,val\n"},
        {"train.csv": "name,label\na.png,cat\n", "test.csv": "name,label\nb.png,dog\n"},
        {"l.csv": TABLES["plain"], "val.txt": "b.png\n"},
    ],
)
def test_splits_from_tables(tmp_path, tables):
    assert greys(load(write(tmp_path, IMAGES | tables))) == {"train": TRAIN[:1], "valid": TRAIN[1:]}


def test_a_sample_submission_does_not_excuse_unsorted_images(tmp_path):
    tree = {"cat/a.png": 1, "dog/b.png": 2, "c.png": 3, "submission.csv": "id,label\nc.png,cat\n"}
    assert "beside the class folders" in refusal(write(tmp_path, tree))


def test_folders_that_are_only_shards(tmp_path):
    write(tmp_path, {"part_1/a.png": 1, "part_2/b.png": 2, "part_2/c.png": 3})
    write(tmp_path, {"meta.csv": "image,dx,age\na,cat,1\nb,dog,2\nc,cat,3\n"})
    assert load_warned(tmp_path, "label=").classes == ["part_1", "part_2"]
    assert greys(load(tmp_path, label="dx")) == {"train": [*TRAIN, (3, "cat")]}
    write(tmp_path, {"meta.csv": "image,label,age\na,cat,1\nb,dog,2\nc,cat,3\n"})
    assert load(tmp_path).classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("table", "named"),
    [
        (TABLES["plain"] + "c.png,cat\n", "line 4: there is no image 'c.png'"),
        ("file,label\nc.png,cat\na.png,cat\nb.png,dog\n", "line 2: there is no image 'c.png'"),
        ("c.png,cat\na.png,cat\nb.png,dog\n", "line 1: there is no image 'c.png'"),
        ("file,label\nc,cat\na,cat\nb,dog\n", "line 2: there is no image 'c'"),
        (TABLES["plain"] + "a.png,dog\n", "already has 'cat'"),
        ("file,label\na.png,cat\nb.png,\n", "line 3: b.png has no label"),
        ("file,label\na.png,\nb.png,dog\n", "line 2: a.png has no label"),
        ("file,label\na.png,cat\n", "b.png"),
        ("file,age,kind\na.png,1,cat\nb.png,2,dog\n", "label=: 'age', 'kind'"),
        ("file,label\nx.png,cat\n", "names none of the images"),
    ],
)
def test_refusals(tmp_path, table, named):
    message = refusal(write(tmp_path, IMAGES | {"labels.csv": table}))
    assert named in message
    assert "labels.csv" in message


def test_a_table_given_by_itself_loads_what_it_lists(tmp_path):
    write(tmp_path, IMAGES | {"labels.csv": "file,label\na.png,cat\n"})
    assert greys(load_warned(tmp_path / "labels.csv", "b.png")) == {"train": TRAIN[:1]}


def test_amounts_with_decimal_commas(tmp_path):
    write(tmp_path, IMAGES | {"ages.csv": "file;age\na.png;1,5\nb.png;2\n"})
    assert "decimal=','" in refusal(tmp_path)
    assert load(tmp_path, decimal=",").train.tensors[1].tolist() == [1.5, 2]


def test_a_name_that_fits_two_files(tmp_path):
    write(tmp_path, IMAGES | {"images/a.bmp": 3, "labels.csv": TABLES["no suffix"]})
    assert "images/a.bmp, images/a.png" in refusal(tmp_path)
