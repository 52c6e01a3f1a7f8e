"""Capturing work on a card as CUDA graphs."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

import torch

from nbgpu._machine.collector import collector_paused

Result = TypeVar("Result")
Replay = Callable[[], None]


class Pool:
    """Graphs that share their memory, so what one returns lasts only until the next is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._handle = device, torch.cuda.graph_pool_handle()
        self._first: torch.cuda.CUDAGraph | None = None  # which keeps the memory for the others

    def capture(self, work: Callable[[], Result]) -> tuple[Replay, Result]:
        """Records the kernels of `work`, and runs none. Each replay fills the tensors it gave."""
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as stack:
            stack.enter_context(torch.cuda.device(self._device))
            stack.enter_context(torch.cuda.stream(_capture_stream(self._device)))
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # dropped graphs' memory too: none is freed during a capture
            stack.enter_context(_settings_for_capture())
            # Other threads, such as a loader's that pins memory, may go on using the card.
            graph.capture_begin(self._handle, "thread_local")
            try:
                result = work()
            except BaseException:
                with suppress(RuntimeError):
                    self._end(graph)
                raise
            self._end(graph)
        self._first = self._first or graph
        return graph.replay, result

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            self._recover()
            raise

    def _recover(self) -> None:
        """Ends a ruined capture for torch 2.11, which would never draw or free memory again."""
        with suppress(AttributeError, RuntimeError):  # a later torch has done this itself
            torch._C._cuda_endAllocateToPool(self._device.index, self._handle)
            torch._C._cuda_releasePool(self._device.index, self._handle)
        with suppress(RuntimeError):  # the generators learn it from a capture that ends well
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(None, "thread_local")
            empty.capture_end()


class DryRun(Pool):
    """A pool whose graphs only show that a capture would succeed, and are not to be replayed.

    Waiting for the card ruins a capture, from which recovery is not assured. Here torch
    refuses such a call before CUDA sees it. It does so on every thread, so this is for trials.
    """

    def capture(self, work: Callable[[], Result]) -> tuple[Replay, Result]:
        def without_waiting() -> Result:
            torch.rand(1, device=self._device)  # torch itself may wait, at a capture's first draw
            before = torch.cuda.get_sync_debug_mode()
            try:
                torch.cuda.set_sync_debug_mode("error")
                return work()
            finally:
                torch.cuda.set_sync_debug_mode(before)

        return super().capture(without_waiting)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream, kept: the allocator reuses memory only within a stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _settings_for_capture() -> Iterator[None]:
    with ExitStack() as undo:
        # torch warns that its check for waits is a prototype, and that a graph is empty.
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(collector_paused())  # collecting an old graph or event would call CUDA
        # A graph must neither read what lies in these caches, nor leave its own memory there.
        for clear in torch.clear_autocast_cache, torch._C._cuda_clearCublasWorkspaces:
            clear()
            undo.callback(clear)
        yield


def forget_streams(weights: list[torch.Tensor]) -> None:
    """Has autograd make each weight's accumulator anew, on the stream that is then current.

    An old loss, as a notebook keeps, holds accumulators on the default stream, which no capture
    may touch. torch drops them when a weight changes its type.
    """
    for weight in weights:
        data = weight.data
        try:
            weight.data = data.new_empty(0, dtype=torch.complex128)
        finally:
            weight.data = data
