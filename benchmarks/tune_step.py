"""The step that `tune_step` chooses on a CPU, against a plain loop and against every candidate.

python -m benchmarks.tune_step [model ...]

A candidate is each combination of the options that apply, forced. They are timed here, apart from
the trials. The fastest is also compiled, and charged its compiling, spread over ten epochs.
"""

import contextlib
import copy
import io
import itertools
import os
import re
import sys
import tempfile
import time
from functools import partial
from pydoc_data.topics import topics

import timm
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import nbgpu
from benchmarks.common import Targets, side_by_side
from nbgpu._steps.tuning.recipe import OPTIONS
from nbgpu._steps.tuning.search import EPOCHS

DISTILBERT = "distilbert/distilbert-base-uncased"
KERNELS = [(), ("fused",), ("foreach",)]


def made_up(count, size, *shape):
    return DataLoader(TensorDataset(torch.randn(count, *shape), torch.arange(count) % 10), size)


def sentences(size, width):
    """Those of Python's own manual, padded to a fixed length."""
    prose = re.sub(r"\s+", " ", " ".join(topics.values()))
    texts = re.findall(r"(?<=\. )[A-Z][a-z][^.=*|]{20,}\.", prose)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    options = {"padding": "max_length", "max_length": width, "truncation": True}
    fields = dict(tokenizer(texts, return_tensors="pt", **options))
    fields["labels"] = torch.arange(len(texts)) % 2
    order = torch.randperm(len(texts))
    rows = [{key: values[row] for key, values in fields.items()} for row in order]
    lengths = fields["attention_mask"].sum(1).float()
    longest = torch.stack([part.max() for part in lengths[order].split(size)]).mean()
    print(f"       {lengths.mean():.0f} tokens on average, {longest:.0f} in a batch's longest row")
    return DataLoader(rows, size)


def small_mlp():
    model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    return model, made_up(60_000, 64, 784), partial(torch.optim.SGD, lr=0.01), []


def tabular_mlp():
    def block(inputs):
        return nn.Linear(inputs, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.2)

    model = nn.Sequential(*block(100), *block(512), *block(512), nn.Linear(512, 10))
    return model, made_up(50_000, 128, 100), torch.optim.AdamW, []


def resnet18():
    model = timm.create_model("resnet18", num_classes=10)
    sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    return model, made_up(5_000, 32, 3, 64, 64), sgd, ["channels_last"]


def mobilenet():
    model = timm.create_model("mobilenetv3_small_050", num_classes=10)
    return model, made_up(5_000, 32, 3, 64, 64), torch.optim.AdamW, ["channels_last"]


def distilbert(size, width):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT).train()
    return model, sentences(size, width), partial(torch.optim.AdamW, lr=2e-5), ["trim_padding"]


MODELS = {make.__name__: make for make in (small_mlp, tabular_mlp, resnet18, mobilenet)}
# Trimming gains as much as there is padding: half of the first, which so has no target.
MODELS["distilbert_128"] = partial(distilbert, 16, 128)
MODELS["distilbert_256"] = partial(distilbert, 8, 256)


def loss_of(model, batch):
    if isinstance(batch, dict):
        return model(**batch).loss
    return cross_entropy(model(batch[0]), batch[1])


def plain_step(model, optimizer):
    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def tuned_step(model, loader, make_optimizer, **options):
    return nbgpu.tune_step(
        model, loader, loss_of, optimizer=make_optimizer(model.parameters()), **options
    )


def forced_step(model, loader, make_optimizer, options):
    force = {option: option in options for option in OPTIONS}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        step = tuned_step(copy.deepcopy(model), loader, make_optimizer, force=force, seconds=1)
    assert set(step.options) == set(options), f"{options} did not all pass their checks"
    return step


def step_seconds(steps, batches, rounds):
    def run(step):
        return [*map(step, batches)]

    runs = {name: partial(run, step) for name, step in steps.items()}
    side_by_side(runs, 1)
    return {name: seconds / len(batches) for name, seconds in side_by_side(runs, rounds).items()}


def same_losses(targets, model, loader, make_optimizer, options):
    """Of ten training steps with dropout off, since a trimmed batch draws other masks."""
    plain = copy.deepcopy(model).eval()
    steps = plain_step(plain, make_optimizer(plain.parameters()))
    steps = steps, forced_step(model.eval(), loader, make_optimizer, options)
    losses = torch.tensor([[step(b) for step in steps] for b in itertools.islice(loader, 10)])
    difference = float((losses[:, 1] / losses[:, 0] - 1).abs().max())
    targets.check("largest relative difference in ten steps' losses", difference, at_most=1e-4)


def measure(targets, name):
    print(f"\n{name}")
    torch.manual_seed(0)
    model, loader, make_optimizer, own_options = MODELS[name]()
    started, plain = time.perf_counter(), copy.deepcopy(model)
    chosen = tuned_step(copy.deepcopy(model), loader, make_optimizer)
    print(f"       tuning took {time.perf_counter() - started:.0f} s")
    steps = {"plain": plain_step(plain, make_optimizer(plain.parameters())), "chosen": chosen}
    for own, kernels in itertools.product({(), tuple(own_options)}, KERNELS):
        if own + kernels:
            steps[own + kernels] = forced_step(model, loader, make_optimizer, own + kernels)

    first = step_seconds({"plain": steps["plain"]}, [next(iter(loader))], 1)["plain"]
    count, rounds = (3, 3) if first > 1 else (max(1, round(0.03 / first)), 51)
    batches = list(itertools.islice(loader, 10, 10 + count))  # not those of the trials
    seconds, extra = step_seconds(steps, batches, rounds), {}
    best = min(set(seconds) - {"plain", "chosen"}, key=seconds.get)
    if "trim_padding" not in best:  # else its shapes vary
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
            steps[*best, "compile"] = forced_step(model, loader, make_optimizer, (*best, "compile"))
            compiling = time.perf_counter() - started
            seconds = step_seconds(steps, batches, rounds)
        print(f"       compiling took {compiling:.0f} s")
        extra[*best, "compile"] = compiling / (EPOCHS * len(loader))
        extra["chosen"] = extra[*best, "compile"] * ("compile" in chosen.options)
    for options, value in seconds.items():
        print(f"       {value * 1e3:9.2f} ms  {seconds['plain'] / value:.2f}x  {options}")
    seconds = {options: value + extra.get(options, 0) for options, value in seconds.items()}
    targets.check("chosen over plain", seconds["chosen"] / seconds["plain"], at_most=1.03)
    targets.check("chosen over the best", seconds["chosen"] / min(seconds.values()), at_most=1.1)
    if name == "distilbert_256":
        targets.check("plain over chosen", seconds["plain"] / seconds["chosen"], at_least=2.5)
    if "trim_padding" in own_options:
        steps.clear()
        same_losses(targets, model, loader, make_optimizer, chosen.options)


if __name__ == "__main__":
    with Targets() as targets:
        for name in sys.argv[1:] or MODELS:
            measure(targets, name)
