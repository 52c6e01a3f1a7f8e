"""One call from a real kernel with many kinds of job, since each call pays for importing torch."""

import re

import pytest
import torch

from nbgpu._items.rng import draw_seed
from tests.jobs.helpers import value_of
from tests.kernel import kernel_with_nbgpu

CELLS = """
import dataclasses, functools, logging, os, random, signal, sys, threading, time, warnings
from pathlib import Path
from random import random as drawn
import numpy as np, psutil, torch, nbgpu
from numpy.random import rand
from torch.utils.data import DataLoader, Dataset
from tqdm.notebook import tqdm

Path("project").mkdir()
os.chdir("project")
Path("beside.py").write_text("ANSWER = 42; LEFT = []")
import beside

SCALE, changed, lock = 2, [], threading.Lock()
log = logging.getLogger("mine")
log.addHandler(logging.StreamHandler())
log.setLevel(logging.INFO)
warnings.filterwarnings("ignore", "hushed")
torch.backends.cudnn.deterministic = True
torch.set_default_dtype(torch.float64)

@dataclasses.dataclass
class Batch:
    total: int

    def scaled(self):
        return self.total * SCALE

class Squares(Dataset):
    def __init__(self):
        self.transform = lambda index: square(index)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(index), os.getpid()

class Net(torch.nn.Linear):
    pass

class Unloadable:
    def __reduce__(self):
        return int, ("no number",)

@nbgpu.cache
def power(number, exponent=2):
    return number**exponent

@functools.lru_cache
def square(number):
    return power(number)

class Noisy(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        fixed = torch.tensor(index)
        return fixed + torch.rand(())

preloaded = nbgpu.preload(DataLoader(Noisy(), 4))
preloading = nbgpu._one_off.state.seconds

def loads():
    def collate(items):
        return Batch(sum(item[0] for item in items)), items[0][1]

    global kept
    kept = DataLoader(Squares(), 2, num_workers=2, collate_fn=collate, persistent_workers=True)
    return list(kept)

def saves():
    torch.save(Net(1, 1), "net.pt")
    threading.Thread(target=time.sleep, args=(600,)).start()

def leaves():
    changed.append(1)
    beside.LEFT.append(1)
    return len(changed), len(beside.LEFT), beside.ANSWER, os.getcwd()

def prints():
    for step in tqdm(range(50), mininterval=0):
        print("a line é") if step == 20 else None
    log.info("logged")
    display("displayed")
    warnings.warn("hushed")
    warnings.warn("warned")
    os.write(1, b"from C, unfinished")

def draws():
    return torch.initial_seed(), torch.rand(1).item(), np.random.rand(), random.random()

def seeds():
    random.seed(3), np.random.seed(3)
    return drawn(), rand()

def divide(number):
    return number / 0

def is_killed():
    if not os.fork():
        Path("orphan").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)
    time.sleep(600)

def finds_orphan():
    pid = int(Path("orphan").read_text())
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"

def kills_its_worker():
    os.kill(os.getppid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)

jobs = {
    "draws": draws,
    "draws again": draws,
    "loads": loads,
    "preloaded": lambda: [batch.int().tolist() for batch in preloaded],
    "saves": saves,
    "leaves": leaves,
    "raises": lambda: divide(1),
    "raises too": None,
    "leaves again": leaves,
    "prints": prints,
    "seeds": seeds,
    "settings": lambda: (torch.backends.cudnn.deterministic, str(torch.ones(1).dtype)),
    "killed": is_killed,
    "finds orphan": finds_orphan,
    "exits": lambda: os._exit(3),
    "bad item": lock,
    "unloadable item": Unloadable(),
    "bad result": lambda: (each for each in "ab"),
    "unloadable result": Unloadable,
    "worker killed": kills_its_worker,
    "last": lambda: 1,
}
jobs["raises too"] = jobs["raises"]
"""
CALL = """
torch.manual_seed(0)
try:
    results = nbgpu.map_gpus(lambda job: job(), jobs)
except nbgpu.NbgpuError as error:
    message = str(error)
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    hide = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''"
    with kernel_with_nbgpu(tmp_path_factory.mktemp("notebook"), hide, CELLS, "%gpu on") as kernel:
        kernel.call = kernel.run(CALL)
        kernel.run("%gpu off")
        kernel.message = value_of(kernel, "message")
        kernel.run(kernel.message.splitlines()[-1].strip())  # what it says to type
        yield kernel


def cause(kernel, job):
    return re.search(rf"^Jobs? {job}:\n(.*?)\n\n", kernel.message, re.M | re.S)[1]


def test_the_other_jobs_go_on_and_their_results_are_kept_in_order(kernel):
    assert kernel.message.startswith("9 of 21 jobs failed.")
    assert "12 jobs finished" in kernel.message
    names = value_of(kernel, "list(finished)")
    assert names == [name for name in value_of(kernel, "list(jobs)") if name in names]
    assert (len(names), names[-1]) == (12, "last")


def test_a_failure_gives_its_traceback_at_once_and_in_the_error(kernel):
    traceback = cause(kernel, "'raises', 'raises too'")
    assert re.search(r"in divide\n +return number / 0\n.*ZeroDivisionError", traceback, re.S)
    assert "_jobs" not in traceback
    assert kernel.call.printed.count(traceback) == 1
    assert "[job raises too] failed in the same way." in kernel.call.printed


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ("killed', 'worker killed", "lack of RAM.*num_workers"),
        ("exits", r"crashed \(exit code 3\)"),
        ("bad item", "item cannot be pickled.*lock.*inside the function"),
        ("unloadable item", "no number.*could not be rebuilt.*inside the function"),
        ("bad result", "generator.*result could not be pickled.*Return tensors"),
        ("unloadable result", "result cannot be unpickled.*no number.*Return tensors"),
    ],
)
def test_other_failures_name_the_cause(kernel, job, words):
    assert re.search(words, cause(kernel, f"'{job}'"), re.S)


def test_a_loaders_workers_run_the_cells_code(kernel):
    assert value_of(kernel, "[batch.total for batch, _ in finished['loads']]") == [1, 13]
    assert value_of(kernel, "len({pid for _, pid in finished['loads']})") == 2


def test_a_preloaded_loader_is_split_again_from_the_cells_source(kernel):
    assert value_of(kernel, "finished['preloaded']") == [[0, 1, 2, 3]]


def test_results_are_of_the_cells_classes_which_still_see_its_globals(kernel):
    kernel.run("batch, SCALE = finished['loads'][1][0], 10")
    assert value_of(kernel, "[type(batch) is Batch, batch.scaled()]") == [True, 130]


def test_a_job_can_save_a_whole_model_of_a_cells_class(kernel):
    assert value_of(kernel, "type(torch.load('net.pt', weights_only=False)) is Net")


def test_each_job_starts_afresh_in_the_notebooks_folder(kernel):
    expected = (1, 1, 42, value_of(kernel, "os.getcwd()"))
    assert value_of(kernel, "[finished['leaves'], finished['leaves again']]") == [expected] * 2
    assert value_of(kernel, "changed") == []
    assert value_of(kernel, "finished['finds orphan']") is False


def test_the_notebooks_torch_settings_hold(kernel):
    assert value_of(kernel, "finished['settings']") == (True, "torch.float64")


def test_what_a_job_prints_reaches_the_cell_with_each_bar_once(kernel):
    lines = re.findall(r"^\[job prints\] (.*)", kernel.call.printed, re.M)
    assert {"a line é", "logged", "displayed", "from C, unfinished"} <= set(lines)
    assert [re.search(r"\d+/50", line)[0] for line in lines if "/50" in line] == ["50/50"]
    assert "UserWarning: warned" in kernel.call.printed
    assert "hushed" not in kernel.call.printed


def test_random_streams_follow_the_notebooks_seed_and_the_position(kernel):
    first, second = value_of(kernel, "[finished['draws'], finished['draws again']]")
    seed = draw_seed(torch.Generator().manual_seed(0))
    assert (first[0], second[0]) == (seed, seed + 1)
    assert not set(first) & set(second)


def test_a_jobs_own_seed_reaches_functions_imported_by_name(kernel):
    assert value_of(kernel, "finished['seeds'] == seeds()")


def test_progress_is_shown_and_a_watch_has_nothing_to_say(kernel):
    assert [shown["text/plain"][:5] for shown in kernel.call.displays] == ["Jobs:"]
    assert value_of(kernel, "len(nbgpu.runs)") == 0


def test_a_later_run_is_not_charged_with_the_jobs_time(kernel):
    kernel.run("%%gpu\nfor batch in nbgpu.prefetch(DataLoader(range(4))): pass")
    charged = value_of(kernel, "nbgpu.runs[-1]._read().earlier_loading_seconds")
    assert charged == pytest.approx(value_of(kernel, "preloading"))
