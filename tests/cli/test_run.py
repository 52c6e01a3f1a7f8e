"""`nbgpu run`, alone and as two gloo ranks on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

import nbgpu
from nbgpu._cli.script import Reporter
from nbgpu._run.watching import Watch
from tests import warm
from tests.kernel import WarmKernelManager, running_kernel

TRAIN = """\
import json, os, signal, sys, time
import torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

class Numbers:
    def __init__(self, slow):
        self.slow = slow
    def __len__(self):
        return 320
    def __getitem__(self, index):
        if self.slow:
            time.sleep(0.01)
        return torch.full((4,), float(index))

def train(mode="slow"):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    data = Numbers(slow=rank == 1)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    for epoch in range(3):
        if epoch == 2 and rank == 1 and mode == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        for x in loader:
            model(x).sum().backward()
    dist.destroy_process_group()

if __name__ == "__main__":
    train(*sys.argv[1:])
"""
FIXED = """\
import json, sys, torch, torch.distributed as dist, nbgpu
from torch.utils.data import DataLoader, DistributedSampler
from train import Numbers

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
fixes = {
    "none": lambda loader: loader,
    "preload": nbgpu.preload,
    "cache": lambda loader: nbgpu.cache(loader, folder="shared-cache"),
    "prefetch": nbgpu.prefetch,
    "echo": lambda loader: nbgpu.echo(loader, passes=2),
    "tune": nbgpu.tune,
    "speed_up": nbgpu.speed_up,
}
seen = {}
for name, fix in fixes.items():
    data = Numbers(slow=False)
    loader = fix(DataLoader(data, 8, sampler=DistributedSampler(data)))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for x in loader:
            model(x).sum().backward()
            seen.setdefault(name, [[], []])[epoch] += x[:, 0].int().tolist()
with open(f"seen{dist.get_rank()}.json", "w") as file:
    json.dump(seen, file)
"""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*options):
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", *address, *options, "-m", "nbgpu", "run"]


def two_ranks():
    return torchrun("--nproc-per-node=2", f"--master-port={free_port()}")


def start(folder, *arguments, is_warm=True):
    executable = warm.python() if is_warm else sys.executable
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | LOOPBACK | {"PYTHON_EXEC": executable}  # torchrun's ranks
    return subprocess.Popen([executable, *arguments], cwd=folder, env=environment, **pipes)


def python(folder, *arguments, is_warm=True):
    with start(folder, *arguments, is_warm=is_warm) as process:
        try:
            out, err = process.communicate(timeout=300)
        finally:
            process.terminate()
    return process.returncode, out, err


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    return tmp_path


def test_a_script_keeps_its_arguments_and_exit_code(folder):
    (folder / "alone.py").write_text(
        "import os, sys, torch\nfrom train import Numbers\nprint(__name__, sys.argv)\n"
        "loader = torch.utils.data.DataLoader(Numbers(True), 8, num_workers=2)\n"
        "list(loader)\nos.chdir('/')\nsys.exit(7)\n"
    )
    command = ["-m", "nbgpu", "run", "--save", "run.json", "alone.py", "--save", "-h"]
    code, out, err = python(folder, *command)
    assert code == 7, err
    assert "__main__ ['alone.py', '--save', '-h']" in out
    assert "import nbgpu\n" in nbgpu.load_run(folder / "run.json").findings[0].fix
    assert "time.sleep(0.01)" in python(folder, "-m", "nbgpu", "report", "run.json")[1]
    python(folder, *["-m", "nbgpu", "report", "run.json", "--save", "run.html"])
    assert "Waiting for data" in (folder / "run.html").read_text()


def test_a_scripts_output_is_unbroken_and_the_printed_diff_fixes_it(folder):
    (folder / "alone.py").write_text(
        "import torch\nfrom train import Numbers\ndef main():\n"
        "    loader = torch.utils.data.DataLoader(Numbers(True), 32)\n"
        "    for epoch in range(2):\n        for x in loader:\n"
        "            print(int(x.sum()), flush=True)\nmain()\n"
    )
    sums = [str(4 * sum(range(start, start + 32))) for start in range(0, 320, 32)] * 2
    code, out, err = python(folder, "-m", "nbgpu", "run", "alone.py")
    assert (code, out.splitlines()[:20]) == (0, sums), err
    assert out.splitlines()[20].startswith("alone.py: Waiting for data")
    assert "alone.py: " in err
    subprocess.run(["patch", "-p0"], input=out, text=True, cwd=folder, check=True)
    code, out, err = python(folder, "-m", "nbgpu", "run", "--save", "run.json", "alone.py")
    assert code == 0, err
    assert [line for line in out.splitlines() if line.isdigit()] == sums
    assert nbgpu.load_run(folder / "run.json")._read().loaders[0].fixes == ["preload"]


def test_a_failing_script_shows_its_own_traceback(folder):
    (folder / "bad.py").write_text("raise ValueError('mine')\n")
    code, _, err = python(folder, "-m", "nbgpu", "run", "bad.py", is_warm=False)
    assert code == 1
    assert err.count("File ") == 1
    assert err.endswith("ValueError: mine\n")


@pytest.mark.parametrize(
    ("command", "words"),
    [("run missing.py", "no script"), ("run --save a.txt train.py", "must end in .json")],
)
def test_misuse(folder, command, words):
    code, _, err = python(folder, "-m", "nbgpu", *command.split())
    assert (code, words in err) == (2, True)


def assert_rank_1_is_named(run):
    top = run.findings[0]
    assert (top.cause, top.source) == ("straggler", "time.sleep(0.01)")
    assert top.message.startswith("Rank 1 holds up the rest")
    assert (run.steps, run.samples) == (240, 960)


def test_a_slow_rank_is_named_once(folder):
    code, out, err = python(folder, *two_ranks(), "--save", "run.json", "train.py")
    assert code == 0, err
    assert out.count("Rank 1 holds up") == 1
    assert_rank_1_is_named(nbgpu.load_run(folder / "run.json"))
    assert not (folder / "run.json.ranks").exists()


def test_ranks_that_end_together_report_once_and_leave_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "3")
    ended = []
    for rank in "012":
        monkeypatch.setenv("RANK", rank)
        reporter = Reporter(tmp_path / "run.json")
        with Watch("together", reporter.file) as run:
            list(nbgpu.track(range(3)))
        ended.append((reporter, run))
    for reporter, run in ended:
        reporter.finish(run)
    assert capsys.readouterr().out.count("together: ") == 1
    assert len(nbgpu.load_run(tmp_path / "run.json")._read().ranks) == 3
    assert list(tmp_path.iterdir()) == [tmp_path / "run.json"]


def test_two_machines_meet_in_a_shared_folder(folder):
    job = ["--nnodes=2", f"--master-port={free_port()}"]
    commands = [
        [*torchrun(*job, f"--node-rank={n}"), "--save", "run.json", "train.py"] for n in "01"
    ]
    with start(folder, *commands[0]) as first:
        assert python(folder, *commands[1])[0] == 0
        first.communicate(timeout=60)
    assert_rank_1_is_named(nbgpu.load_run(folder / "run.json"))


def test_a_killed_rank_leaves_a_readable_run_and_no_hang(folder):
    code, out, _ = python(folder, *two_ranks(), "--save", "run.json", "train.py", "killed")
    assert code != 0
    assert "died" in out
    for path in ("run.json", "run.json.ranks"):
        run = nbgpu.load_run(folder / path)
        assert [rank.outcome == "died" for rank in run._read().ranks] == [False, True]
        assert run.findings[0].cause == "straggler"


def test_every_fix_gives_each_rank_its_own_part_of_each_epoch(folder):
    (folder / "fixed.py").write_text(FIXED)
    # With no --save, ranks meet through their common parent, which warm ones lack.
    code, _, err = python(folder, *two_ranks(), "fixed.py", is_warm=False)
    assert code == 0, err
    ranks = [json.loads((folder / f"seen{rank}.json").read_text()) for rank in range(2)]
    for epoch in range(2):
        assert sorted(ranks[0]["none"][epoch] + ranks[1]["none"][epoch]) == list(range(320))
    for seen in ranks:
        plain, echoed = seen.pop("none"), seen.pop("echo")
        assert plain[0] != plain[1]
        assert seen == dict.fromkeys(["preload", "cache", "prefetch", "tune", "speed_up"], plain)
        assert [sorted(epoch) for epoch in echoed] == [sorted(epoch * 2) for epoch in plain]


def test_a_cell_gives_the_verdict_of_the_ranks_that_it_starts(folder):
    launches = [
        f"!{warm.python()} {' '.join(two_ranks())} train.py",
        f"notebook_launcher(train, num_processes=2, use_port='{free_port()}')",
    ]
    with running_kernel(folder, WarmKernelManager, PYTHON_EXEC=warm.python(), **LOOPBACK) as kernel:
        kernel.run("%load_ext nbgpu\nfrom accelerate import notebook_launcher")
        kernel.run(TRAIN.partition("if __name__")[0])
        for launch in launches:
            cell = kernel.run(f"%%gpu\n{launch}")
            assert " ".join(cell.text.split()).count("Rank 1 holds up") == 1, cell.text
            kernel.run("nbgpu.runs[-1].save('run.json')")
            assert_rank_1_is_named(nbgpu.load_run(folder / "run.json"))
