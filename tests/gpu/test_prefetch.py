import dataclasses
import itertools
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

import nbgpu
from nbgpu._adapters.iterables import FixedIterable
from nbgpu._engine.view import Feed

pytestmark = pytest.mark.gpu
BATCHES = 24
SLOW = 50_000_000  # GPU cycles: tens of milliseconds, in which the host gets many batches ahead


def numbered():
    return [{"x": torch.full((1_000_000,), float(i)), "name": f"{i}"} for i in range(BATCHES)]


def read_late(loader):
    """Each batch's extremes, read by a kernel that runs long after Python has dropped the batch."""
    seen = torch.zeros(BATCHES, 2, device="cuda")
    torch.aminmax(seen)  # loading a kernel waits for the device, which would hide the race
    seen[0, 0].copy_(seen[0, 1])
    for step, batch in enumerate(loader):
        torch.cuda._sleep(SLOW)
        for place, value in enumerate(torch.aminmax(batch["x"])):
            seen[step, place].copy_(value)
    return seen.tolist()


EXPECTED = [[i, i] for i in range(BATCHES)]


def test_memory_is_not_reused_while_a_slow_kernel_waits_to_read_it():
    assert read_late(nbgpu.prefetch(numbered())) == EXPECTED


def test_nor_when_the_loop_has_a_stream_of_its_own():
    with torch.cuda.stream(torch.cuda.Stream()):
        assert read_late(nbgpu.prefetch(numbered())) == EXPECTED


def test_nor_when_the_device_has_no_index_as_fastais_to_leaves_it():
    assert (
        read_late(FixedIterable(numbered(), Feed(prefetch=True, device=torch.device("cuda"))))
        == EXPECTED
    )


def test_nor_when_a_batch_transform_drops_its_input():
    def slowly(batch):
        torch.cuda._sleep(SLOW)
        return {"x": batch["x"].double()}

    assert read_late(nbgpu.prefetch(numbered(), batch_transform=slowly)) == EXPECTED


def test_the_slow_kernel_does_catch_early_reuse(monkeypatch):
    read_late(nbgpu.prefetch(numbered()))  # a first allocation may wait for the device
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    assert read_late(nbgpu.prefetch(numbered())) != EXPECTED


def test_a_loader_may_refill_one_pinned_buffer():
    buffer = torch.empty(1_000_000).pin_memory()
    refilled = ({"x": buffer.fill_(i)} for i in range(BATCHES))
    assert read_late(nbgpu.prefetch(refilled)) == EXPECTED


def test_copies_do_not_wait_for_the_models_kernels():
    loader = nbgpu.prefetch(numbered())
    list(loader)  # fills the allocators' pools
    torch.cuda.synchronize()
    torch.cuda._sleep(40 * SLOW)
    assert len(list(itertools.islice(loader, 5))) == 5
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_unusual_tensors_arrive():
    x = torch.arange(6.0).view(2, 3)
    batch = (x[:1].expand(4, 3), x.t(), x.to_sparse(), x.cuda(), x[:0], torch.tensor(1))
    for *moved, packed in nbgpu.prefetch([(*batch, pack_sequence(list(x)))] * 4):
        for ours, theirs in zip(moved, batch, strict=True):
            assert ours.is_cuda
            assert torch.equal(ours.to_dense().cpu(), theirs.to_dense().cpu())
        assert (packed.data.is_cuda, packed.batch_sizes.is_cpu) == (True, True)


Pair = namedtuple("Pair", "x name")


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    meta: dict


def test_every_structure_reaches_the_device():
    class Graph:
        place = None

        def to(self, device):
            self.place = device.type
            return self

    x = torch.ones(2, 3)
    batch = {"pair": Pair(x, "a"), "all": [Record(x, {"y": (x, 3, None)}), Graph()], "n": x.numpy()}
    batch["packed"] = pack_sequence([x[0], x[1, :2]])
    for moved in nbgpu.prefetch([batch] * 4):
        record, graph = moved["all"]
        assert (type(moved["pair"]), type(record), moved["pair"].name) == (Pair, Record, "a")
        tensors = [moved["pair"].x, record.x, record.meta["y"][0], moved["packed"].data]
        assert {tensor.device.type for tensor in tensors} == {graph.place} == {"cuda"}
        assert record.meta["y"][1:] == (3, None)
        assert moved["packed"].batch_sizes.is_cpu
        assert isinstance(moved["n"], np.ndarray)


def test_breaks_and_epochs_strand_no_memory():
    loader = nbgpu.prefetch(numbered())
    before = torch.cuda.memory_allocated()
    list(loader)
    reserved = torch.cuda.memory_reserved()
    for _ in range(10):
        next(iter(loader))
        torch.cuda.synchronize()
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.memory_reserved() == reserved


@pytest.mark.parametrize("collate", [None, lambda items: default_collate(items)])
def test_echo_serves_from_the_gpu(collate):
    dataset = TensorDataset(torch.arange(50))
    plain = DataLoader(dataset, 4, shuffle=True, num_workers=1, collate_fn=collate)
    served = []
    for (x,) in nbgpu.echo(plain, passes=3, device="cuda"):
        torch.cuda._sleep(SLOW // 10)
        served.append(x + 0)
    assert torch.cat(served).is_cuda
    assert torch.cat(served).bincount().tolist() == [3] * 50


def test_tune_tries_pinning(capsys):
    plain = DataLoader(TensorDataset(torch.ones(64, 100_000)), 8)
    assert len(list(nbgpu.tune(plain))) == 8
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert {row[3] for row in rows if row[0].isdigit()} == {"yes", "no"}


def test_echoed_items_stay_on_their_device():
    loader = torch.utils.data.DataLoader(torch.rand(16, 2, device="cuda"), 4, collate_fn=torch.cat)
    assert all(batch.is_cuda for batch in nbgpu.echo(loader, passes=2))


def test_echo_reshuffles_without_waiting_for_the_models_kernels():
    echoed = nbgpu.echo(DataLoader(torch.arange(64), 4), passes=3, device="cuda")
    list(echoed)  # fills the allocators' pools, and loads the kernels
    batches = iter(echoed)
    next(batches)
    torch.cuda._sleep(40 * SLOW)
    assert len(list(itertools.islice(batches, 12))) == 12
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


ON_THE_SECOND_CARD = """
import nbgpu, torch

loader = torch.utils.data.DataLoader(torch.arange(64), 4)
for fixed in (
    nbgpu.prefetch(loader, device="cuda:1"),
    nbgpu.echo(loader, passes=2, device="cuda:1"),
    nbgpu.preload(loader, device="cuda:1"),
):
    with nbgpu.watch(show=False):
        assert {batch.device.index for batch in fixed} == {1}
    assert not torch._C._cuda_hasPrimaryContext(0), fixed
"""


@pytest.mark.usefixtures("two_cards")
def test_feeding_and_watching_the_second_card_make_no_context_on_the_first():
    ended = subprocess.run([sys.executable, "-c", ON_THE_SECOND_CARD], capture_output=True)
    assert ended.returncode == 0, ended.stderr.decode()
