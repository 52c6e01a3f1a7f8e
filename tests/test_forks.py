"""Forking, in processes of their own, since neither the guard nor an import can be taken back."""

import os
import subprocess
import sys

import pytest

GARBAGE = """
import gc, os, sys, threading
from nbgpu._machine.collector import collector_paused
from nbgpu._machine.devices import guard_forks

class Cycle:
    def __init__(self, name):
        self.name, self.me = name, self

    def __del__(self):
        print(self.name, "freed by", "parent" if os.getpid() == parent else "child", flush=True)

parent = os.getpid()
os.register_at_fork(after_in_child=lambda: [[] for _ in range(50_000)])  # another library's
guard_forks()

def fork():
    gc.collect()
    Cycle("inherited")
    if not os.fork():
        Cycle("own")
        gc.collect()
        print("collecting:", gc.isenabled(), flush=True)
        os._exit(0)
    os.wait()

if sys.argv[1] == "during another thread's pause":
    with collector_paused():
        (thread := threading.Thread(target=fork)).start()
        thread.join()
else:
    fork()
gc.collect()
print("collecting:", gc.isenabled())
"""
DURING_A_PAUSE = """
import gc, os, threading
from nbgpu._machine.collector import collector_paused

def fork():
    if not os.fork():
        print(gc.isenabled(), flush=True)
        os._exit(0)
    os.wait()

def fork_in_another_thread():
    thread = threading.Thread(target=fork)
    thread.start()
    thread.join()

with collector_paused():
    fork_in_another_thread()
    print(gc.isenabled(), flush=True)
gc.disable()  # the user's own choice
with collector_paused():
    fork_in_another_thread()
print(gc.isenabled())
"""
AFTER_IMPORTS = """
import importlib, os, pkgutil, signal, torch, nbgpu

for module in pkgutil.walk_packages(nbgpu.__path__, "nbgpu."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
if not os.fork():
    signal.alarm(30)
    print(torch.ones(1_000_000).sum().item(), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.parametrize("when", ["as usual", "during another thread's pause"])
def test_a_fork_collects_only_its_own_garbage(when):
    printed = subprocess.check_output([sys.executable, "-c", GARBAGE, when], text=True)
    assert printed.splitlines() == [
        "own freed by child",
        "collecting: True",
        "inherited freed by parent",
        "collecting: True",
    ]


def test_a_fork_does_not_inherit_another_threads_pause_of_the_collector():
    printed = subprocess.check_output([sys.executable, "-c", DURING_A_PAUSE], text=True)
    assert printed.split() == ["True", "False", "False", "False"]


def test_a_fork_can_compute_after_any_import():
    """Once torch has started its OpenMP threads, a fork waits for them for ever."""
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", AFTER_IMPORTS]
    assert subprocess.check_output(command, text=True, env=environment) == "1000000.0\n"
