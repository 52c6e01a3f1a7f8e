"""The chart and the picker in real JupyterLab. NBGPU_SCREENSHOTS names a folder for pictures."""

import os
from pathlib import Path

import nbformat
import pytest
from nbconvert import HTMLExporter

from nbgpu import compare
from nbgpu._record.recording import Span
from nbgpu._run import Run
from tests.explain.recordings import recording, site, t4
from tests.lab import command, wait_for_kernel
from tests.test_picker import MARKUP, write_inputs

pytestmark = pytest.mark.browser

SETUP = """\
%load_ext nbgpu
import os, time, torch, ipywidgets
from IPython.display import clear_output
from tqdm.auto import tqdm

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 160
    def __getitem__(self, index):
        time.sleep(0.002)
        while os.path.exists("stall"):
            time.sleep(0.05)
        return torch.ones(8), index % 2

loader, model = torch.utils.data.DataLoader(Slow(), 8), torch.nn.Linear(8, 2)
def epoch():
    for x, y in loader:
        model(x).sum().backward()"""
TRAIN = """\
%%gpu "<b>$a$</b>"
for number in tqdm(range(1000), desc="epochs"):
    epoch()
    if os.path.exists("stop"):
        break
print("done")"""
CLEARING = """\
%%gpu
print("first words")
for number in range(1000):
    epoch()
    clear_output(wait=number % 2)
    print("latest:", number)
    if os.path.exists("stop"):
        break
display(panel := ipywidgets.Output())
panel.clear_output()"""
DRAWING = "document.querySelector('.nbgpu img')?.src"
CHART_IS_DRAWN = """
[...document.querySelectorAll('.jp-RenderedHTML img')].filter(i => i.naturalWidth).length == 3"""
FAULTS = Path(__file__).with_name("legibility.js").read_text()
FIX = "nbgpu.preload(loader)"


@pytest.fixture
def stop(lab):
    """The file that ends a loop."""
    (lab.root / "stop").unlink(missing_ok=True)
    return lab.root / "stop"


def shoot(page, name):
    if folder := os.environ.get("NBGPU_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def see_it_move(page, times=3):
    for _ in range(times):
        before = page.evaluate(DRAWING)
        page.wait_for_function(
            f"old => {{ const now = {DRAWING}; return now && now != old }}", arg=before
        )


def report_on(page):
    """The words around the page's one chart."""
    page.wait_for_function(CHART_IS_DRAWN)
    assert "model not found" not in page.locator(".jp-Notebook").inner_text()
    return page.locator(".jp-RenderedHTML", has=page.locator("img")).inner_text()


def test_the_chart_moves_while_busy_and_survives_a_restart_and_reopening(lab, stop):
    stall = lab.root / "stall"
    lab.write("live.ipynb", [SETUP, TRAIN])
    with lab.open("live.ipynb") as page:
        command(page, "notebook:run-all-cells")
        see_it_move(page)
        page.get_by_text("unless it stops early (number").wait_for()
        assert page.evaluate(FAULTS) == []
        shoot(page, "live")
        stall.touch()
        see_it_move(page)
        assert page.locator(".jp-InputPrompt", has_text="*").count() == 1
        stall.unlink()
        stop.touch()
        page.get_by_text(FIX).wait_for()
        assert page.locator(".jp-OutputArea").get_by_text("epochs:").count() == 1
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        assert FIX in report_on(page)
        command(page, "docmanager:save", wait=True)

    notebook = nbformat.read(lab.root / "live.ipynb", 4)
    (chart,) = [o for o in notebook.cells[1].outputs if "text/html" in o.get("data", {})]
    assert set(chart.data) == {"text/html", "text/plain"}
    assert "Waiting for data" in chart.data["text/plain"]
    assert "<script" not in chart.data["text/html"]
    assert len(chart.data["text/html"]) < 40_000
    assert "Waiting for data" in HTMLExporter().from_notebook_node(notebook)[0]

    notebook.metadata.edited = True  # breaks the signature, so it opens untrusted
    nbformat.write(notebook, lab.root / "untrusted.ipynb")
    with lab.open("untrusted.ipynb", dark=True) as page:
        assert not page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(1).trusted")
        assert FIX in report_on(page)
        assert "<b>$a$</b>" in report_on(page)
        # The table of the time keeps its rows on one line, where styles are sanitized.
        label, line = (
            page.locator(".jp-RenderedHTML").get_by_text(words, exact=True).last
            for words in ("Waiting for data", "time.sleep(0.002)")
        )
        assert label.bounding_box()["x"] < line.bounding_box()["x"]
        assert abs(label.bounding_box()["y"] - line.bounding_box()["y"]) < 30
        shoot(page, "reopened")


def test_the_chart_needs_no_script_and_survives_a_reload_during_the_run(lab):
    lab.write("slow.ipynb", [SETUP, "%%gpu --show widget\nwhile True: epoch()"])
    with lab.open("slow.ipynb") as page:
        # A widget's library gets 2 s to load. This leaves it none.
        page.evaluate("AbortSignal.timeout = () => AbortSignal.abort(); 0")
        command(page, "notebook:run-all-cells")
        see_it_move(page)
        page.get_by_text("(cell 1, line 10)").wait_for()
        command(page, "docmanager:save", wait=True)
        page.on("dialog", lambda dialog: dialog.accept())
        page.reload()
        assert "(cell 1, line 10)" in report_on(page)


def test_clear_output_leaves_the_chart_and_the_verdict(lab, stop):
    lab.write("clearing.ipynb", [SETUP, CLEARING])
    with lab.open("clearing.ipynb") as page:
        command(page, "notebook:run-all-cells")
        for waits in (0, 1):  # after each kind of clearing
            page.wait_for_function(
                f"""document.querySelector('.nbgpu') &&
                [...document.querySelectorAll('.jp-OutputArea-output pre')]
                    .some(each => each.innerText.split('latest: ')[1] % 2 == {waits})"""
            )
        stop.touch()
        page.get_by_text(FIX).first.wait_for()
        wait_for_kernel(page)
        assert FIX in report_on(page)
        # What was printed alone: the report may quote the lines that print.
        printed = page.locator('[data-mime-type$="jupyter.stdout"]').all_inner_texts()
        assert "".join(printed).split()[:-1] == ["latest:"]


def test_run_all_adds_no_cell_and_compares_the_trainings_by_one_throughput(lab):
    cells = [
        SETUP,
        "%%gpu slow run\nfor _ in range(3): epoch()",
        "%gpu fix",
        "%%gpu fast run\nloader = nbgpu.preload(loader)\nfor _ in range(3): epoch()",
        "%%gpu\nwith torch.no_grad():\n    for x, y in loader: model(x)",
        "%gpu compare",
    ]
    lab.write("again.ipynb", cells)
    with lab.open("again.ipynb", height=2400) as page:
        command(page, "notebook:run-all-cells", wait=True)
        page.get_by_text("as fast as slow run").wait_for()
        page.get_by_text("which did not train").wait_for()
        rate = page.locator(".nbgpu tr", has_text="fast run").locator("td").nth(2).inner_text()
        assert page.get_by_text(f"· {rate} samples/s").count() == 1
        shoot(page, "run-all")
        command(page, "notebook:run-all-cells", wait=True)
        command(page, "docmanager:save", wait=True)
    sources = [cell.source for cell in nbformat.read(lab.root / "again.ipynb", 4).cells]
    assert sources == [cell.replace("%gpu fix", f"loader = {FIX}") for cell in cells]


def crowded_run(cards):
    """With every series and mark that a chart can have, and long labels."""

    def levels(time):
        busy = {f"gpu{n}.utilization": 0.2 + 0.3 * n + time % 7 / 50 for n in range(cards)}
        memory = {f"gpu{n}.memory": (4 + 6 * n) * 1e9 for n in range(cards)}
        return busy | memory | {"cpu": 0.9, "ram": 2e10, "swap": 4e9, "shm": 5e8}

    source = "image = Image.open(self.folder / self.table.iloc[index].file).convert('RGB')"
    measured = recording(
        site("item", cpu=75, source=source, libraries=["PIL"], call="PIL.Image.Image.convert"),
        wait=80,
        name="a fairly long name for a run",
        gpus=[t4(0.26 + 0.3 * n, index=n, memory_peak=(4 + 6 * n) * 10**9) for n in range(cards)],
        levels=levels,
        spans=[Span(0, 40, False), Span(40, 50, True), Span(50, 90, False), Span(90, 100, True)],
    )
    return Run._of(measured)


@pytest.mark.parametrize("dark", [False, True], ids=["light", "dark"])
def test_everything_is_legible_in_wide_and_narrow_windows(lab, dark):
    runs, name = [crowded_run(1), crowded_run(2)], f"legible-{dark}.ipynb"
    lab.write(name, ["pass"])
    notebook = nbformat.read(lab.root / name, 4)
    notebook.cells[0].outputs = [
        nbformat.v4.new_output("display_data", {"text/html": each._repr_html_()})
        for each in (*runs, compare(*runs))
    ]
    nbformat.write(notebook, lab.root / name)
    with lab.open(name, dark=dark, height=1600) as page:
        for trusted in ("false", "true"):
            page.evaluate(f"jupyterapp.shell.currentWidget.model.cells.get(0).trusted = {trusted}")
            page.get_by_text("GPU 1 busy").wait_for()
            for width in (1150, 700):
                page.set_viewport_size({"width": width, "height": 1600})
                notebook_width = "document.querySelector('.jp-Notebook').clientWidth"
                page.wait_for_function(f"Math.abs({notebook_width} - {width}) < 150")
                shoot(page, f"{'dark' if dark else 'light'}-{width}-{trusted}")
                assert page.evaluate(FAULTS) == []


def test_a_click_in_the_picker_loads_a_dataset(lab, tmp_path):
    mounted = write_inputs(tmp_path / "input")
    setup = f"""
import os, pathlib, nbgpu._magics.picker
os.environ["NBGPU_CACHE"] = {str(tmp_path / "cache")!r}
nbgpu._magics.picker.KAGGLE_INPUT = pathlib.Path({str(mounted)!r})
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
