import signal
import threading

import pytest
import torch
from torch.utils.data import dataloader

import nbgpu
from nbgpu import _marks
from nbgpu._adapters.iterables import FixedIterable
from nbgpu._adapters.torch_loader import FixedLoader
from nbgpu._record.hooks import Tracked


def hookable():
    return (
        dataloader.DataLoader.__init__,
        dataloader.DataLoader.__iter__,
        dataloader._BaseDataLoaderIter.__next__,
        dataloader._BaseDataLoaderIter._next_index,
        vars(dataloader._MultiProcessingDataLoaderIter).get("_next_index"),
        dataloader._MultiProcessingDataLoaderIter._try_get_data,
        vars(dataloader.DataLoader).get("__init_subclass__"),
        FixedIterable.__iter__,
        FixedLoader.__iter__,
        Tracked.__iter__,
        torch.autograd._engine_run_backward,
        torch.optim.Optimizer._optimizer_step_code,
        torch.autocast.__enter__,
        _marks.tuned_step_ran,
        signal.getsignal(signal.SIGURG),
    )


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    """Fails any test after which something is still patched or running."""
    before = hookable()
    nbgpu.runs.clear()
    yield
    assert hookable() == before
    assert [thread for thread in threading.enumerate() if thread.name == "nbgpu"] == []
