"""The fork guard, in a process of its own because it cannot be taken off."""

import subprocess
import sys

SCRIPT = """
import gc, os
from nbgpu._machine.devices import guard_forks

class Cycle:
    def __init__(self, name):
        self.name, self.me = name, self

    def __del__(self):
        print(self.name, "freed by", "parent" if os.getpid() == parent else "child", flush=True)

parent = os.getpid()
os.register_at_fork(after_in_child=lambda: [[] for _ in range(50_000)])  # another library's
guard_forks()
gc.collect()
Cycle("inherited")
if not os.fork():
    Cycle("own")
    gc.collect()
    print("collecting:", gc.isenabled(), flush=True)
    os._exit(0)
os.wait()
gc.collect()
print("collecting:", gc.isenabled())
"""


def test_a_fork_collects_only_its_own_garbage():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).splitlines() == [
        "own freed by child",
        "collecting: True",
        "inherited freed by parent",
        "collecting: True",
    ]
