import gc

import pytest
import torch

from tests import simcuda


@pytest.fixture(autouse=True)
def idle_cards(monitor_never_breaks):
    """Tests count the cards' memory and time, so nothing of an earlier test's may be left."""
    # A loader's pinning thread sets 1 for all later threads, whose sums then round differently.
    torch.set_num_threads(torch.get_num_threads())
    gc.collect()
    gc.freeze()  # or each collection would go through all of torch again
    if torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(index):
                torch.cuda.synchronize(index)
                torch.cuda.reset_peak_memory_stats(index)
        torch.cuda.empty_cache()


@pytest.fixture
def simulated():
    if not simcuda.is_installed():
        pytest.skip("needs the simulated card")


@pytest.fixture
def counts(simulated):
    """`with counts() as asked:` gives the block's launches, uploads and synchronizations."""
    return simcuda.counts


@pytest.fixture
def two_cards():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second card")


@pytest.fixture
def timing_only():
    """For tests of a verdict: a simulated card's arithmetic would count as the host's time."""
    if simcuda.is_installed():
        with simcuda.settings(compute_values=False):
            yield
    else:
        yield


@pytest.fixture(scope="session")
def work():
    """Queues about so many seconds of GPU work, and returns at once."""
    timings = []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(10**8)  # so that the next three calls are queued in time
        start.record()
        torch.cuda._sleep(10**7)
        end.record()
        end.synchronize()
        timings.append(start.elapsed_time(end) / 1000)

    def queue(seconds):
        torch.empty(1, device="cuda")  # as any real step does
        torch.cuda._sleep(int(seconds * 10**7 / min(timings)))

    queue(0)
    return queue
