"""`preload` on a real CUDA device."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

import nbgpu
from tests.feed.helpers import Items, assert_same, epochs, pixels

pytestmark = pytest.mark.gpu


def unit(index):
    return torch.from_numpy(pixels(index, (3, 8, 8))) / 255


@pytest.mark.parametrize("make", [unit, lambda index: (unit(index) - 0.4) / 0.3])
def test_bytes_on_the_device_decode_to_the_hosts_exact_values(make):
    original = DataLoader(Items(lambda i: {"x": make(i), "name": str(i)}, 50), 8, shuffle=True)
    preloaded = nbgpu.preload(original)
    (stored,) = preloaded.dataset.tensors
    assert (stored.device.type, stored.dtype) == ("cuda", torch.uint8)
    assert next(iter(preloaded))["x"].is_cuda
    assert_same(epochs(preloaded), epochs(original))


def test_augmented_batches_never_wait_for_the_device():
    transforms = pytest.importorskip("torchvision.transforms")
    steps = transforms.Compose(
        [
            transforms.RandomCrop(8, padding=2),
            transforms.RandomHorizontalFlip(),
            transforms.Normalize([0.5] * 3, [0.2] * 3),
            transforms.RandomErasing(),
        ]
    )
    batches = iter(nbgpu.preload(Items(lambda i: (steps(unit(0)), str(i)), 256)).loader(64))
    next(batches)  # the order and the constants are copied over
    torch.cuda.set_sync_debug_mode("error")
    try:
        images, _ = next(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert images.is_cuda
    assert len(images.flatten(1).unique(dim=0)) > 20


def test_items_that_stay_on_the_host_arrive_on_the_device():
    ragged = Items(lambda index: torch.ones(index + 1))
    preloaded = nbgpu.preload(DataLoader(ragged, 4, collate_fn=torch.cat, num_workers=2))
    assert [(batch.is_cuda, batch.sum().item()) for batch in preloaded][:1] == [(True, 10)]


def test_tensors_on_the_device_are_not_copied():
    x = torch.rand(100, 5, device="cuda")
    assert nbgpu.preload(TensorDataset(x)).tensors[0].data_ptr() == x.data_ptr()


def test_release_gives_the_memory_back():
    before = torch.cuda.memory_allocated()
    preloaded = nbgpu.preload(torch.rand(1000, 10_000))
    assert torch.cuda.memory_allocated() - before >= 40e6
    preloaded.release()
    assert torch.cuda.memory_allocated() - before < 1e6


def test_too_much_is_refused_with_nothing_allocated():
    before = torch.cuda.memory_allocated()
    with pytest.raises(nbgpu.NbgpuError, match="will not fit in cuda"):
        nbgpu.preload(Items(unit, 10**9))
    assert torch.cuda.memory_allocated() - before < 1e6


def test_a_dataloader_with_workers_is_told_of_loader():
    with pytest.raises(nbgpu.NbgpuError, match=r"\.loader\("):
        next(iter(DataLoader(nbgpu.preload(torch.rand(8, 2)), 2, num_workers=1)))


def test_speed_up_says_that_the_labels_move_too(capsys):
    _, y = next(iter(nbgpu.speed_up(DataLoader(TensorDataset(torch.ones(8, 2), torch.ones(8)), 4))))
    assert y.is_cuda
    assert "labels too: write y.cpu().numpy()" in capsys.readouterr().out


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    loader = DataLoader(Items(lambda index: torch.ones(20 - index)), 4, collate_fn=pack_sequence)
    batch = next(iter(nbgpu.preload(loader)))
    assert (batch.data.is_cuda, batch.batch_sizes.is_cpu) == (True, True)
