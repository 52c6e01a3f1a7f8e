import json
import pickle
import re
from base64 import b64decode
from dataclasses import asdict
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

import nbgpu
from nbgpu._run import Run
from tests.explain.recordings import recording, site, t4

SAVED = Path(__file__).with_name("run-v1.json")
HOSTILE = '</pre><script>alert("x")</script><img src=x onerror=alert(1)>\x1b[2J&amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def hostile_run():
    decode = site("item", cpu=80, source=HOSTILE, libraries=["PIL"], call=HOSTILE, file=HOSTILE)
    return Run._of(recording(decode, wait=80, name=HOSTILE, gpus=[t4(0.2, name=HOSTILE)]))


def test_json_comes_back_whole(tmp_path):
    run = hostile_run()
    for loaded in (
        nbgpu.load_run(run.save(tmp_path / "new/run.json")),
        pickle.loads(pickle.dumps(run)),
    ):
        assert loaded._read() == run._read()
        assert loaded.findings == run.findings
        assert loaded.summary() == run.summary()
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["run.json"]


def test_a_version_1_file_opens_whole():
    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return all(within(a, b) for a, b in zip(old, new, strict=True))
        return old == new

    run, stored = nbgpu.load_run(SAVED), json.loads(SAVED.read_text())
    assert within(stored["recording"], asdict(run._read()))
    assert within(stored["findings"], [asdict(finding) for finding in run.findings])
    assert (run.name, run.findings[0].cause) == ("before", "item_compute")
    assert run.findings[0].fix in repr(run)
    assert run.plot().data


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:900], "is damaged"),
        (lambda text: "", "is not JSON"),
        (lambda text: "<!doctype html>", "is not JSON"),
        (lambda text: '{"cells": []}', "not a run"),
        (lambda text: "[1]", "not a run"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade nbgpu"),
        (lambda text: re.sub(r'"cores": \d+', '"cores": "2"', text), "recording.machine.cores"),
        (lambda text: re.sub(r'"seconds": [\d.]+', '"seconds": NaN', text), "recording.seconds"),
        (lambda text: text.replace('"machine"', '"other"'), "incomplete"),
    ],
)
def test_a_damaged_or_foreign_file_gets_a_clear_error(tmp_path, damage, words):
    path = tmp_path / "run.json"
    path.write_text(damage(SAVED.read_text()))
    with pytest.raises(nbgpu.NbgpuError, match=words) as caught:
        nbgpu.load_run(path)
    assert str(path) in str(caught.value)


def test_bad_paths(tmp_path):
    with pytest.raises(nbgpu.NbgpuError, match="No such file"):
        nbgpu.load_run(tmp_path / "missing.json")
    with pytest.raises(nbgpu.NbgpuError, match=r"Use \.json or \.html"):
        hostile_run().save(tmp_path / "run.png")
    (tmp_path / "file").touch()
    with pytest.raises(nbgpu.NbgpuError, match="Cannot write"):
        hostile_run().save(tmp_path / "file/run.json")


def test_users_text_stays_text_and_pages_load_nothing(tmp_path):
    run = hostile_run()
    comparison = nbgpu.compare(run, Run._of(recording(name="<b>")))
    for shown, pictures in ((run, 3), (comparison, 6)):
        page = Page(shown.save(tmp_path / "page.html").read_text())
        assert HOSTILE in page.text
        assert not {"script", "link"} & {tag for tag, _ in page.tags}
        images = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
        assert len(images) == pictures
        for image in images:
            picture = ElementTree.fromstring(b64decode(image.partition("base64,")[2]))
            assert {node.tag.rpartition("}")[2] for node in picture} == {"path"}
    assert "<script" not in run.plot().to_json().replace("\\u003c", "<")
    assert "\x1b" not in repr(run) + repr(comparison)


def test_a_page_has_the_runs_name_and_date(tmp_path):
    with nbgpu.watch("night run", show=False) as run:
        pass
    page = nbgpu.load_run(run.save(tmp_path / "run.json")).save(tmp_path / "run.html").read_text()
    assert re.search(r"<title>night run, 20\d\d-\d\d-\d\d \d\d:\d\d", page)
