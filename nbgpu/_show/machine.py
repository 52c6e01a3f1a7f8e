"""`%gpu`: what this machine has, and what is wrong with it."""

import torch

from nbgpu._machine import accelerator, host
from nbgpu._machine.accelerator import cuda_version
from nbgpu._machine.gpus import Gpu, Nvml, harmful
from nbgpu._units import format_bytes

SMALL_SHARED_MEMORY = 1e9


def machine_text() -> str:
    nvml = Nvml()
    try:
        rows = [(f"GPU {card.index}", _card(nvml, card)) for card in nvml.cards]
    finally:
        nvml.close()
    ram, shm, swap = host.ram(), host.shared_memory(), host.Load().swap_bytes()
    has_other = accelerator.other_gpu_in_use() is not None
    rows = rows or [("GPU", "not NVIDIA's, so not read" if has_other else f"none ({nvml.absence})")]
    rows += [("Cores", f"{host.usable_cores()} usable"), ("RAM", _free(ram))]
    rows += [("Shared", _free(shm))] if shm else []
    rows += [("Swap", f"{format_bytes(swap)} in use")] if swap else []
    rows.append(("torch", f"{torch.__version__}, CUDA {cuda_version() or 'not included'}"))
    rows += [("Problem", problem) for problem in _problems(nvml.cards, ram, shm)]
    return "\n".join(f"{label:<9}{words}" for label, words in rows)


def _card(nvml: Nvml, card: Gpu) -> str:
    reading = nvml.read(card)
    parts = [card.name]
    if reading.memory is not None and card.memory_total:
        parts.append(_free(host.Space(reading.memory, card.memory_total)))
    else:
        parts.append("memory unknown")
    busy = reading.utilization
    parts.append("utilization unknown" if busy is None else f"{busy:.0%} busy")
    parts += [f"slowed by {reason}" for reason in harmful(reading.throttle_reasons or [])]
    return ", ".join(parts)


def _problems(cards: list[Gpu], ram: host.Space, shm: host.Space | None) -> list[str]:
    problems = []
    if not cards and (host.on_kaggle() or host.on_colab()):
        problems.append("This is a CPU runtime. Choose a GPU in the notebook's settings.")
    for card in cards:
        if card.problem:
            problems.append(f"GPU {card.index} cannot be used: {card.problem}.")
        elif not card.visible:
            problems.append(f"GPU {card.index} is hidden by CUDA_VISIBLE_DEVICES.")
    if ram.free < 0.1 * ram.total:
        problems.append("RAM is nearly full.")
    if shm and shm.free < SMALL_SHARED_MEMORY:
        problems.append(
            "Shared memory is short: workers with large batches may die of a bus error."
        )
    return problems


def _free(space: host.Space) -> str:
    return f"{format_bytes(space.free)} of {format_bytes(space.total)} free"
