"""What the tests of token sequences share."""

import random
from collections.abc import Mapping

import torch
from torch.nn.utils.rnn import pad_sequence

COUNT, RARE = 203, 50_001
_DRAW = random.Random(0)
TOKENS = [_DRAW.choices(range(5, 50_000), k=_DRAW.randint(2, 40)) for _ in range(COUNT)]
TOKENS[101], TOKENS[150][1] = [60_000] * 61, RARE


def pairs():
    return [(torch.tensor(ids), 2 if n == 33 else n % 2 * 3) for n, ids in enumerate(TOKENS)]


def records(labels=lambda n: {"label": n % 3}):
    return [
        {"input_ids": ids.copy(), "attention_mask": [1] * len(ids), **labels(n)}
        for n, ids in enumerate(TOKENS)
    ]


def padded(sequences, value=0):
    return pad_sequence(list(sequences), batch_first=True, padding_value=value)


def pad(items):
    return padded(ids for ids, _ in items), torch.tensor([label for _, label in items])


def tokenizer(side="right"):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "_": 1, "#": 2, "a": 3, "b": 4}, unk_token="?"))
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="_", mask_token="#", padding_side=side
    )


def plain_data(batch):
    """With each mapping, such as a `BatchEncoding`, as its class and a dict."""
    if isinstance(batch, Mapping):
        return type(batch), dict(batch)
    return type(batch)(map(plain_data, batch)) if isinstance(batch, list | tuple) else batch
