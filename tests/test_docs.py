"""The code in the manual runs as written, offline."""

import re
import subprocess
from pathlib import Path

import pytest

import nbgpu
from nbgpu._explain import data_rules
from tests import warm
from tests.kernel import running_kernel

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks_of(p)], ids=lambda page: page.name)
def test_a_pages_code_runs_in_order(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks_of(page)))
    result = subprocess.run([warm.python(), script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_its_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_readmes_two_lines(tmp_path):
    lines = re.search(r"^```ipython\n(.*?)^```", PAGES[0].read_text(), re.MULTILINE | re.DOTALL)[1]
    with running_kernel(tmp_path) as kernel:
        kernel.run("import torch; train_dl = torch.utils.data.DataLoader(torch.ones(99, 4), 8)")
        assert "train_dl = nbgpu.preload(train_dl)" in kernel.run(lines).printed


def test_every_cause_has_an_entry_to_link_to():
    rules = "".join(path.read_text() for path in ROOT.glob("nbgpu/_explain/*.py"))
    causes = {*re.findall(r'Finding\(\s*"(\w+)"', rules), *data_rules._ACCOUNTS}
    entries = re.findall(r"^### (\w+)$", (ROOT / "docs/verdicts.md").read_text(), re.MULTILINE)
    assert causes == set(entries)


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in nbgpu.__all__ if f"`{name}" not in reference] == []


def test_the_architecture_page_names_every_package_and_only_what_exists():
    page = prose_of(ROOT / "docs/architecture.md")
    paths = [path for folder in ("nbgpu", "tests") for path in (ROOT / folder).rglob("*")]
    packages = [path.name for path in paths if path.parent.name == "nbgpu" and path.is_dir()]
    assert {name for name in packages if f"`{name}/" not in page} <= {"__pycache__"}
    named = re.findall(r"`([\w/]+\.py|[\w/]+/)`", page)
    known = [ROOT / "nbgpu", *paths]
    assert [name for name in named if not any(path.match(name) for path in known)] == []
    for pieces, places in re.findall(
        r"^\| (`\w+`[^|]*) \|.*\| (`\S+\.py`.*) \|$", page, re.MULTILINE
    ):
        files = re.findall(r"`(\S+)`", places)
        source = "".join(path.read_text() for path in paths if any(map(path.match, files)))
        for piece in re.findall(r"`(\w+)`", pieces):
            assert re.search(rf"^(class|def) {piece}\b", source, re.MULTILINE), piece
