"""Reads the machine's levels, about twice a second."""

from dataclasses import replace

import psutil
import torch

from nbgpu._machine import host, platform
from nbgpu._machine.gpus import Nvml, same_card
from nbgpu._record.recording import Gpu, Machine, Point, mean_level


class Gauges:
    """Levels are named as in docs/formats.md; one that cannot be read is left out."""

    def __init__(self) -> None:
        self._nvml = Nvml()
        self._ram = host.Ram()
        self._load = host.Load()
        self._process = psutil.Process()
        self._totals = self._read_totals()
        self._time = 0.0
        self._gpus = [Gpu(**vars(card)) for card in self._nvml.cards]
        ram, shm = self._ram.read(), host.shared_memory()
        self.machine = Machine(
            cores=host.usable_cores(),
            ram_total=ram.total,
            ram_free=ram.free,
            shm_total=shm.total if shm else None,
            torch_version=str(torch.__version__),
            host="Kaggle" if platform.on_kaggle() else "Colab" if platform.on_colab() else None,
            gpu_absence=self._nvml.absence,
        )

    def read(self, time: float) -> dict[str, float]:
        levels: dict[str, float | None] = {
            "ram": self._ram.read().used,
            "process": self._process.memory_info().rss,
            "swap": self._load.swap_bytes(),
            "shm": shm.used if (shm := host.shared_memory()) else None,
        }
        # The kernel counts CPU time in ticks, too coarse for a shorter interval.
        if time - self._time > 0.1:
            totals = self._read_totals()
            for name, per_second in (("cpu", self.machine.cores), ("memory_stall", 1)):
                now, before = totals[name], self._totals[name]
                if now is not None and before is not None:
                    levels[name] = min(1.0, (now - before) / (time - self._time) / per_second)
            self._totals, self._time = totals, time
        for card, gpu in zip(self._nvml.cards, self._gpus, strict=True):
            reading = self._nvml.read(card)
            levels[f"gpu{gpu.index}.utilization"] = reading.utilization
            levels[f"gpu{gpu.index}.memory"] = reading.memory
            if reading.memory is not None:
                gpu.memory_peak = max(gpu.memory_peak or 0, reading.memory)
            if (reasons := reading.throttle_reasons) is not None:
                levels[f"gpu{gpu.index}.throttled"] = float(bool(reasons))
                gpu.throttle_reasons = sorted({*gpu.throttle_reasons, *reasons})
        return {name: level for name, level in levels.items() if level is not None}

    def gpus(self, points: list[Point], used_uuids: list[str]) -> list[Gpu]:
        return [
            replace(
                gpu,
                used=any(same_card(gpu.uuid, uuid) for uuid in used_uuids),
                utilization=mean_level(points, f"gpu{gpu.index}.utilization"),
                throttled=mean_level(points, f"gpu{gpu.index}.throttled"),
            )
            for gpu in self._gpus
        ]

    def close(self) -> None:
        self._nvml.close()

    def _read_totals(self) -> dict[str, float | None]:
        return {"cpu": self._load.cpu_seconds(), "memory_stall": self._load.memory_stall_seconds()}
