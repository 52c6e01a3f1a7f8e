"""Running a step on a CPU: in chunks that stay in the cache, shared among threads."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from nbgpu._augment import draws
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step


def in_chunks(step: Step, images: Images, size: int) -> Images:
    """Runs a step on chunks of `size` images.

    Each chunk draws from its own generator, so the result is the same with any threads.
    """
    rows = np.array_split(np.arange(len(images)), math.ceil(len(images) / size))
    seeds = draws.integers(0, 2**62, len(rows)).tolist()
    threads = min(torch.get_num_threads(), len(rows))
    results: dict[int, tuple[torch.Tensor, ...]] = {}

    def run_share(first: int) -> None:
        torch.get_num_threads()  # a new thread's first call sets its number, over any limit
        # A chunk's kernels are too short to gain from torch's own threads.
        with _openmp().limit(limits=1):
            for number in range(first, len(rows), threads):
                with draws.seeded(seeds[number]):
                    chunk = step(images.select(rows[number]))
                    results[number] = chunk.pixels, *chunk.masks

    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(run_share, range(1, threads))
        run_share(0)
        list(others)  # raises what they raised
    pixels, *masks = map(torch.cat, zip(*(results[n] for n in range(len(rows))), strict=True))
    return Images(pixels, masks)


@functools.cache
def _openmp() -> Any:
    """OpenMP's controller. Unlike `torch.set_num_threads`, it limits the calling thread alone."""
    return ThreadpoolController().select(user_api="openmp")
