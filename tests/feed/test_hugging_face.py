"""Hugging Face datasets and streams, in a DataLoader and under its Trainer."""

import random
import warnings

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import nbgpu
from nbgpu._adapters.registry import view_of
from nbgpu._errors import NbgpuWarning
from tests.feed.helpers import assert_same, epochs, pixels
from tests.feed.text import COUNT, plain_data, records, tokenizer

datasets = pytest.importorskip("datasets")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("few_rereads")


def texts():
    return datasets.Dataset.from_list(records())


def padding(dataset, **options):
    collate = transformers.DataCollatorWithPadding(tokenizer())
    return DataLoader(dataset, 16, collate_fn=collate, **options)


def assert_same_epochs(fixed, plain):
    assert_same(plain_data(epochs(fixed)), plain_data(epochs(plain)))


def cut(batch):
    return {"input_ids": [ids[:9] for ids in batch["input_ids"]]}


KINDS = {
    "plain": texts,
    "torch": lambda: texts().with_format("torch"),
    "numpy": lambda: texts().with_format("numpy"),
    "selected": lambda: texts().shuffle(0).select(range(90)),
    "transformed": lambda: texts().with_transform(cut),
}


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_dataset_is_gathered(name):
    plain = padding(KINDS[name](), shuffle=True)
    loader = nbgpu.preload(plain, device="cpu")
    assert_same_epochs(loader, plain)
    assert view_of(loader).gathers


def test_filling_asks_for_many_items_at_once():
    dataset = datasets.concatenate_datasets([texts()] * 10)
    asked = []
    original = dataset._getitem
    dataset._getitem = lambda key: asked.append(key) or original(key)
    assert len(nbgpu.preload(dataset, device="cpu")) == 10 * COUNT
    assert 0 < len(asked) < 2 * COUNT


def test_items_that_depend_on_their_batch_are_not_read_together():
    dataset = texts().with_transform(tokenizer().pad)
    assert list(nbgpu.preload(dataset, device="cpu")) == records()


def test_a_new_format_or_transform_is_followed():
    loader = nbgpu.preload(plain := padding(dataset := texts()), device="cpu")
    for change in (
        lambda: dataset.set_format("torch", columns=["input_ids"]),
        lambda: loader.dataset.set_transform(cut),
        dataset.reset_format,
    ):
        change()
        with pytest.warns(NbgpuWarning, match="has changed"):
            assert_same_epochs(loader, plain)


def test_a_random_transform_is_never_frozen():
    dataset = texts().with_transform(lambda batch: {"x": [random.random() for _ in batch["label"]]})
    with pytest.raises(nbgpu.NbgpuError, match=r"(?s)draws random numbers.*freeze=True"):
        nbgpu.preload(DataLoader(dataset, 8))


def test_an_image_column_is_decoded_once_and_augmented_afresh():
    from torchvision import transforms as v1

    steps = v1.Compose([v1.Resize(10), v1.RandomCrop(6), v1.ToTensor()])
    dataset = datasets.Dataset.from_dict({"image": [Image.fromarray(pixels(n)) for n in range(20)]})
    plain = DataLoader(dataset.with_format("torch"), 8, shuffle=True)
    assert_same_epochs(nbgpu.preload(plain, device="cpu"), plain)
    dataset.set_transform(lambda batch: {"x": [steps(image) for image in batch["image"]]})
    (first,), (second,) = epochs(nbgpu.preload(DataLoader(dataset, 20), device="cpu"))
    assert first["x"].shape == (20, 3, 6, 6)
    assert not torch.equal(first["x"], second["x"])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_built_on_the_preloaded_dataset_follows_it_too(workers):
    original = texts()
    loaders = [padding(d, num_workers=workers) for d in (nbgpu.preload(original), original)]
    assert_same_epochs(*loaders)
    original.set_transform(cut)
    with warnings.catch_warnings(action="ignore", category=NbgpuWarning):
        assert_same_epochs(*loaders)


def test_columns_and_slices_are_the_originals():
    dataset = nbgpu.preload(original := texts(), device="cpu")
    assert (list(dataset["label"]), dataset[:3]) == (list(original["label"]), original[:3])


def test_trainer_drops_unused_columns_and_trains_to_the_same_weights(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = torch.nn.EmbeddingBag(11, 3)

        def forward(self, input_ids, attention_mask, labels):
            logits = self.bag(input_ids % 11 * attention_mask)
            return {"loss": torch.nn.functional.cross_entropy(logits, labels)}

    def train(dataset):
        torch.manual_seed(0)
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        options = transformers.TrainingArguments(tmp_path, num_train_epochs=2, **quiet)
        collate, model = transformers.DataCollatorWithPadding(tokenizer()), Model()
        transformers.Trainer(model, options, collate, dataset).train()
        return model.bag.weight.detach()

    dataset = texts().add_column("text", ["words"] * COUNT)
    assert_same(train(nbgpu.preload(dataset, device="cpu")), train(dataset))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_keeps_its_shards_and_follows_set_epoch(workers):
    stream = texts().to_iterable_dataset(3).shuffle(0, buffer_size=20)
    loader = nbgpu.preload(plain := padding(stream, num_workers=workers), device="cpu")
    with warnings.catch_warnings(action="error", category=NbgpuWarning):
        assert_same_epochs(plain, loader)
    assert view_of(loader).gathers
    stream.set_epoch(1)
    with pytest.warns(NbgpuWarning, match="read again"):
        assert_same_epochs(loader, plain)
