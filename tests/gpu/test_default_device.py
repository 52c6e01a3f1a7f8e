"""Under `torch.set_default_device("cuda")`, a fix works wherever the plain loader does."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import nbgpu
from tests.feed.helpers import Items, assert_same, epochs, pixels, write_pictures

pytestmark = pytest.mark.gpu

FIXES = {
    "preload": nbgpu.preload,
    "cache": nbgpu.cache,
    "cache-gpu": lambda loader: nbgpu.cache(loader, gpu="auto"),
    "prefetch": nbgpu.prefetch,
    "tune": lambda loader: nbgpu.tune(loader, seconds=0.1),
    "speed_up": nbgpu.speed_up,
}
each_fix = pytest.mark.parametrize("fix", FIXES.values(), ids=FIXES)


@pytest.fixture(autouse=True)
def on_cuda_by_default(monkeypatch):
    monkeypatch.setattr("nbgpu._fixes.speed_up._TUNING_SECONDS", 0.1)
    torch.set_default_device("cuda")
    yield
    torch.set_default_device(None)


def shuffled(dataset, **options):
    generator = torch.Generator("cuda").manual_seed(0)
    return DataLoader(dataset, 4, shuffle=True, generator=generator, **options)


def normalized(index):
    return (torch.from_numpy(pixels(index, (3, 16, 16))) / 255 - 0.4) / 0.3, index, str(index)


def masked(rows):
    padded = pad_sequence(rows, batch_first=True)
    return padded * torch.arange(padded.shape[1])


@each_fix
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(TensorDataset(torch.arange(24)), 4),
        lambda: shuffled(TensorDataset(torch.arange(24))),
        lambda: shuffled(Items(normalized)),
        lambda: shuffled(Items(lambda index: torch.ones(index + 1)), collate_fn=masked),
    ],
    ids=["in-order", "shuffled", "images", "collated"],
)
@pytest.mark.filterwarnings("ignore:nbgpu.cache keeps nothing on the GPU")
def test_the_batches_and_the_gpus_later_draws_are_the_same(fix, make):
    assert_same((epochs(fix(make())), torch.rand(3)), (epochs(make()), torch.rand(3)))


class Noisy(Items):
    def __getitem__(self, index):
        values = torch.tensor(pixels(index, (4,))).float()
        return values + torch.rand(4)


@each_fix
@pytest.mark.filterwarnings("ignore:nbgpu.cache keeps nothing on the GPU")
def test_random_steps_run_on_the_default_device(fix):
    assert_same(epochs(fix(shuffled(Noisy(None)))), epochs(shuffled(Noisy(None))))


@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize("collate", [None, torch.tensor])
def test_echo_repeats_each_sample(device, collate):
    echoed = nbgpu.echo(shuffled(range(24), collate_fn=collate), passes=2, device=device)
    assert torch.cat(list(echoed)).bincount().tolist() == [2] * 24


def test_echo_adds_no_worker_which_would_make_its_tensors_on_the_gpu():
    dataset = Items(lambda index: pixels(index, (4,)) + torch.rand(()).item())
    with pytest.warns(UserWarning, match="repeats are the same"):
        assert len(list(nbgpu.echo(DataLoader(dataset, 4), passes=2))) == 10


def test_load_holds_out_the_same_samples():
    data = nbgpu.load("digits", valid=0.2)
    with torch.device("cpu"):
        assert_same(data.valid.tensors, nbgpu.load("digits", valid=0.2).valid.tensors)
    assert sum(len(labels) for _, labels in data.loaders(512)[0]) == len(data.train)


@pytest.mark.parametrize("fix", [nbgpu.preload, nbgpu.prefetch, FIXES["cache-gpu"]])
def test_fastai(tmp_path, fix):
    vision = pytest.importorskip("fastai.vision.all")
    write_pictures(tmp_path)
    with torch.device("cpu"):  # fastai's splitter needs it
        dls = vision.ImageDataLoaders.from_folder(tmp_path, valid_pct=0.25, bs=6, num_workers=0)
    assert_same(epochs(fix(dls).train), epochs(dls.train))
