"""Token sequences: stored end to end, and padded as the user's own collate_fn pads them."""

import pickle
import random

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset

import nbgpu
from nbgpu._adapters.registry import view_of
from nbgpu._errors import NbgpuWarning
from nbgpu._stores.preload.sequences.padding import Padding
from tests.feed.helpers import assert_same, epochs
from tests.feed.text import COUNT, RARE, TOKENS, pad, padded, pairs, plain_data, records, tokenizer

pytestmark = pytest.mark.usefixtures("few_rereads")


def shuffled(dataset, collate, size=16, **options):
    return DataLoader(dataset, size, shuffle=True, collate_fn=collate, **options)


def assert_same_epochs(fixed, plain):
    assert_same(plain_data(epochs(fixed)), plain_data(epochs(plain)))


def with_lengths(items):
    ids, labels = zip(*items, strict=True)
    lengths = [len(each) for each in ids]
    return pad_sequence(ids, padding_value=-1), torch.tensor(lengths), lengths, labels


def with_mask(items):
    ids, labels = pad(items)
    return {"ids": ids.int(), "ignored": ids == 0, "y": labels.float()[:, None]}


def on_the_left(items):
    width = -(-max(len(ids) for ids, _ in items) // 8) * 8
    return torch.tensor([[7] * (width - len(ids)) + ids.tolist() for ids, _ in items])


def translation(items):
    sources, targets, names = zip(*items, strict=True)
    return padded(map(torch.from_numpy, sources)), padded(map(torch.tensor, targets)), list(names)


def collator(name, side="right", **options):
    import transformers

    return getattr(transformers, name)(tokenizer(side), **options)


def default_data_collator():
    import transformers

    return transformers.default_data_collator


ONLY_PADS = {
    "pad_sequence": lambda: shuffled(pairs(), pad),
    "in workers": lambda: shuffled(pairs(), pad, num_workers=2),
    "time first, with lengths": lambda: shuffled(pairs(), with_lengths),
    "with a mask": lambda: shuffled(pairs(), with_mask, drop_last=True),
    "on the left, to a multiple": lambda: shuffled(pairs(), on_the_left),
    "two at a time": lambda: shuffled(pairs(), with_lengths, size=2),
    "with a condition": lambda: shuffled(pairs(), lambda items: pad([x for x in items if x])),
    "bare lists": lambda: shuffled([[], *TOKENS], lambda rows: padded(map(torch.LongTensor, rows))),
    "floats": lambda: shuffled([torch.tensor(ids) / 7 for ids in TOKENS], padded),
    "two lengths and a name": lambda: shuffled(
        [(np.array(ids), TOKENS[n - 1], f"n{n}") for n, ids in enumerate(TOKENS)], translation
    ),
    "buckets": lambda: DataLoader(
        pairs(), batch_sampler=[[3, 1], [0, -1, 7], [*range(40)]], collate_fn=pad
    ),
    "DataCollatorWithPadding": lambda: shuffled(records(), collator("DataCollatorWithPadding")),
    "left, multiple": lambda: shuffled(
        records(), collator("DataCollatorWithPadding", "left", pad_to_multiple_of=8)
    ),
    "max_length": lambda: shuffled(
        records(), collator("DataCollatorWithPadding", padding="max_length", max_length=70)
    ),
    "token labels": lambda: shuffled(
        records(lambda n: {"labels": [token % 9 for token in TOKENS[n]]}),
        collator("DataCollatorForTokenClassification"),
    ),
    "seq2seq": lambda: shuffled(
        records(lambda n: {"labels": TOKENS[n - 1]}), collator("DataCollatorForSeq2Seq")
    ),
    "causal": lambda: shuffled(records(), collator("DataCollatorForLanguageModeling", mlm=False)),
    "default_data_collator": lambda: shuffled(
        [{"input_ids": (ids * 20)[:20], "label": 0.5 * len(ids), "text": "a"} for ids in TOKENS],
        default_data_collator(),
    ),
}


@pytest.mark.parametrize("name", ONLY_PADS)
def test_padded_batches_are_gathered_and_are_the_users_own(name):
    loader = nbgpu.preload(ONLY_PADS[name](), device="cpu")
    assert_same_epochs(loader, ONLY_PADS[name]())
    assert view_of(loader).gathers


def test_a_librarys_collator_is_not_tried_on_every_item(monkeypatch):
    sizes, own = [], Padding._own
    monkeypatch.setattr(
        Padding, "_own", lambda p, some: sizes.append(len(some.rows)) or own(p, some)
    )
    loader = nbgpu.preload(shuffled(records() * 10, collator("DataCollatorWithPadding")))
    assert view_of(loader).gathers
    assert sum(sizes) < 2 * COUNT


class Curriculum:
    calls = 0

    def __call__(self, items):
        self.calls += 1
        return pad(items)[0][:, : None if self.calls < 20 else 3]


def without_rare(items):
    ids = pad(items)[0]
    return ids.masked_fill(ids == RARE, 1)


def without_ending(items):
    return padded(ids[:-1] if ids[-1] == TOKENS[77][-1] else ids for ids, _ in items)


def in_powers_of_two(items):
    ids = pad(items)[0]
    return torch.nn.functional.pad(ids, (0, 2 ** (ids.shape[1] - 1).bit_length() - ids.shape[1]))


DOES_MORE = {
    "sorts": lambda: lambda items: pad(sorted(items, key=lambda item: -len(item[0]))),
    "truncates the one longest": lambda: lambda items: pad(items)[0][:, :50],
    "replaces one rare token": lambda: without_rare,
    "drops one rare label": lambda: lambda items: pad([x for x in items if x[1] != 2] or items),
    "drops one length": lambda: lambda items: pad([x for x in items if len(x[0]) != 18] or items),
    "strips a last token": lambda: without_ending,
    "seldom draws to any effect": lambda: lambda items: pad(items)[0] + (random.random() < 0.02),
    "counts its calls": Curriculum,
    "rounds otherwise": lambda: in_powers_of_two,
}


@pytest.mark.parametrize("name", DOES_MORE)
def test_a_collate_function_that_does_more_is_still_called(name):
    loader = nbgpu.preload(shuffled(pairs(), DOES_MORE[name]()), device="cpu")
    assert not view_of(loader).gathers
    assert_same_epochs(loader, shuffled(pairs(), DOES_MORE[name]()))


@pytest.mark.parametrize("seed", [None, 3])
def test_masked_language_modelling_keeps_its_draws(seed):
    def make():
        return shuffled(records(), collator("DataCollatorForLanguageModeling", seed=seed))

    assert_same_epochs(nbgpu.preload(make(), device="cpu"), make())


def test_a_collate_functions_log_has_the_batches_and_no_trials():
    sizes = []

    def logging(items):
        sizes.append(len(items))
        return pad(items)

    list(nbgpu.preload(shuffled(pairs(), logging), device="cpu"))
    assert sum(sizes) == COUNT


def test_an_edited_or_replaced_collate_function_is_followed():
    collate = collator("DataCollatorWithPadding")
    plain = DataLoader(records(), 16, collate_fn=collate)
    loader = nbgpu.preload(plain, device="cpu")
    for number, pair in enumerate(zip(loader, plain, strict=True)):
        assert_same(*plain_data(pair))
        collate.tokenizer.padding_side = "left" if number > 2 else "right"
    collate.pad_to_multiple_of = 16
    assert_same_epochs(loader, plain)
    assert view_of(loader).gathers
    plain.collate_fn = lambda items: [item["label"] for item in items]
    assert_same_epochs(loader, plain)


def test_a_change_that_no_object_shows_is_met_by_the_first_batch(tmp_path):
    (file := tmp_path / "pad").write_text("0")
    plain = shuffled(pairs(), lambda items: padded((x for x, _ in items), int(file.read_text())))
    loader = nbgpu.preload(plain, device="cpu")
    assert view_of(loader).gathers
    file.write_text("5")
    assert_same_epochs(loader, plain)


def test_what_worker_init_fn_sets_reaches_the_collate_function():
    settings = {"pad": 0}

    def make(init):
        def collate(items):
            return padded((ids for ids, _ in items), settings["pad"])

        return shuffled(pairs(), collate, 64, num_workers=1, worker_init_fn=init)

    def sets(worker):
        settings["pad"] = 5

    assert view_of(nbgpu.preload(make(lambda worker: random.seed(worker)))).gathers
    assert_same_epochs(nbgpu.preload(make(sets), device="cpu"), make(sets))


def test_a_tokenizers_own_result_keeps_its_word_ids():
    encode = tokenizer()
    plain = shuffled([encode("a") for _ in range(20)], collator("DataCollatorWithPadding"))
    loader = nbgpu.preload(plain, device="cpu")
    assert view_of(loader).gathers
    assert loader.dataset[3].word_ids() == [0]


def test_a_changed_dataset_is_read_again():
    plain = shuffled(dataset := pairs(), pad)
    loader = nbgpu.preload(plain, device="cpu")
    dataset[5] = torch.arange(90), 1
    with pytest.warns(NbgpuWarning, match="has changed"):
        assert_same_epochs(loader, plain)


def test_tokens_take_two_bytes_and_a_mask_none():
    dataset = nbgpu.preload(records(), device="cpu")
    assert len(pickle.dumps(dataset)) < 2 * sum(map(len, TOKENS)) + 20 * COUNT + 2000
    assert list(pickle.loads(pickle.dumps(dataset))) == records()


def test_folds_and_edits_of_batches_leave_the_storage_alone():
    whole, rows = nbgpu.preload(pairs(), device="cpu"), range(5, COUNT, 3)
    fold = nbgpu.preload(shuffled(Subset(whole, rows), with_lengths))
    for batch in fold:
        batch[0].zero_(), batch[1].zero_()
    whole[5][0].zero_()
    assert_same_epochs(fold, shuffled(Subset(pairs(), rows), with_lengths))


@pytest.mark.parametrize("odd", [{"input_ids": [1]}, None, ([1, 2], 3)], ids=repr)
def test_a_late_item_with_other_fields_comes_back_as_it_was(odd):
    items = records()
    items[77] = odd
    assert_same(list(nbgpu.preload(items, device="cpu")), items)


@pytest.mark.parametrize(
    "odd", [[1.5, 2], [True], [2**70], [-(2**40)], None, (1, 2), np.arange(3), ["a"]], ids=repr
)
def test_a_late_item_of_another_kind_comes_back_as_it_was(odd):
    items = records()
    items[77] = items[77] | {"input_ids": odd}
    assert_same(list(nbgpu.preload(items, device="cpu")), items)
