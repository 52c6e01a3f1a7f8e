"""One small job for each framework, written as its users would write it."""

import time

import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import nbgpu
from tests.feed.helpers import Items, seed

BATCH_SIZE, EPOCHS = 8, 2
FIXES = {
    "speed_up": nbgpu.speed_up,
    "preload": nbgpu.preload,
    "cache": nbgpu.cache,
    "cache_on_gpu": lambda data: nbgpu.cache(data, gpu="10MB"),
    "tune": lambda data: nbgpu.tune(data, seconds=0.1),
    "prefetch": nbgpu.prefetch,
    "echo": lambda data: nbgpu.echo(data, passes=2),
    "echo_on_gpu": lambda data: nbgpu.echo(data, passes=2, device="cuda"),
}


def read_slowly(path):
    time.sleep(0.004)
    return Image.open(path).convert("RGB")


def read_pixels(path):
    pixels = torch.frombuffer(bytearray(read_slowly(path).tobytes()), dtype=torch.uint8)
    return pixels.view(12, 12, 3) / 255


def new_model():
    seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(432, 8), nn.Dropout(0.1), nn.Linear(8, 2))


class Torch:
    def data(self, paths):
        dataset = Items(lambda index: (read_pixels(paths[index]), index % 2), len(paths))
        return DataLoader(dataset, BATCH_SIZE, shuffle=True)

    def train(self, loader):
        model = new_model().cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(EPOCHS):
            for x, y in loader:
                optimizer.zero_grad()
                cross_entropy(model(x.cuda()), y.cuda()).backward()
                optimizer.step()
        return model


class Lightning(Torch):
    def __init__(self):
        self.lightning = pytest.importorskip("lightning")

    def train(self, loader):
        class Module(self.lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = new_model()

            def training_step(self, batch):
                assert self.device.type == "cuda"
                return cross_entropy(self.model(batch[0]), batch[1])

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

        module = Module()
        trainer = self.lightning.Trainer(
            accelerator="cuda", devices=1, max_epochs=EPOCHS, barebones=True
        )
        trainer.fit(module, loader)
        return module.model


class Fastai:
    """With workers, which fastai forks anew for every pass."""

    def __init__(self):
        self.vision = pytest.importorskip("fastai.vision.all")

    def data(self, paths):
        vision = self.vision
        seed(0)
        block = vision.DataBlock(
            blocks=(vision.ImageBlock, vision.CategoryBlock),
            get_x=read_slowly,
            get_y=vision.parent_label,
            splitter=vision.IndexSplitter(range(BATCH_SIZE)),
        )
        return block.dataloaders(paths, bs=BATCH_SIZE, num_workers=1)

    def train(self, dls):
        learn = self.vision.Learner(dls, new_model(), opt_func=self.vision.SGD)
        dls.train.rng.seed(0)
        with learn.no_bar(), learn.no_logging():
            learn.fit(EPOCHS, 0.01)
        assert next(learn.model.parameters()).is_cuda
        return learn.model
