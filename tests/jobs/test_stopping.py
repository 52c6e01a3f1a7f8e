"""Interrupts and kills leave no process and no file behind."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests import warm
from tests.jobs.helpers import STUCK, alive, stuck_processes, value_of, wait_until
from tests.kernel import kernel_with_nbgpu


@pytest.fixture(autouse=True)
def no_cards(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_an_interrupt_in_jupyter_keeps_the_finished_results(tmp_path):
    def interrupt():
        processes = stuck_processes(tmp_path)
        kernel._manager.interrupt_kernel()
        return processes

    with kernel_with_nbgpu(tmp_path, STUCK) as kernel, ThreadPoolExecutor() as threads:
        processes = threads.submit(interrupt)
        cell = kernel.run("results = nbgpu.map_gpus(stuck_at_one, range(3))", fails=True)
        assert alive(processes.result()) == []
        assert cell.error == "KeyboardInterrupt"
        assert "Traceback" not in cell.printed
        kernel.run(cell.printed.splitlines()[-1].strip())
        assert value_of(kernel, "finished") == {0: 10}
        helpers = psutil.Process(value_of(kernel, "os.getpid()")).children(recursive=True)
        assert all("resource_tracker" in " ".join(each.cmdline()) for each in helpers)
    wait_until(lambda: not alive(helpers))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_to_a_script_alone_which_has_no_main_guard(number, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    script = tmp_path / "script.py"
    script.write_text(
        f"{STUCK}\n"
        f"import tempfile; tempfile.tempdir = {str(temporary)!r}\n"
        "print(os.getpid(), flush=True)\n"
        "nbgpu.map_gpus(stuck_at_one, (item for item in range(3)))"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([warm.python(), script], cwd=tmp_path, **pipes) as client:
        try:
            python = psutil.Process(int(client.stdout.readline()))
            processes = stuck_processes(tmp_path) + python.children()
            assert list(temporary.glob("nbgpu-*"))
            python.send_signal(number)
            printed, errors = client.communicate(timeout=200)
        finally:
            client.kill()
    wait_until(lambda: not alive(processes))
    assert list(temporary.glob("nbgpu-*")) == []
    if number == signal.SIGINT:
        assert printed.startswith("nbgpu: The jobs were stopped. 1 job finished.")
        assert errors.count("Traceback") == 1
        assert errors.rstrip().endswith("KeyboardInterrupt")
