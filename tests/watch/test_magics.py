import pytest

from tests.kernel import kernel_with_nbgpu, running_kernel

SETUP = """\
import time, torch
from torch.utils.data import DataLoader

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 400
    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.ones(4), index % 2

model = torch.nn.Linear(4, 2)
def epoch(batches):
    for x, y in batches:
        model(x).sum().backward()"""


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    with kernel_with_nbgpu(tmp_path_factory.mktemp("kernel"), SETUP) as kernel:
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run("nbgpu.runs.clear(); loader = DataLoader(Slow(), 8)")
    return shared_kernel


def test_watch_fix_and_compare(kernel):
    slow = kernel.run("%%gpu before\nepoch(loader)\nanswer = 42\nanswer")
    assert (slow.value, kernel.run("answer").value) == ("42", "42")
    assert len(slow.displays) == 1
    assert slow.updates
    assert "cell 2, line 8, in time.sleep" in " ".join(slow.text.split())
    assert kernel.run("%gpu report before").displays == slow.displays

    fix = kernel.run("%gpu fix").next_input
    assert fix == "loader = nbgpu.preload(loader)"
    kernel.run(fix)
    assert kernel.run("%%gpu after\nepoch(loader)\n1;  # hidden").value is None
    assert "as fast as before" in kernel.run("%gpu compare").text
    assert "slower than after" in kernel.run("%gpu compare after before").text


def test_a_loader_built_in_the_watched_cell_is_fixed_there(kernel):
    kernel.run("%%gpu\n\nloader = DataLoader(\n    Slow(), 8)  # mine\nepoch(loader)")
    assert kernel.run("%gpu fix").next_input == (
        "%%gpu\n\nloader = DataLoader(\n    Slow(), 8)  # mine\n"
        "loader = nbgpu.preload(loader)\nepoch(loader)"
    )


def test_a_line_in_the_watched_cell_is_numbered_as_the_user_sees_it(kernel):
    body = (
        "for x in DataLoader(range(50)):\n    epoch([(torch.ones(4), 0)] * 9)\n    time.sleep(0.02)"
    )
    cell = kernel.run(f"%%gpu\n\n{body}")
    number = kernel.run("len(In) - 2").value
    assert f"cell {number}, line 5" in " ".join(cell.text.split())


def test_an_error_stops_the_notebook_with_the_users_own_traceback(kernel):
    cell = kernel.run("%%gpu\nfor batch in loader:\n    batch.missing", fails=True)
    assert cell.error == "AttributeError"
    assert "missing" in cell.traceback
    assert "run_cell(" not in cell.traceback
    assert "1 step in" in cell.text


def test_an_interrupt_keeps_the_run_and_gives_the_verdict(kernel):
    cell = kernel.run("%%gpu\nwhile True: epoch(loader)", interrupt_after_updates=2, fails=True)
    assert cell.error == "KeyboardInterrupt"
    assert "interrupted" in cell.text
    assert "nbgpu.preload(loader)" in cell.text
    assert kernel.run("hasattr(DataLoader.__iter__, '__wrapped__')").value == "False"


def test_a_trial_ends_the_cell_cleanly(kernel):
    cell = kernel.run("%%gpu --seconds 1\nwhile True: epoch(loader)")
    assert "stopped after the trial" in cell.text


@pytest.mark.parametrize("workers", [0, 1])
def test_the_chart_moves_during_a_stall(kernel, workers):
    stall = f"DataLoader([0], collate_fn=lambda _: time.sleep(60), num_workers={workers})"
    cell = kernel.run(f"%%gpu\nlist({stall})", interrupt_after_updates=2, fails=True)
    assert cell.error == "KeyboardInterrupt"


def test_gpu_on_shows_only_cells_that_fetch(kernel):
    kernel.run("%gpu on")
    try:
        assert kernel.run("time.sleep(0.6)").displays == []
        assert len(kernel.run("epoch(loader)").displays) == 1
        assert len(kernel.run("%%gpu named\nepoch(loader)").displays) == 1
        assert "failed" in kernel.run("next(iter(loader)).missing", fails=True).text
    finally:
        kernel.run("%gpu off")
    assert kernel.run("epoch(loader)").displays == []
    assert kernel.run("[run.name for run in nbgpu.runs]").value == "[None, 'named', None]"


def test_reloading_the_extension_keeps_gpu_on_and_unloading_ends_it(kernel):
    kernel.run("%gpu on")
    kernel.run("%reload_ext nbgpu")
    assert len(kernel.run("next(iter(loader));").displays) == 1
    kernel.run("%unload_ext nbgpu")
    kernel.run("%load_ext nbgpu")
    assert kernel.run("next(iter(loader));").displays == []
    assert "usable" in kernel.run("%gpu").printed


def test_compare_takes_the_trainings_and_names_with_spaces(kernel, tmp_path):
    kernel.run("few = DataLoader(Slow(), 8, sampler=range(24))")
    kernel.run("%%gpu first try\nepoch(few)")
    kernel.run("%%gpu 'second try'\nepoch(few)")
    kernel.run("%%gpu\nepoch(few); 1 / 0", fails=True)
    kernel.run("%%gpu scoring\nwith torch.no_grad():\n    for x, y in few: model(x)")
    bare = kernel.run(f"%gpu compare --save {tmp_path}/both.html")
    assert [row.split("  ")[0] for row in bare.displays[0]["text/plain"].splitlines()[2:]] == [
        "first try",
        "second try",
    ]
    assert "a later run, which failed; scoring, which did not train" in bare.printed
    assert "first try vs. second try" in (tmp_path / "both.html").read_text()
    assert kernel.run("%gpu compare first try second try").displays == bare.displays
    assert "first try: " in kernel.run("%gpu report first try").text


def test_a_cell_that_fails_at_once_is_not_told_to_use_track(kernel):
    text = kernel.run("%%gpu\nmissing", fails=True).text
    assert "failed before its first batch" in text
    assert "track" not in text


def test_a_dataset_that_cannot_be_had_is_one_line(kernel, tmp_path):
    kernel.run(f"%env NBGPU_CACHE={tmp_path}")
    [line] = kernel.run("%gpu load mnist", fails=True).traceback.splitlines()
    assert "NBGPU_OFFLINE forbids downloading mnist. Unset it" in line


def test_clearing_shows_the_report_again_and_leaves_no_hook(kernel):
    hooks = "{'write', 'publish', 'clear_output'} & {*vars(sys.stderr), *vars(shell.display_pub)}"
    before = kernel.run(f"import sys; shell = get_ipython(); {hooks}").value
    cleared = kernel.run(
        "%%gpu\nfrom IPython.display import clear_output\n"
        "clear_output(); clear_output(wait=True); print(1); clear_output(wait=True)"
    )
    assert len(cleared.displays) == 4
    assert kernel.run(hooks).value == before


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("%gpu report", "Nothing has been watched"),
        ("%gpu compare", "takes two runs"),
        ("%gpu repot", "no command 'repot'"),
        ("%%gpu --seconds soon\npass", "invalid float"),
    ],
)
def test_misuse_names_the_way_out(kernel, line, words):
    assert words in kernel.run(line, fails=True).printed


def test_kaggles_batch_mode_gets_a_picture_and_the_headline_in_its_log(tmp_path):
    with running_kernel(tmp_path, KAGGLE_KERNEL_RUN_TYPE="Batch") as kernel:
        kernel.run("%load_ext nbgpu\nimport torch")
        cell = kernel.run("%%gpu\nlist(torch.utils.data.DataLoader(range(9)));")
        assert "CPU runtime" in kernel.run("%gpu").printed or "GPU 0" in kernel.run("%gpu").printed
    assert "Waiting for data" in cell.printed
    assert "<img" in cell.displays[0]["text/html"]
