import re
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import nbgpu
from nbgpu._machine.host import Space
from nbgpu._magics import picker
from tests.datasets.helpers import write

MARKUP = "<img src=x onerror=alert(1)>"


def write_inputs(root):
    """Kaggle's input folder, in both its layouts."""
    table = "a,label\n" + "1,0\n" * 1000
    write(root, {"competitions/guess/train.csv": table, "old/broken.png": b"x"})
    write(root, {f"datasets/owner/pets/{MARKUP}/a.png": 1, "datasets/owner/pets/dog/a.png": 2})
    Image.new("RGB", (9, 7)).save(root / "datasets/owner/pets/dog/b.png")
    return root


@pytest.fixture(autouse=True)
def mounted(tmp_path, monkeypatch):
    monkeypatch.setattr(picker, "KAGGLE_INPUT", tmp_path / "input")
    monkeypatch.setenv("NBGPU_CACHE", str(tmp_path / "cache"))
    return write_inputs(tmp_path / "input")


@pytest.fixture
def shell():
    return SimpleNamespace(user_ns={})


def test_without_widgets_it_lists_sizes_and_code(shell, mounted, capsys, monkeypatch):
    monkeypatch.setattr("nbgpu._stores.budget.device_memory", lambda _: Space(0, 10**8))
    picker.pick(shell, "")
    text = capsys.readouterr().out
    assert text.startswith("100 MB of ")
    assert f"{mounted}/competitions/guess · 1 table · about 8 kB" in text
    assert f"{mounted}/old · size unknown" in text
    assert f"data = nbgpu.load('{mounted}/datasets/owner/pets', image_size=128)" in text
    assert re.search("^mnist .*to download · about 55 MB, 55% of what is free", text, re.MULTILINE)
    assert re.search("^cifar10 .*185 MB, too large to fit", text, re.MULTILINE)
    assert shell.user_ns == {}


@pytest.mark.parametrize("source", ["digits", "'{}/datasets/owner/pets'", "{}/competitions/guess"])
def test_an_argument_loads_at_once_and_the_code_does_the_same(shell, mounted, capsys, source):
    picker.pick(shell, source.format(mounted))
    printed = {}
    exec(capsys.readouterr().out.partition("the same:")[2], printed)
    pairs = zip(shell.user_ns["data"].train.tensors, printed["data"].train.tensors, strict=True)
    assert [torch.equal(*pair) for pair in pairs] == [True, True]


def test_no_variable_is_overwritten_without_a_word(shell, capsys):
    shell.user_ns["data"] = "mine"
    picker.pick(shell, "digits")
    first, said = shell.user_ns["data2"], capsys.readouterr().out
    assert "`data` was taken" in said
    assert "in place of" not in said
    picker.pick(shell, "digits")
    assert "`data2`, in place of the dataset that it held" in capsys.readouterr().out
    assert (list(shell.user_ns), shell.user_ns["data"]) == (["data", "data2"], "mine")
    assert shell.user_ns["data2"] is not first


def test_the_button_refuses_a_name_in_use(shell, capsys, monkeypatch):
    monkeypatch.setattr(picker.widgets.Output, "clear_output", lambda _: None)
    panel = picker._panel(shell, "", {"digits": picker.offer("digits")}, "data")
    name, button = panel.children[2].children
    shell.user_ns["data"] = "made after the picker was shown"
    button.click()
    assert "such as data2" in capsys.readouterr().err
    assert shell.user_ns == {"data": "made after the picker was shown"}
    name.value = "data2"
    button.click()
    assert len(shell.user_ns["data2"].train) == 1797


@pytest.mark.parametrize(("source", "cause"), [("no such thing", "neither"), ("mnist", "OFFLINE")])
def test_a_refusal_reaches_the_caller(shell, monkeypatch, source, cause):
    monkeypatch.setenv("NBGPU_OFFLINE", "1")
    with pytest.raises(nbgpu.NbgpuError, match=cause):
        picker.pick(shell, source)
    assert shell.user_ns == {}
