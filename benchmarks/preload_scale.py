"""Peak memory and time while preloading, at Fashion-MNIST's size and at ten times that."""

import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import psutil
import torch
from torch.utils.data import Dataset

import nbgpu
from benchmarks.common import FASHION_MNIST, Targets

CONSTANT = 150e6  # workers, and the runs of items on their way from them
SIZES = (70_000, 700_000)


class Repeated(Dataset):
    """Float images, as `ToTensor` gives them: four times the size that is stored."""

    def __init__(self, length):
        data = nbgpu.load(FASHION_MNIST, device="cpu")
        self.x, self.y = map(torch.cat, zip(data.train.tensors, data.valid.tensors, strict=True))
        self.data, self.length = data, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.x[index % 70_000] / 255, int(self.y[index % 70_000])


def memory_in_use():
    """Of this process and its workers, with shared pages counted once."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children()]:
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            total += memory.uss if process.pid != psutil.Process().pid else memory.rss
    return total


def peak_memory(call):
    """What it returns, its seconds, and the most memory that it adds."""
    readings, done = [memory_in_use()], threading.Event()

    def watch():
        while not done.wait(0.2):
            readings.append(memory_in_use())

    watcher = threading.Thread(target=watch)
    watcher.start()
    started = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - started
    done.set()
    watcher.join()
    return result, seconds, max(*readings, memory_in_use()) - readings[0]


def measure(length):
    dataset = Repeated(length)
    nbgpu.preload(torch.ones(1), device="cpu")  # imports
    preloaded, seconds, peak = peak_memory(lambda: nbgpu.preload(dataset, device="cpu"))
    return seconds, peak, sum(tensor.nbytes for tensor in preloaded.tensors)


def main():
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        results = list(pool.map(measure, SIZES))
    with Targets() as targets:
        for length, (seconds, peak, stored) in zip(SIZES, results, strict=True):
            print(
                f"{length:,} items: {seconds:.1f} s, {stored / 1e6:.0f} MB stored, "
                f"{peak / 1e6:.0f} MB at the peak"
            )
            targets.check("peak less 150 MB, over stored", (peak - CONSTANT) / stored, at_most=1.2)
        targets.check("time for ten times the items", results[1][0] / results[0][0], at_most=12)


if __name__ == "__main__":
    main()
