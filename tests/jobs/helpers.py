import ast
import time
from contextlib import suppress

import psutil

# A job that is stuck with two loader workers, which cannot notice that their parent has gone.
STUCK = """
import os, time, torch, nbgpu
from pathlib import Path

def hang(batch):
    job = os.getppid()
    Path(f"stuck-{os.getpid()}-{job}-{os.getsid(job)}").touch()
    time.sleep(600)

def stuck_at_one(item):
    if item == 1:
        list(torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=hang))
    return item + 10
"""


def value_of(kernel, expression):
    return ast.literal_eval(kernel.run(f"print(repr({expression}))").printed)


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def stuck_processes(folder):
    """Waits for `STUCK` to get there, and gives its worker, its job and the loader's workers."""
    wait_until(lambda: len(list(folder.glob("stuck-*"))) == 2)
    pids = set()
    for path in list(folder.glob("stuck-*")):
        pids.update(map(int, path.name.split("-")[1:]))
        path.unlink()
    assert len(pids) == 4
    return [psutil.Process(pid) for pid in pids]


def alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return list(filter(is_alive, processes))
