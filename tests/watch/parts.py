"""Datasets, loops and simulated hardware for the monitor's tests."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils.data import DataLoader, Dataset

from nbgpu._record.recorder import Recorder


class Rows(Dataset):
    def __init__(self, length=64, on_read=None):
        self.x = torch.randn(length, 4, generator=torch.Generator().manual_seed(0))
        self.on_read = on_read

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.on_read:
            self.on_read()
        return self.x[index], index % 2


def loader_of(length=64, batch_size=8, on_read=None, **options):
    return DataLoader(Rows(length, on_read), batch_size, **options)


def backward():
    torch.ones(1, requires_grad=True).sum().backward()


def burn(seconds):
    """Uses this much CPU time in Python."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class QueuedDevice:
    """Runs its work in order, behind the host's back, as a CUDA stream does.

    Unlike the simulated card it follows an injected clock, so that times are exact.
    """

    allocated = None

    def __init__(self, clock):
        self.clock, self.free_at = clock, 0.0
        self.holding = self.allocating = ["0000-aaaa"]

    def launch(self, seconds):
        self.free_at = max(self.free_at, self.clock.now) + seconds

    def synchronize(self):
        self.clock.now = max(self.free_at, self.clock.now)

    def refresh(self):
        pass

    def mark(self):
        done = max(self.free_at, self.clock.now)

        def elapsed_time(later):
            assert later.query(), "CUDA raises unless both events are complete"
            return (later.done - done) * 1000

        def query():
            return self.clock.now >= done

        return SimpleNamespace(done=done, query=query, elapsed_time=elapsed_time)


@contextmanager
def recorded(**options):
    """Gives a list that holds the recording after the block."""
    recorder, result = Recorder(**options), []
    recorder.start()
    try:
        yield result
    finally:
        result.append(recorder.stop())


class FakeNvml:
    """Stands in for pynvml, for cards unlike the simulated ones.

    A card is a dict, and lacks the metrics that it refuses.
    """

    class NVMLError(Exception):
        pass

    def __init__(self, *cards):
        self.cards, self.open = cards, 0

    def nvmlInit(self):
        self.open += 1

    def nvmlShutdown(self):
        self.open -= 1

    def nvmlDeviceGetCount(self):
        return len(self.cards)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self.cards[index]

    def __getattr__(self, function):
        def get(card):
            if function.removeprefix("nvmlDeviceGet") not in card:
                raise self.NVMLError("Not Supported")
            return card[function.removeprefix("nvmlDeviceGet")]

        return get


def card(uuid, busy=None, bits=0, capability=(7, 5)):
    metrics = {
        "Name": "Tesla T4",
        "UUID": f"GPU-{uuid}",
        "MemoryInfo": SimpleNamespace(used=2 * 10**9, total=15 * 10**9),
        "CudaComputeCapability": capability,
        "CurrentClocksEventReasons": bits,
    }
    return metrics | ({} if busy is None else {"UtilizationRates": SimpleNamespace(gpu=busy)})
