"""Token sequences and streams on the GPU: padded there, with no waiting and no samples sent."""

import gc

import pytest
import torch
from torch.utils.data import DataLoader

import nbgpu
from nbgpu._stores.budget import Budget
from nbgpu._stores.preload.sequences import padding
from tests.feed.helpers import assert_same, epochs
from tests.feed.test_streams import LOADERS as STREAMS
from tests.feed.test_text import DOES_MORE, ONLY_PADS, assert_same_epochs, shuffled
from tests.feed.text import COUNT, TOKENS, pad, pairs

pytestmark = pytest.mark.gpu
NAMES = ["pad_sequence", "time first, with lengths", "left, multiple", "seq2seq"]


@pytest.mark.parametrize("name", NAMES)
def test_batches_are_padded_on_the_card(name):
    loader = nbgpu.preload(ONLY_PADS[name]())
    assert_same_epochs(loader, ONLY_PADS[name]())
    batch = next(iter(loader))
    assert (batch["input_ids"] if hasattr(batch, "keys") else batch[0]).is_cuda


@pytest.mark.parametrize("name", NAMES)
def test_an_epoch_sends_only_its_order(counts, name):
    loader = nbgpu.preload(ONLY_PADS[name]())
    with counts() as asked:
        batches = len(list(loader))
    assert (asked.syncs, asked.uploads, asked.upload_bytes) == (0, 1, 8 * COUNT)
    assert asked.launches <= 24 * batches


def test_the_card_holds_two_bytes_a_token_until_the_release():
    gc.collect()
    before = torch.cuda.memory_allocated()
    loader = nbgpu.preload(shuffled(pairs(), pad))
    tokens = sum(map(len, TOKENS))
    assert 2 * tokens <= torch.cuda.memory_allocated() - before <= 2 * tokens + 4096
    loader.release()
    assert torch.cuda.memory_allocated() == before


def test_without_room_on_the_card_batches_are_gathered_in_ram(monkeypatch):
    monkeypatch.setattr(padding, "budget_on", lambda _: Budget(0, 0))
    gc.collect()
    before = torch.cuda.memory_allocated()
    loader = nbgpu.preload(shuffled(pairs(), pad))
    assert torch.cuda.memory_allocated() == before
    assert next(iter(loader))[0].is_cuda
    assert_same_epochs(loader, shuffled(pairs(), pad))


def test_any_other_collation_still_arrives_on_the_card():
    loader = nbgpu.preload(plain := shuffled(pairs(), DOES_MORE["sorts"]()))
    assert next(iter(loader))[0].is_cuda
    assert_same_epochs(loader, plain)


def test_a_trainers_own_loader_can_read_and_pin_the_items():
    options = {"collate_fn": pad, "num_workers": 1, "pin_memory": True}
    loaders = (DataLoader(data, 64, **options) for data in (nbgpu.preload(pairs()), pairs()))
    assert_same_epochs(*loaders)


@pytest.mark.parametrize("name", ["each worker's short batch", "padded"])
def test_streams(name):
    loader = nbgpu.preload(STREAMS[name]())
    assert next(iter(loader))[0].is_cuda
    assert_same(epochs(loader), epochs(STREAMS[name]()))


def test_the_card_may_be_the_default_device():
    plain = DataLoader(pairs(), 16, collate_fn=pad)
    with torch.device("cuda"):
        assert_same(list(nbgpu.preload(plain)), list(plain))
