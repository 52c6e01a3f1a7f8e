import copy

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader

import nbgpu
from nbgpu._steps.tuning.trimming import Trimming
from tests.conftest import missing
from tests.steps.helpers import Reader, data, images, only, plain_step, step_from, texts, train

TRIM = only("trim_padding")


def padded(*lengths, pad=0, width=32):
    return torch.tensor([[5] * length + [pad] * (width - length) for length in lengths])


def test_a_trimmed_step_trains_as_the_plain_one_and_so_does_its_code():
    loader, start = DataLoader(texts(), 8, shuffle=True), Reader()
    models = [copy.deepcopy(start) for _ in range(3)]
    optimizers = [optim.SGD(model.parameters(), 0.5) for model in models]
    step = nbgpu.tune_step(models[0], loader, cross_entropy, optimizer=optimizers[0], force=TRIM)
    printed = step_from(step.code, model=models[1], optimizer=optimizers[1], loss_fn=cross_entropy)
    widths = []
    for model in models[:2]:
        model.register_forward_pre_hook(lambda module, inputs: widths.append(inputs[0].shape[1]))
    expected = train(plain_step(models[2], optimizers[2]), loader)
    assert_close([train(step, loader), train(printed, loader)], [expected, expected])
    assert max(widths) == 12
    assert widths[:10] == widths[10:]


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("is_careless", [False, True])
def test_a_model_that_reads_the_padding_is_not_trimmed(dropout, is_careless, capsys):
    model = Reader(is_careless=is_careless, dropout=dropout)
    step = nbgpu.tune_step(model, DataLoader(texts(), 8), cross_entropy, force=TRIM)
    printed = capsys.readouterr().out
    assert bool(step.options) != is_careless
    assert ("left out: its loss differs by" in printed) == is_careless
    assert ("checked with dropout off" in printed) == (bool(dropout) and not is_careless)


def test_padding_that_only_some_batches_read_is_found_out(capsys):
    def loss_fn(model, batch):
        ids, labels = batch
        return cross_entropy(model(ids), labels) * (ids.shape[1] if labels.any() else 1)

    batches = [(padded(3, 2), torch.tensor([0, 0])), (padded(9, 4), torch.tensor([0, 1]))]
    assert nbgpu.tune_step(Reader(), batches[:1], loss_fn, force=TRIM).options
    assert not nbgpu.tune_step(Reader(), batches, loss_fn, force=TRIM).options
    assert "left out: its loss differs" in capsys.readouterr().out


def test_weights_that_start_at_zero_do_not_hide_the_padding():
    class Summing(nn.Sequential):
        def forward(self, ids):
            return super().forward(ids).sum(1)

    for has_bias in False, True:
        model = Summing(nn.Embedding(20, 4, padding_idx=0), nn.Linear(4, 3, has_bias), nn.ReLU())
        if has_bias:
            nn.init.zeros_(model[1].bias)
        step = nbgpu.tune_step(model, DataLoader(texts(), 8), cross_entropy, force=TRIM)
        assert bool(step.options) != has_bias
    assert not model[1].bias.any()


def test_fastais_tensor_classes_are_trimmed():
    from fastai.torch_core import TensorBase, TensorCategory

    class TensorWords(TensorBase):
        pass

    batch = TensorWords(padded(9, 4)), TensorCategory([9, 4])
    assert Trimming.learnt([batch]).cut(batch)[0].shape == (2, 9)


def test_a_model_with_convolutions_is_not_trimmed(capsys):
    model = Reader()
    model.filters = nn.Conv1d(4, 4, 3)
    assert not nbgpu.tune_step(model, DataLoader(texts(), 8), cross_entropy, force=TRIM).options
    assert "convolutions may read the padding" in capsys.readouterr().out


def test_a_pretrained_distilbert_is_trimmed_with_the_same_loss():
    import transformers

    name = "distilbert/distilbert-base-uncased"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, n_layers=1)
    except OSError as error:
        missing(f"needs {name}, which `make models` downloads: {error}")
    model.distilbert.embeddings.requires_grad_(False)
    sentences = ["A fine film.", "It was far too long, and nothing happened."]
    batch = tokenizer(sentences, padding="max_length", max_length=48, return_tensors="pt")
    batch["labels"] = torch.tensor([1, 0])
    step = nbgpu.tune_step(model, [batch], force=TRIM)
    assert step.options == ("trim_padding",)
    assert "loss = model(**batch).loss" in step.code
    expected = model(**batch).loss
    assert_close([step(batch), step_from(step.code, model=model)(batch)], [expected, expected])


def test_a_later_batch_keeps_whatever_any_field_needs():
    def batch(inputs, targets):
        return {"ids": padded(*inputs, pad=1), "labels": padded(*targets, pad=-100), "n": 3}

    trimming = Trimming.learnt([batch((9, 4), (3, 2))])
    cut = trimming.cut(batch((4, 5), (2, 20)))
    assert (cut["ids"].shape, cut["labels"].shape, cut["n"]) == ((2, 20), (2, 20), 3)
    assert cut["ids"].is_contiguous()


def test_listed_lengths_are_kept_though_the_last_values_look_like_padding():
    frames = torch.rand(2, 32, 3) * (padded(9, 4) > 0)[..., None]
    trimming = Trimming.learnt([(frames, torch.tensor([9, 4]))])
    assert trimming.cut((frames, torch.tensor([11, 4])))[0].shape == (2, 11, 3)


def test_batches_of_another_form_are_left_alone():
    trimming = Trimming.learnt([(padded(9, 4), padded(9, 4))])
    for other in [(padded(3),), (padded(3), padded(3, width=20)), (padded(3), None)]:
        assert trimming.cut(other) is other


def test_for_graphs_there_are_few_widths():
    trimming = Trimming.learnt([padded(9, width=100)])
    widths = [trimming.cut(padded(n, width=100), in_few_widths=True).shape[1] for n in range(101)]
    assert len(set(widths)) == 8
    assert all(width >= length for length, width in enumerate(widths))


@pytest.mark.parametrize(
    "batch",
    [data()[:8], images()[:8], torch.rand(8, 40), padded(32, 4), texts()[:8][0].flip(1), ["a"]],
)
def test_other_batches_have_nothing_to_trim(batch):
    assert Trimming.learnt([batch]) is None
