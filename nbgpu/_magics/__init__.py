"""`%gpu` and `%%gpu`."""

import sys

from IPython.core.interactiveshell import InteractiveShell

from nbgpu._magics.gpu import GpuMagics
from nbgpu._show.displays import choose_way, warm_up


def register(shell: InteractiveShell) -> None:
    unregister(shell)
    shell.register_magics(GpuMagics(shell))
    shell.user_ns.setdefault("nbgpu", sys.modules["nbgpu"])  # for the fixes that verdicts write
    warm_up(choose_way(True))


def unregister(shell: InteractiveShell) -> None:
    manager = shell.magics_manager
    if magics := manager.registry.pop(GpuMagics.__name__, None):
        magics.every_cell.turn_off()
        for table in manager.magics.values():
            table.pop("gpu", None)
