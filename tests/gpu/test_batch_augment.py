"""What `prefetch` and `cache(gpu=)` ask of the GPU when they augment whole batches."""

import threading
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms

import nbgpu
from nbgpu._fixes import speed_up
from nbgpu._items import changes
from nbgpu._stores.budget import Budget
from tests.feed.helpers import Items
from tests.feed.pictures import COUNT, SIDE, Pictures, flipped, flips, loader_of
from tests.gpu.flows import Lightning

pytestmark = pytest.mark.gpu
IMAGE_BYTES = 3 * SIDE * SIDE
PARAMETER_BYTES = IMAGE_BYTES // 4  # at most, for an image: its label, its row and its draws


def second_epoch(counts, loader):
    list(loader)
    with counts() as asked:
        batches = list(loader)
    assert all(images.is_cuda and labels.is_cuda for images, labels, _ in batches)
    assert flipped(batches) == {True, False}
    return asked


def test_prefetch_uploads_a_quarter_of_the_bytes(counts):
    plain = loader_of(Pictures(), shuffle=True)
    floats = second_epoch(counts, nbgpu.prefetch(plain)).upload_bytes
    codes = second_epoch(counts, nbgpu.prefetch(plain, batch_augment=True)).upload_bytes
    assert floats >= 4 * COUNT * IMAGE_BYTES
    assert codes <= COUNT * (IMAGE_BYTES + PARAMETER_BYTES)


def test_prefetch_augments_without_waiting_on_the_training_thread(counts, monkeypatch):
    waits, synchronize = [], torch.cuda.Stream.synchronize

    def noted(stream):
        waits.append(threading.current_thread() is threading.main_thread())
        synchronize(stream)

    loader = nbgpu.prefetch(loader_of(Pictures(), num_workers=1), batch_augment=True)
    list(loader)
    batches = iter(loader)
    monkeypatch.setattr(torch.cuda.Stream, "synchronize", noted)
    with counts() as asked:
        list(batches)
    assert asked.syncs == len(waits) == len(loader)
    assert waits == [True] + [False] * (len(loader) - 1)  # no step runs before the first copy


@pytest.mark.parametrize("held", [COUNT, COUNT // 2])
def test_rows_on_the_gpu_are_not_uploaded_again(counts, monkeypatch, held):
    monkeypatch.setattr(changes, "_HEAD_START", 0.0)
    cached = nbgpu.cache(loader_of(Pictures(), shuffle=True), gpu=held * (IMAGE_BYTES + 8))
    asked = second_epoch(counts, cached)
    assert 0 < asked.upload_bytes - (COUNT - held) * IMAGE_BYTES <= COUNT * PARAMETER_BYTES
    assert asked.syncs == 0


def test_items_unlike_the_sample_join_their_batch_on_the_gpu():
    crop = transforms.RandomCrop(SIDE, padding=1, padding_mode="edge")
    plain = loader_of(Pictures(crop, p=1, sides={1: 20, 30: 14}), shuffle=True, num_workers=1)
    for loader in (nbgpu.prefetch(plain, batch_augment=True), nbgpu.cache(plain, gpu="1MB")):
        assert flipped(loader) == flipped(loader) == {True}


def test_each_echo_on_the_gpu_has_its_own_draws():
    loader = nbgpu.prefetch(loader_of(Pictures(), pin_memory=True), batch_augment=True)
    servings = flips(nbgpu.echo(loader, passes=4, device="cuda")).values()
    assert sum(len(set(each)) == 2 for each in servings) > COUNT / 2


def test_speed_up_augments_on_the_gpu_what_it_cannot_preload(monkeypatch, capsys):
    monkeypatch.setattr(speed_up, "_TUNING_SECONDS", 0.1)
    monkeypatch.setattr(speed_up, "budget_on", lambda _: Budget(0, 100_000))
    loader = loader_of(Pictures())
    assert flipped(nbgpu.speed_up(loader)) == {True, False}
    out = capsys.readouterr().out
    assert "Augmentation runs there too" in out
    assert "loader = nbgpu.prefetch(loader, batch_augment=True)" in out


@pytest.mark.parametrize("fix", [nbgpu.prefetch, partial(nbgpu.cache, gpu="1MB")])
def test_lightning_trains_as_on_the_plain_loader(fix):
    job, dataset = Lightning(), Pictures(p=1)
    plain = loader_of(Items(lambda index: (dataset[index][0], index % 2), COUNT))
    ours, theirs = (job.train(loader) for loader in (fix(plain, batch_augment=True), plain))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"pin_memory": True}])
def test_a_preloaded_dataset_still_suits_a_plain_loader(counts, options):
    steps = [transforms.ToPILImage(), transforms.RandomInvert(1), transforms.PILToTensor()]
    pipeline = transforms.Compose(steps)
    images = torch.arange(8, dtype=torch.uint8).view(8, 1, 1, 1).repeat(1, 3, 64, 64)
    dataset = nbgpu.preload(Items(lambda index: pipeline(images[index]), 8))
    assert torch.equal(torch.cat([*DataLoader(dataset, 4, **options)]), 255 - images)
    with counts() as asked:
        batches = list(dataset.loader(4, **options))
    assert asked.upload_bytes < images[0].nbytes
    assert torch.equal(torch.cat(batches), 255 - images.cuda())


def test_a_simple_function_runs_there_too(counts):
    dataset = Pictures()
    dataset.transform.transforms.append(transforms.Lambda(lambda x: x.mul(2).div_(2)))
    asked = second_epoch(counts, nbgpu.preload(loader_of(dataset)))
    assert asked.upload_bytes <= COUNT * PARAMETER_BYTES
