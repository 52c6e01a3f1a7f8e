"""Fixed loaders keep the order, the sharding and the predictions that trainers expect."""

import gc
import itertools
import json
import os
from functools import partial

import pandas as pd
import pytest
import torch
import tqdm.auto
from torch.utils.data import DataLoader, RandomSampler, Sampler, TensorDataset

import nbgpu
from tests.feed.helpers import assert_same

DATA = TensorDataset(torch.arange(24.0)[:, None])
FIXES = {
    "plain": lambda loader: loader,
    "preload": partial(nbgpu.preload, device="cpu"),
    "cache": nbgpu.cache,
    "cache-gpu": partial(nbgpu.cache, gpu="1MB"),
    "prefetch": partial(nbgpu.prefetch, device="cpu"),
}


def negated(batch):
    return [-batch[0]]


@pytest.mark.parametrize("fix", FIXES.values(), ids=FIXES)
@pytest.mark.parametrize("workers", [0, 1])
def test_an_extra_iter_shifts_the_order_as_it_does_without_a_fix(fix, workers):
    def served(loader):
        torch.manual_seed(0)
        iter(loader)
        return [*loader, *tqdm.auto.tqdm(loader, disable=True), *zip(loader, loader, strict=True)]

    plain = DataLoader(DATA, 4, shuffle=True, num_workers=workers)
    assert_same(served(fix(plain)), served(plain))


class Dice(Sampler):
    def __init__(self, data, generator):
        self.length, self.generator = len(data), generator

    def __iter__(self):
        for _ in range(self.length):
            yield int(torch.randint(self.length, (), generator=self.generator))


SAMPLERS = {
    "shuffle": RandomSampler,
    "replacement": partial(RandomSampler, replacement=True, num_samples=70),
    "twice over": partial(RandomSampler, num_samples=40),
    "the user's": Dice,
}


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("size", "drop_last"), [(4, False), (5, False), (5, True), (16, False)])
def test_a_pass_that_is_cut_short_leaves_its_generator_as_without_a_fix(
    sampler, workers, size, drop_last
):
    def served(fix):
        generator = torch.Generator().manual_seed(0)
        order = sampler(DATA, generator=generator)
        loader = fix(DataLoader(DATA, size, None, order, num_workers=workers, drop_last=drop_last))
        return [([*itertools.islice(loader, count)], generator.get_state()) for count in range(8)]

    assert_same(served(FIXES["preload"]), served(FIXES["plain"]))


def under_accelerate(fix):
    from accelerate import Accelerator

    torch.manual_seed(0)
    loader = Accelerator(cpu=True).prepare(fix(DataLoader(DATA, 4, shuffle=True)))
    return [x.flatten().tolist() for _ in range(2) for (x,) in loader]


def under_lightning(fix):
    import lightning

    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def train_dataloader(self):
            return fix(DataLoader(DATA, 4, shuffle=True))

        def training_step(self, batch):
            seen.append(batch[0].flatten().tolist())
            return self.net(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
    lightning.Trainer(max_epochs=2, **options).fit(Module())
    return seen


def rank_of_two(rank, port, folder):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update({name: str(value) for name, value in place.items()})
    seen = {f"accelerate {name}": under_accelerate(fix) for name, fix in FIXES.items()}
    transforming = partial(nbgpu.preload, device="cpu", batch_transform=negated)
    with pytest.raises(nbgpu.NbgpuError, match=r"nbgpu.prefetch\(accelerator.prepare"):
        under_accelerate(transforming)
    more = {"transform": transforming, "echo": partial(nbgpu.echo, passes=2)}
    seen |= {f"lightning {name}": under_lightning(fix) for name, fix in (FIXES | more).items()}
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    # Or gloo's threads may still hold a tensor as Python ends, which aborts the process.
    torch.distributed.barrier()
    gc.collect()
    torch.distributed.destroy_process_group()


def test_each_rank_gets_the_shard_of_the_plain_loader(tmp_path):
    from lightning.fabric.plugins.environments.lightning import find_free_network_port

    torch.multiprocessing.spawn(rank_of_two, (find_free_network_port(), tmp_path), nprocs=2)
    for rank in range(2):
        seen = json.loads((tmp_path / f"{rank}.json").read_text())
        for trainer in ("accelerate", "lightning"):
            plain = seen[f"{trainer} plain"]
            assert len(plain) == 2 * 3
            assert [seen[f"{trainer} {name}"] for name in FIXES] == [plain] * len(FIXES)
        assert seen["lightning transform"] == [[-x for x in batch] for batch in plain]
        assert sorted(sum(seen["lightning echo"], [])) == sorted(sum(plain, []) * 2)  # noqa: RUF017


@pytest.mark.parametrize("steps", [1, 4])
def test_one_process_keeps_its_fix_unless_gradients_accumulate(steps):
    from accelerate import Accelerator
    from accelerate.state import GradientState

    try:
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=steps)
        fixed = nbgpu.preload(DataLoader(DATA, 4), device="cpu")
        loader, model, updates = accelerator.prepare(fixed), torch.nn.Linear(1, 1), []
        for _ in loader:
            with accelerator.accumulate(model):
                updates.append(accelerator.sync_gradients)
    finally:
        GradientState._reset_state()
    assert (loader is fixed) == (steps == 1)
    assert updates == ([True] * 6 if steps == 1 else [False, False, False, True, False, True])


@pytest.mark.parametrize("fix", [nbgpu.preload, nbgpu.cache, nbgpu.prefetch])
def test_a_text_classifier_still_predicts(fix, tmp_path):
    from fastai.text import all as text

    frame = pd.DataFrame(
        {"text": ["good film " * (1 + i % 5) for i in range(24)], "y": [0, 1] * 12}
    )
    words = text.TextBlock.from_df("text", tok=text.BaseTokenizer(), n_workers=0)
    getters = {"get_x": text.ColReader("text"), "get_y": text.ColReader("y")}
    dls = text.DataBlock((words, text.CategoryBlock), **getters).dataloaders(
        frame, bs=4, num_workers=0
    )
    config = {**text.awd_lstm_clas_config, "emb_sz": 4, "n_hid": 4, "n_layers": 1}
    learn = text.text_classifier_learner(
        dls, text.AWD_LSTM, config=config, pretrained=False, path=tmp_path
    )

    def predictions():
        with learn.no_bar():
            on_new = learn.get_preds(dl=learn.dls.test_dl(frame))[0]
            return learn.predict("good film")[2], on_new, learn.get_preds()[0]

    expected = predictions()
    learn.dls = fix(dls)
    assert_same(predictions(), expected)


def test_prefetch_does_not_restart_a_sampler_that_is_its_own_iterator():
    class Pairs:  # as Lightning wraps a sampler for `predict`
        def __iter__(self):
            self.left = iter([[0, 1], [2, 3], [4, 5]])
            return self

        def __next__(self):
            return next(self.left)

    loader = nbgpu.prefetch(DataLoader(range(6), batch_sampler=Pairs()))
    assert torch.cat([*iter(loader)]).tolist() == [*range(6)]
