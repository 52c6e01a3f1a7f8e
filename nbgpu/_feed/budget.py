"""Whether data fits on a device, with room left for the model."""

import gc

import torch

from nbgpu._errors import NbgpuError
from nbgpu._machine.devices import device_memory
from nbgpu._units import format_bytes

# Weights, gradients, optimizer state and activations are yet to be allocated when data is loaded.
MODEL_SHARE = 0.3


def room_for_data(free: int, total: int) -> int:
    """The bytes that data may take of a device's memory.

    The model is left its share of the device, but at most half of what is free: where little is
    free, the model is probably there already.
    """
    return free - min(int(total * MODEL_SHARE), free // 2)


def room_on(device: torch.device) -> int:
    """Earlier data has taken its part already, so this is one pool."""
    memory = device_memory(device)
    return room_for_data(memory.free, memory.total)


def ensure_fits(nbytes: int, device: torch.device, what: str, way_out: str) -> None:
    """Refuses, with the numbers, unless `nbytes` more fit. `way_out` is a whole sentence."""
    if nbytes <= room_on(device):
        return
    gc.collect()  # the last fold's data may be garbage already
    memory = device_memory(device)
    if nbytes > (room := room_for_data(memory.free, memory.total)):
        place = "RAM" if device.type == "cpu" else str(device)
        raise NbgpuError(
            f"{what[:1].upper()}{what[1:]} will not fit in {place}: it needs "
            f"{format_bytes(nbytes)}, and there is room for {format_bytes(room)} "
            f"({format_bytes(memory.free)} of {format_bytes(memory.total)} is free, less "
            f"{format_bytes(memory.free - room)} left for the model). {way_out}"
        )
