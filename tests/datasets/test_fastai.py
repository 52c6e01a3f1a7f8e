import numpy as np
import pytest
import torch
from fastai.vision import all as fv
from PIL import Image
from torch import nn

from tests.datasets.helpers import load, served, write


@pytest.fixture
def digits():
    return load("digits", valid=0.2)


def learner(dls, path, inputs=64, outputs=10):
    fv.set_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))
    return fv.Learner(dls, model, path=path)


def test_trains_predicts_and_exports(digits, tmp_path):
    learn = learner(digits.dls(64), tmp_path)
    learn.lr_find(num_it=20, show_plot=False)
    learn.fit(3, 0.05)
    x, labels = served(digits.valid)
    scores, targets = learn.get_preds()
    assert torch.equal(torch.as_tensor(targets), labels)
    assert torch.allclose(scores, learn.model(x).softmax(1), atol=1e-5)
    assert (scores.argmax(1) == labels).float().mean() > 0.9

    pixels = digits.valid.tensors[0][3, 0].numpy()
    Image.fromarray(pixels).convert("RGB").save(file := tmp_path / "three.png")
    learn.export("model.pkl")
    assert (tmp_path / "model.pkl").stat().st_size < 60_000  # the images are 115 kB
    with pytest.warns(UserWarning, match="pickle"):
        exported = fv.load_learner(tmp_path / "model.pkl")
    forms = [file, str(file), file.read_bytes(), Image.open(file), fv.PILImage.create(file)]
    forms += [pixels, x[3], learn.dls.valid_ds[3][0]]
    for model in (learn, exported):
        for form in forms:
            name, _, score = model.predict(form)
            assert name == digits.classes[scores[3].argmax()]
            assert torch.allclose(score, scores[3], atol=1e-5)
        assert torch.allclose(model.get_preds(dl=model.dls.test_dl(forms))[0], scores[3], atol=1e-5)


@pytest.mark.parametrize("batch_tfms", [None, fv.Resize(8)], ids=["resident", "cropped"])
def test_a_split_as_the_test_items(tmp_path, batch_tfms):
    images = np.random.default_rng(0).integers(0, 256, (30, 8, 8), np.uint8)
    np.savez(tmp_path / "a", x_train=images[:20], y_train=np.arange(20) % 10, x_test=images[20:])
    data = load(tmp_path / "a.npz", valid=0.2)
    learn = learner(data.dls(4, batch_tfms), tmp_path)
    scores, _ = learn.get_preds(dl=learn.dls.test_dl(data.test))
    assert torch.allclose(scores, learn.model(served(data.test)[0]).softmax(1), atol=1e-5)
    _, targets = learn.get_preds(dl=learn.dls.test_dl(data.train, with_labels=True))
    assert targets.tolist() == data.train.tensors[1].tolist()


def test_each_epoch_is_a_fresh_shuffle_and_reads_no_items(digits, monkeypatch):
    dls = digits.dls(32)
    monkeypatch.setattr(fv.Datasets, "__getitem__", None)
    first, second = (torch.cat([labels for _, labels in dls.train]) for _ in range(2))
    assert len(first) == len(digits.train) // 32 * 32
    assert not torch.equal(first, second)


def test_interpretation_shows_the_right_images(digits, tmp_path):
    learn = learner(digits.dls(64), tmp_path)
    learn.dls.show_batch(max_n=2)
    learn.show_results(max_n=2)
    interpretation = fv.ClassificationInterpretation.from_learner(learn)
    x, labels = served(digits.valid)
    assert interpretation.confusion_matrix().sum(1).tolist() == labels.bincount().tolist()
    fv.plt.close("all")
    interpretation.plot_top_losses(2)
    shown = fv.plt.gcf().axes[0].images[0].get_array().squeeze()
    worst = interpretation.top_losses(1)[1].item()
    assert np.abs(shown - x[worst, 0].numpy() * 255).max() <= 1
    fv.plt.close("all")


def test_vision_learner_normalizes_and_fine_tunes(real_data, tmp_path):
    data = load(real_data / "flowers", image_size=32)
    dls = data.dls(16, batch_tfms=fv.aug_transforms(size=24, min_scale=0.7))

    def arch(pretrained):
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))

    fv.model_meta[arch] = {"cut": -1, "split": fv.default_split, "stats": fv.imagenet_stats}
    try:
        learn = fv.vision_learner(dls, arch, path=tmp_path)
    finally:
        del fv.model_meta[arch]
    learn.fine_tune(1)
    assert list(dls.vocab) == data.classes
    for dl in (dls.train, dls.valid):
        x, _ = dl.one_batch()
        assert x.shape == (16, 3, 24, 24)
        assert x.min() < -1
    photo = min((real_data / "flowers/val/daisy").iterdir())
    assert torch.allclose(learn.predict(photo)[2], learn.get_preds()[0][0], atol=1e-4)


@pytest.mark.parametrize(
    "crop", [fv.RandomResizedCrop(6), fv.RandomCrop(6)], ids=["resized", "plain"]
)
def test_crops_are_applied_and_stay_random(digits, crop):
    train = digits.dls(64, batch_tfms=crop).train.new(shuffle=False)
    first, second = (next(iter(train))[0] for _ in range(2))
    assert first.shape == (64, 1, 6, 6)
    assert not torch.equal(first, second)


def test_workload_1s_batch_function(digits):
    class Flatten(fv.ItemTransform):
        order = 99

        def encodes(self, batch):
            return batch[0].flatten(1), batch[1].unsqueeze(1)

    x, labels = digits.dls(8, batch_tfms=Flatten()).one_batch()
    assert (x.shape, labels.shape, x.dtype) == ((8, 64), (8, 1), torch.float32)


@pytest.mark.parametrize(("labels", "outputs"), [(["no", "yes"], 2), ([0.5, 2.5], 1)])
def test_tables_without_a_validation_split(tmp_path, labels, outputs):
    rows = "".join(f"{n % 2},{1 - n % 2},{labels[n % 2]}\n" for n in range(20))
    dls = load(write(tmp_path, {"t.csv": "a,b,target\n" + rows}) / "t.csv").dls(64)
    learn = learner(dls, tmp_path, 2, outputs)
    learn.fit(60, 0.1)
    guess = learn.predict([1, 0])[0]
    assert guess == "yes" if outputs == 2 else guess[0] == pytest.approx(2.5, abs=0.2)
