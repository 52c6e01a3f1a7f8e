"""Other tests trust the warm interpreter to report failures as `python` does."""

import os
import signal
import subprocess

import psutil
import pytest

from tests import warm


def start(folder, code, *arguments):
    (folder / "script.py").write_text(f"import os, sys, time\n{code}")
    return subprocess.Popen(
        [warm.python(), "script.py", *arguments],
        cwd=folder,
        env=os.environ | {"GIVEN": "given"},
        stdout=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize(
    ("ending", "status"),
    [("", 0), ("sys.exit(7)", 7), ("1 / 0", 1), ("os.kill(os.getpid(), 9)", -9)],
)
def test_a_script_gets_its_arguments_and_gives_its_status(tmp_path, ending, status):
    code = f"print(__name__, sys.argv, os.environ['GIVEN'])\n{ending}"
    with start(tmp_path, code, "a b") as client:
        assert client.communicate()[0] == "__main__ ['script.py', 'a b'] given\n"
    assert client.returncode == status


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_client_ends_the_script(tmp_path, number):
    with start(tmp_path, "print(os.getpid())\ntime.sleep(600)") as client:
        script = psutil.Process(int(client.stdout.readline()))
        client.send_signal(number)
    assert client.returncode == -number
    assert psutil.wait_procs([script], timeout=60)[1] == []
