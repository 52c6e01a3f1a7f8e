"""A real IPython kernel, and what a notebook would keep of each cell."""

import os
import tempfile
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client.manager import AsyncKernelManager, KernelManager

from tests import warm


class ColdKernelManager(KernelManager):
    """Connects through socket files: a free port may be taken before the kernel binds it."""

    def __init__(self, **options):
        prefix = Path(tempfile.gettempdir(), f"kernel-{uuid.uuid4().hex}")
        super().__init__(transport="ipc", ip=str(prefix), **options)


class WarmKernelManager(ColdKernelManager):
    """Starts a kernel that has imported torch already."""

    def format_kernel_cmd(self, extra_arguments=None):
        _, *arguments = super().format_kernel_cmd(extra_arguments)
        return [warm.python(), *arguments]


class AsyncWarmKernelManager(AsyncKernelManager, WarmKernelManager):
    """The same, for nbclient."""


@dataclass
class Cell:
    displays: list = field(default_factory=list)  # each as it was last updated
    updates: int = 0
    printed: str = ""
    value: str | None = None
    error: str | None = None
    traceback: str = ""
    next_input: str | None = None

    @property
    def text(self):
        return "\n".join([self.printed, *(shown["text/plain"] for shown in self.displays)])


class Kernel:
    def __init__(self, manager, client):
        self._manager, self._client = manager, client

    def run(self, code, *, interrupt_after_updates=None, fails=False):
        cell, positions = Cell(), {}

        def on_message(message):
            kind, content = message["msg_type"], message["content"]
            display_id = content.get("transient", {}).get("display_id")
            if kind == "display_data":
                positions[display_id] = len(cell.displays)
                cell.displays.append(content["data"])
            elif kind == "update_display_data" and display_id in positions:
                cell.displays[positions[display_id]] = content["data"]
                cell.updates += 1
                if cell.updates == interrupt_after_updates:
                    self._manager.interrupt_kernel()
            elif kind == "stream":
                cell.printed += content["text"]
            elif kind == "execute_result":
                cell.value = content["data"]["text/plain"]
            elif kind == "error":
                cell.traceback = "\n".join(content["traceback"])

        reply = self._client.execute_interactive(
            code, output_hook=on_message, timeout=300, stop_on_error=False
        )["content"]
        cell.error = reply.get("ename")
        cell.next_input = next((each.get("text") for each in reply.get("payload", ())), None)
        assert bool(cell.error) == fails, cell.traceback + cell.printed
        return cell


@contextmanager
def running_kernel(folder, manager_class=ColdKernelManager, **variables):
    environment = {**os.environ, "IPYTHONDIR": str(folder / "ipython"), **variables}
    environment.pop("JPY_SESSION_NAME", None)
    manager = manager_class()
    manager.start_kernel(cwd=str(folder), env=environment)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@contextmanager
def kernel_with_nbgpu(folder, *cells):
    with running_kernel(folder, WarmKernelManager) as kernel:
        for cell in ("%load_ext nbgpu", *cells):
            kernel.run(cell)
        yield kernel
