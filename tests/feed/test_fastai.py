"""fastai stays fastai."""

import gc
import pickle
import random
import weakref

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.tabular import all as tabular
from fastai.vision import all as vision
from torchvision import datasets, transforms

import nbgpu
from nbgpu._record.describe import describe
from tests.feed.helpers import assert_same, epochs, seed, write_pictures

pytestmark = pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning")


@pytest.fixture
def paths(tmp_path):
    return write_pictures(tmp_path / "data", 40, lambda index: (20 + index % 3, 26, 3))


def from_folder(paths, **options):
    seed(0)
    options = {"item_tfms": vision.Resize(16), "num_workers": 0, **options}
    return vision.ImageDataLoaders.from_folder(paths[0].parents[1], valid_pct=0.25, bs=8, **options)


def segmentation(paths):
    seed(0)
    block = vision.DataBlock(
        (vision.ImageBlock, vision.MaskBlock(["a", "b"])),
        get_y=lambda path: np.array(vision.Image.open(path))[..., 0] // 128,
        item_tfms=vision.RandomResizedCrop(12),
    )
    return block.dataloaders(paths, bs=8, num_workers=0)


def boxes(paths):
    seed(0)
    block = vision.DataBlock(
        (vision.ImageBlock, vision.BBoxBlock, vision.BBoxLblBlock),
        get_y=[
            lambda p: [[1, 2, 15, 17]] * (1 + int(p.stem) % 2),
            lambda p: ["x"] * (1 + int(p.stem) % 2),
        ],
        item_tfms=vision.Resize(16),
        n_inp=1,
    )
    return block.dataloaders(paths, bs=8, num_workers=0)


def points(paths):
    seed(0)
    block = vision.DataBlock(
        (vision.ImageBlock, vision.PointBlock),
        get_y=lambda path: torch.tensor([[3.0, int(path.stem) % 9]]),
        item_tfms=vision.Resize(16, "squish"),
        batch_tfms=vision.aug_transforms(),
    )
    return block.dataloaders(paths, bs=8, num_workers=0)


def weighted(paths):
    seed(0)
    block = vision.DataBlock(
        (vision.ImageBlock, vision.CategoryBlock),
        get_y=vision.parent_label,
        item_tfms=vision.CropPad(16),
    )
    return block.weighted_dataloaders(paths, wgts=np.arange(40), bs=8, num_workers=0)


def torch_datasets(paths):
    seed(0)
    steps = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    dataset = datasets.ImageFolder(paths[0].parents[1], steps)
    return vision.DataLoaders.from_dsets(dataset, dataset, bs=8, num_workers=0)


LOADERS = {
    "squish": lambda p: from_folder(p, item_tfms=vision.Resize(16, "squish")),
    "crop": lambda p: from_folder(p, batch_tfms=vision.aug_transforms()),
    "crop in workers": lambda p: from_folder(p, num_workers=2),
    "random resized crop": lambda p: from_folder(p, item_tfms=vision.RandomResizedCrop(16)),
    "segmentation": segmentation,
    "boxes": boxes,
    "points": points,
    "weighted": weighted,
    "torch datasets": torch_datasets,
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.usefixtures("few_rereads")
def test_seeded_epochs_equal_the_originals_without_the_files(paths, name):
    original = LOADERS[name](paths)
    preloaded = nbgpu.preload(LOADERS[name](paths), batch_augment=False)  # batches get other draws
    expected = [epochs(dl) for dl in original.loaders]
    for path in paths:
        path.unlink()
    assert type(preloaded) is type(original)
    assert_same([epochs(dl) for dl in preloaded.loaders], expected)


def test_a_resize_with_nothing_to_crop_is_stored_whole(tmp_path):
    original = from_folder(write_pictures(tmp_path, 40), num_workers=2)
    preloaded = nbgpu.preload(original)
    assert describe(preloaded.train).workers == 0
    assert_same(epochs(preloaded.train), epochs(original.train))


def small_net(pretrained=False):
    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1))


@pytest.mark.parametrize("method", ["crop", "squish"])
def test_a_learners_whole_life(paths, tmp_path, monkeypatch, method):
    meta = {"cut": -1, "split": vision.default_split, "stats": vision.imagenet_stats}
    monkeypatch.setitem(vision.model_meta, small_net, meta)
    resize = vision.Resize(16, method)
    original = from_folder(paths, item_tfms=resize, batch_tfms=vision.aug_transforms())
    dls = nbgpu.preload(original)
    learn = vision.vision_learner(dls, small_net, metrics=vision.accuracy, path=tmp_path)
    assert dls.valid.one_batch()[0].min() < -1 < original.valid.one_batch()[0].min()
    with learn.no_bar(), learn.no_logging():
        dls.show_batch()
        dls.show_batch(unique=True)
        learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
        learn.fine_tune(1)
        learn.show_results()
        for split in (0, 1):
            labels = learn.get_preds(split)[1].tolist()
            assert labels == ["ab".index(path.parent.name) for path in dls[split].items]
        predictions = learn.get_preds()[0]
        on_files = learn.get_preds(dl=dls.test_dl(dls.valid.items))[0]
        torch.testing.assert_close(on_files, predictions)
        torch.testing.assert_close(learn.predict(dls.valid.items[0])[2], predictions[0])
        assert not torch.equal(learn.tta(n=1)[0], predictions)
        interpretation = vision.ClassificationInterpretation.from_learner(learn)
        assert interpretation.confusion_matrix().sum() == 10
        interpretation.plot_top_losses(2)
    learn.export()
    assert b"nbgpu._" not in (tmp_path / "export.pkl").read_bytes()
    with pytest.warns(UserWarning, match="pickle"):
        loaded = vision.load_learner(tmp_path / "export.pkl")
    torch.testing.assert_close(loaded.predict(dls.valid.items[0])[2], predictions[0].cpu())
    vision.plt.close("all")


def test_an_item_transform_added_later_takes_effect(paths):
    dls = nbgpu.preload(from_folder(paths))
    dls.add_tfms([vision.Resize(10)], "after_item")
    assert dls.valid.one_batch()[0].shape[2:] == dls.one_batch()[0].shape[2:] == (10, 10)


def test_tabular(tmp_path):
    frame = pd.DataFrame({"kind": list("abc") * 20, "size": np.arange(60.0), "y": list("pq") * 30})
    procs = [tabular.Categorify, tabular.Normalize]

    def loaders():
        seed(0)
        return tabular.TabularDataLoaders.from_df(
            frame, tmp_path, procs, ["kind"], ["size"], "y", bs=8
        )

    dls = nbgpu.preload(loaders())
    assert_same([epochs(dl) for dl in dls.loaders], [epochs(dl) for dl in loaders().loaders])
    learn = tabular.tabular_learner(dls, layers=[4])
    with learn.no_bar(), learn.no_logging():
        dls.show_batch()
        learn.fit(1)
        predictions = learn.get_preds()[0]
        row = frame.loc[dls.valid.items.index[0]]
        torch.testing.assert_close(learn.predict(row)[2], predictions[0])
    learn.export()


def test_running_again_transforms_once_and_release_frees_both_splits(paths):
    dls = nbgpu.preload(from_folder(paths, item_tfms=vision.CropPad(8)))
    assert nbgpu.preload(dls) is dls
    x = dls.valid.one_batch()[0]
    for _ in range(2):
        dls = nbgpu.preload(dls, batch_transform=lambda batch: (batch[0] * 2, batch[1]))
    assert_same(dls.valid.one_batch()[0], x * 2)
    stored = [weakref.ref(dl._nbgpu_feed.store.data.storage) for dl in dls.loaders]
    dls.release()
    assert [store() for store in stored] == [None, None]
    with pytest.raises(nbgpu.NbgpuError, match="released"):
        dls.one_batch()
    assert_same(nbgpu.preload(dls).valid.one_batch()[0], x * 2)


def test_deleting_frees_and_pickling_leaves_the_data_out(paths):
    dls = nbgpu.preload(from_folder(paths))
    assert b"nbgpu._" not in cloudpickle.dumps(dls.valid)
    assert_same(list(pickle.loads(cloudpickle.dumps(dls.valid))), list(dls.valid))
    stored = weakref.ref(dls.valid._nbgpu_feed.store.data.storage)
    del dls
    gc.collect()
    assert stored() is None


def test_torch_loaders_inside_dataloaders():
    rows = torch.utils.data.TensorDataset(torch.rand(16, 2), torch.rand(16, 1))
    dls = nbgpu.preload(vision.DataLoaders(*[torch.utils.data.DataLoader(rows, 4)] * 2))
    learn = vision.Learner(dls, torch.nn.Linear(2, 1), torch.nn.MSELoss())
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    assert len(learn.recorder.losses) == 4
    assert_same(dls.train.dataset.tensors, rows.tensors)


def test_a_corrupt_file_is_named(paths):
    dls = from_folder(paths)
    dls.valid.items[4].write_bytes(b"not a picture")
    with pytest.raises(nbgpu.NbgpuError, match=rf"Item 4 \(.*{dls.valid.items[4].name}\)"):
        nbgpu.preload(dls)


def test_a_random_label_function_stays_random(paths):
    def label(path):
        return random.choice("ab")

    dls = vision.ImageDataLoaders.from_path_func(
        ".", paths, label, bs=4, item_tfms=vision.CropPad(8)
    )
    first, second = (torch.cat([y for _, y in epoch]) for epoch in epochs(nbgpu.preload(dls.valid)))
    assert not torch.equal(first, second)


def test_a_language_model_loader_is_refused():
    from fastai.text.data import LMDataLoader

    with pytest.raises(nbgpu.NbgpuError, match="makes its items as it goes"):
        nbgpu.preload(LMDataLoader([torch.arange(50)] * 4, bs=2, seq_len=5))


def test_item_transforms_are_spoken_of_only_if_asked_to_be_batched(paths, capsys):
    nbgpu.preload(from_folder(paths))
    assert capsys.readouterr().out == ""
    for fix in (nbgpu.preload, lambda dls, **options: nbgpu.cache(dls, gpu="1MB", **options)):
        with pytest.raises(nbgpu.NbgpuError, match="only its batch_tfms"):
            fix(from_folder(paths), batch_augment=True)
