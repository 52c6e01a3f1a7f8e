import re
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import nbgpu
from nbgpu._datasets import offers
from nbgpu._machine.host import Space
from nbgpu._magics import picker
from tests.datasets.helpers import write
from tests.lab import command

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(autouse=True)
def mounted(tmp_path, monkeypatch):
    """Kaggle's input folder, in both its layouts."""
    root = tmp_path / "input"
    monkeypatch.setattr(offers, "KAGGLE_INPUT", root)
    monkeypatch.setenv("NBGPU_CACHE", str(tmp_path / "cache"))
    table = "a,label\n" + "1,0\n" * 1000
    write(root, {"competitions/guess/train.csv": table, "old/broken.png": b"x"})
    write(root, {f"datasets/owner/pets/{MARKUP}/a.png": 1, "datasets/owner/pets/dog/a.png": 2})
    Image.new("RGB", (9, 7)).save(root / "datasets/owner/pets/dog/b.png")
    return root


@pytest.fixture
def shell():
    return SimpleNamespace(user_ns={})


def test_without_widgets_it_lists_sizes_and_code(shell, mounted, capsys, monkeypatch):
    monkeypatch.setattr("nbgpu._feed.budget.device_memory", lambda _: Space(0, 10**8))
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


def test_the_users_own_variable_is_left_alone(shell):
    shell.user_ns["data"] = "mine"
    picker.pick(shell, "digits")
    picker.pick(shell, "digits")
    assert (list(shell.user_ns), shell.user_ns["data"]) == (["data", "data2"], "mine")
    with pytest.raises(nbgpu.NbgpuError, match="neither"):
        picker.pick(shell, "no such thing")


@pytest.mark.browser
def test_the_click(lab, mounted):
    setup = f"""
import os, pathlib, nbgpu._datasets.offers
os.environ["NBGPU_CACHE"] = {str(mounted.parent / "cache")!r}
nbgpu._datasets.offers.KAGGLE_INPUT = pathlib.Path({str(mounted)!r})
%load_ext nbgpu"""
    lab.write("picker.ipynb", [setup.strip(), "%gpu load", "'data' in dir() and len(data.train)"])
    with lab.open("picker.ipynb") as page:
        command(page, "notebook:run-all-cells")
        menu, panel = page.locator(".widget-select select"), page.locator(".widget-vbox")

        def click(choice):
            menu.select_option(label=menu.locator("option", has_text=choice).text_content())
            page.get_by_role("button", name="Load", exact=True).click()

        click("kmnist")
        panel.get_by_text("NBGPU_OFFLINE forbids").wait_for()
        click("owner/pets")
        panel.locator("b", has_text=MARKUP).wait_for()
        assert panel.locator("img[src=x]").count() == 0
        click("1,797")
        panel.get_by_text("data = nbgpu.load('digits')").wait_for()
        assert panel.locator("img").count() == 8
        page.screenshot(path=lab.root / "picker.png")
        page.locator(".jp-InputArea-editor").last.click()
        command(page, "notebook:run-cell")
        page.locator(".jp-OutputArea-executeResult", has_text="1797").wait_for()
