"""Workload 1: an epoch over 70,000 PNGs with fastai, as it is, preloaded, and at the limit."""

import time

import torch
from fastai.vision import all as vision

import nbgpu
from benchmarks.common import Targets, fashion_pngs, side_by_side


def flatten(batch):
    """The user's own batch transform: images become 784 values, and labels a column."""
    return batch.view(len(batch), -1) if batch.ndim > 1 else batch.view(-1, 1)


flatten.order = 100


def loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits, labels.view(-1))


def accuracy(logits, labels):
    return (logits.argmax(1) == labels.view(-1)).float().mean()


def from_folder():
    vision.set_seed(0)
    return vision.ImageDataLoaders.from_folder(
        fashion_pngs(), img_cls=vision.PILImageBW, bs=256, batch_tfms=flatten
    )


def learner(dls):
    vision.set_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(784, 30), torch.nn.ReLU(), torch.nn.Linear(30, 10))
    learn = vision.Learner(dls, model.to(vision.default_device()), loss, metrics=accuracy)
    learn.remove_cb(vision.ProgressCallback)
    learn.logger = vision.noop
    return learn


def first_epoch(learn):
    started = time.perf_counter()
    learn.fit(1)
    return time.perf_counter() - started, learn.recorder.values[-1][-1]


def main():
    slow, slow_accuracy = first_epoch(learner(from_folder()))
    dls = from_folder()
    started = time.perf_counter()
    dls = nbgpu.preload(dls)
    once = time.perf_counter() - started
    preloaded = learner(dls)
    _, preloaded_accuracy = first_epoch(preloaded)
    limit = learner(vision.DataLoaders(list(dls.train), list(dls.valid)))
    seconds = side_by_side(
        {"preloaded": lambda: preloaded.fit(1), "limit": lambda: limit.fit(1)}, rounds=15
    )
    with Targets() as targets:
        print(f"from_folder {slow:.1f} s an epoch, accuracy {slow_accuracy:.4f}")
        print(
            f"preloaded {seconds['preloaded']:.2f} s an epoch ({slow / seconds['preloaded']:.0f}×) "
            f"after {once:.1f} s once, accuracy {preloaded_accuracy:.4f}"
        )
        print(f"the limit {seconds['limit']:.2f} s an epoch")
        targets.check("epoch over the limit", seconds["preloaded"] / seconds["limit"], at_most=1.1)
        targets.check("change in accuracy", abs(preloaded_accuracy - slow_accuracy), at_most=0.002)


if __name__ == "__main__":
    main()
