"""`prefetch`, `echo` and `tune` under Lightning and DistributedDataParallel."""

import time
import warnings

import pytest
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import nbgpu
from nbgpu._record.describe import describe
from tests.feed.leaks import assert_stopped, running

DATA = TensorDataset(torch.arange(24.0)[:, None])


@pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning")
@pytest.mark.parametrize("passes", [1, 2])
def test_lightning_sets_the_epoch_and_sees_every_batch(passes):
    import lightning  # here, so that the ranks below start without it

    seen, validated, before = [[], []], [], running()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Dropout(), nn.Linear(1, 1))

        def training_step(self, batch):
            seen[self.current_epoch] += batch[0].flatten().tolist()
            return self.net(batch[0]).sum()

        def validation_step(self, batch):
            validated.append(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    sampler = DistributedSampler(DATA, num_replicas=2, rank=0)
    train = DataLoader(DATA, 2, sampler=sampler)
    train = nbgpu.prefetch(nbgpu.echo(train, passes=passes) if passes > 1 else train, device="cpu")
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
    trainer.fit(Module(), train, nbgpu.prefetch(DataLoader(DATA, 8), device="cpu"))
    for epoch in range(2):
        sampler.set_epoch(epoch)
        assert sorted(seen[epoch]) == sorted([*sampler] * passes)
    assert len(validated) == 6
    assert_stopped(before)


def seen_by_lightning(loader):
    import lightning

    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(1, 1)

        def training_step(self, batch):
            seen.append(batch[0].tolist())
            return self.net(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    module = Module()
    torch.manual_seed(0)
    lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True).fit(module, loader)
    return seen


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"generator": torch.Generator().manual_seed(1)},
        lambda: {"num_workers": 1, "persistent_workers": True},
    ],
    ids=["plain", "own-generator", "persistent"],
)
@pytest.mark.parametrize(
    "fix",
    [
        lambda loader: nbgpu.prefetch(loader, device="cpu"),
        lambda loader: nbgpu.echo(loader, passes=2),
        lambda loader: nbgpu.prefetch(nbgpu.echo(loader, passes=2), device="cpu"),
    ],
    ids=["prefetch", "echo", "both"],
)
def test_lightning_gets_the_shuffles_of_a_plain_loop(fix, options):
    """It calls `iter` once more on whatever is not a DataLoader, to see if that works."""
    first, second = (fix(DataLoader(DATA, 4, shuffle=True, **options())) for _ in range(2))
    torch.manual_seed(0)
    in_a_loop = [x.tolist() for _ in range(2) for (x,) in first]
    assert seen_by_lightning(second) == in_a_loop


def test_accelerate_still_knows_the_last_batch():
    from accelerate import Accelerator

    prepared = Accelerator(cpu=True).prepare(DataLoader(DATA, 4))
    loader = nbgpu.prefetch(nbgpu.tune(prepared), device="cpu")
    ends = [(time.sleep(0.01), prepared.end_of_dataloader)[1] for _ in loader]
    assert ends == [False] * 5 + [True]
    assert describe(prepared).in_lockstep  # so the verdict offers it no prefetch


def test_a_trainers_padded_token_lists_do_not_get_a_column_each():
    rows = [{"input_ids": [row] * 128, "labels": row % 2} for row in range(9)]
    kept = nbgpu.preload(rows, device="cpu")
    assert (kept.tensors, list(kept)) == ((), rows)


def rank_of_two(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    loader = DataLoader(DATA, 2, sampler=DistributedSampler(DATA))
    with warnings.catch_warnings(record=True) as said:
        loader = nbgpu.tune(loader, step=lambda b: model(b[0]).sum().backward(), seconds=0.01)
    loader, seen = nbgpu.prefetch(nbgpu.echo(loader, passes=2), device="cpu"), [[], []]
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for (x,) in loader:
            model(x).sum().backward()
            seen[epoch] += x.flatten().tolist()
    torch.save((seen, [str(warning.message) for warning in said]), folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_ranks_cover_the_data(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_of_two, (tmp_path,), nprocs=2)
    (first, said), (second, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for epoch in range(2):
        assert sorted(first[epoch] + second[epoch]) == sorted([*range(24)] * 2)
    assert set(first[0]) != set(first[1])
    assert any("without your step" in message for message in said)
