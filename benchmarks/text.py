"""Padded token sequences and streams: epochs, the first pass, memory, and ten times the data."""

import pickle
import tracemalloc
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

import nbgpu
from benchmarks.common import Targets, side_by_side
from nbgpu._machine.devices import resolve_device
from nbgpu._machine.uploads import to_device
from nbgpu._one_off import unasked

ROWS, BATCH_SIZE, VOCABULARY = 20_000, 32, 30_000
DEVICE = resolve_device(None)


def tokens(rows):
    draw = np.random.default_rng(0)
    return [draw.integers(5, VOCABULARY, length) for length in draw.integers(8, 128, rows)]


def pad(items):
    ids, labels = zip(*items, strict=True)
    ids = pad_sequence(ids, batch_first=True)
    return ids, ids != 0, torch.tensor(labels)


class Sentences(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.ids = [ids.tolist() for ids in tokens(rows)]

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return torch.tensor(self.ids[index]), index % 2


class Lines(IterableDataset):
    def __init__(self, rows):
        self.lines = [" ".join(map(str, ids)) for ids in tokens(rows)]

    def __iter__(self):
        return ((torch.tensor([*map(int, line.split())]), 0) for line in self.lines)


def hugging_face(rows):
    import datasets
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

    ids, words = tokens(rows), Tokenizer(models.WordLevel({"_": 0}, unk_token="_"))
    masks = [np.ones(len(each), np.int8) for each in ids]
    columns = {"input_ids": ids, "attention_mask": masks, "label": np.arange(rows) % 2}
    collate = DataCollatorWithPadding(
        PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    )
    return DataLoader(datasets.Dataset.from_dict(columns), BATCH_SIZE, True, collate_fn=collate)


LOADERS = {
    "pad_sequence": lambda rows: DataLoader(Sentences(rows), BATCH_SIZE, True, collate_fn=pad),
    "Hugging Face": hugging_face,
    "stream": lambda rows: DataLoader(Lines(rows), BATCH_SIZE, collate_fn=pad),
}


def epoch(batches, step=None):
    for batch in batches:
        batch = to_device(batch, DEVICE)
        if step:
            step(batch["input_ids"] if hasattr(batch, "keys") else batch[0])


def small_step():
    """A bag of embeddings, as in fastText: about the least work that a model of text does."""
    bag = torch.nn.EmbeddingBag(VOCABULARY, 64, sparse=True).to(DEVICE)
    optimizer = torch.optim.SGD(bag.parameters(), 0.01)

    def step(ids):
        bag(ids).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(targets, name, make):
    plain, tenth = make(ROWS), make(ROWS // 10)
    fast, prebuilt, step = nbgpu.preload(plain), [to_device(b, DEVICE) for b in plain], small_step()
    contenders = {
        "plain": partial(epoch, plain),
        "preloaded": partial(epoch, fast),
        "first pass": partial(nbgpu.preload, plain),
        "first pass of a tenth": partial(nbgpu.preload, tenth),
        "a tenth": partial(epoch, nbgpu.preload(tenth)),
        "training": partial(epoch, fast, step),
        "limit": partial(epoch, prebuilt, step),
    }
    seconds = side_by_side(contenders, rounds=3)
    print(f"{name}:", ", ".join(f"{label} {value:.3f} s" for label, value in seconds.items()))

    def check(label, top, bottom, **target):
        targets.check(f"{name}, {label}", seconds[top] / seconds[bottom], **target)

    check("plain over preloaded", "plain", "preloaded", at_least=2.5)
    check("training over the limit", "training", "limit", at_most=1.8)
    check("first pass over a plain epoch", "first pass", "plain", at_most=1.5)
    check("an epoch of ten times the data", "preloaded", "a tenth", at_most=11)
    check("filling ten times the data", "first pass", "first pass of a tenth", at_most=11)
    kept = len(pickle.dumps(fast.dataset)) / (8 * sum(map(len, tokens(ROWS))))
    targets.check(f"{name}, kept over the tokens' bytes as int64", kept, at_most=0.3)
    growth = peak_bytes(plain) / peak_bytes(tenth)
    targets.check(f"{name}, peak memory at ten times the data", growth, at_most=11)


def peak_bytes(loader):
    tracemalloc.start()
    try:
        nbgpu.preload(loader)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


if __name__ == "__main__":
    with Targets() as targets, unasked():
        for name, make in LOADERS.items():
            measure(targets, name, make)
