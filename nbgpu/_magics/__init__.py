"""`%gpu` and `%%gpu`."""

import sys
from typing import Any

from nbgpu._magics.gpu import GpuMagics
from nbgpu._show.displays import choose_way, warm_up


def register(shell: Any) -> None:
    unregister(shell)
    shell.register_magics(GpuMagics(shell))
    shell.user_ns.setdefault("nbgpu", sys.modules["nbgpu"])  # for the fixes that verdicts write
    warm_up(choose_way(True))


def unregister(shell: Any) -> None:
    manager = shell.magics_manager
    if magics := manager.registry.pop(GpuMagics.__name__, None):
        magics.every_cell.turn_off()
        for table in manager.magics.values():
            table.pop("gpu", None)
