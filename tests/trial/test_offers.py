"""What the verdict offers once it has tried the fixes."""

import re
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchvision import datasets, transforms

import nbgpu
from nbgpu._adapters.registry import view_of
from nbgpu._trial.readers import Observed
from tests.trial.parts import Slow, cure, read, train, watched


def stated_bytes(finding):
    number, unit = re.search(r"about ([\d.]+) ([kMG])B", finding.advice).groups()
    return float(number) * {"k": 1e3, "M": 1e6, "G": 1e9}[unit]


def write_photos(folder, count):
    """Photos of many sizes, and the bytes of their pixels."""
    sizes = np.random.default_rng(0).integers(200, 400, (count, 2))
    for number, size in enumerate(sizes):
        (folder / str(number % 2)).mkdir(exist_ok=True)
        pixels = np.random.default_rng(number).integers(255, size=(*size, 3), dtype="u1")
        Image.fromarray(pixels).save(folder / str(number % 2) / f"{number}.png", compress_level=1)
    return 3 * sizes.prod(1).sum()


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_tried_fix_says_so_and_has_a_gain(workers, persistent):
    loader = DataLoader(Slow(), 8, num_workers=workers, persistent_workers=persistent)
    run = watched(loader, epochs=4)
    assert "nbgpu.preload(" in cure(run).fix
    assert cure(run).speedup > 1.5
    assert "as tried on a sample" in " ".join(repr(run).split())


def test_crops_are_sized_by_the_photos_that_they_are_cut_from(tmp_path):
    pixels = write_photos(tmp_path, 60)
    steps = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
    run = watched(DataLoader(datasets.ImageFolder(tmp_path, steps), 4), 1000, seconds=0.7)
    assert stated_bytes(cure(run)) == pytest.approx(pixels, rel=0.25)
    assert "augmentation stays fresh" in cure(run).advice


class Cropped(Slow):
    def __getitem__(self, index):
        whole = read(index).repeat(4000) + torch.arange(256_000) / 7  # a megabyte
        return whole[np.random.randint(1000) :][:8].clone()


def test_what_would_not_fit_is_not_offered_though_its_batches_are_small():
    huge, small = DataLoader(Cropped(10**7), 8), DataLoader(Cropped(), 8)
    assert "Reads the data once" not in cure(watched(huge, seconds=0.8)).advice
    assert "Reads the data once" in cure(watched(small)).advice


class Volumes(Slow):
    def __getitem__(self, index):
        return self.window(index)

    def window(self, index):
        start = np.random.randint(2)
        return torch.stack([self.slice(index, k) for k in range(start, start + 3)])

    def slice(self, index, k):
        return read(index, k)


def test_a_dataset_that_draws_first_gets_a_cache_on_the_function_that_reads(monkeypatch):
    loader = DataLoader(Volumes(48), 4)
    fix = cure(watched(loader)).fix
    assert fix.endswith("Volumes.slice)")
    np.random.seed(0)
    before = torch.cat([*loader, *loader])
    monkeypatch.setattr(Volumes, "slice", Volumes.slice)  # to be put back
    exec(fix)
    np.random.seed(0)
    assert torch.equal(torch.cat([*loader, *loader]), before)
    assert not repr(Volumes.slice).startswith("Cache of Volumes.slice: 0 hits")


class Pairs(Slow):
    def __init__(self, folder):
        self.paths = sorted(folder.rglob("*.png"))
        self.length = len(self.paths)

    def __getitem__(self, index):
        other = self.paths[np.random.randint(self.length)]
        image = Image.open(other).convert("L").resize((8, 8))
        return torch.tensor(np.array(image))


def test_a_librarys_read_is_moved_into_a_cached_function(tmp_path):
    write_photos(tmp_path, 40)
    loader = DataLoader(Pairs(tmp_path), 4)
    finding = cure(watched(loader, epochs=1000, seconds=0.7))
    assert 'def read_once(path):\n    return Image.open(path).convert("L")' in finding.fix
    assert finding._is_tried


class NeverTheSame(Slow):
    def __getitem__(self, index):
        return read(np.random.rand())


def test_a_cache_that_would_never_hit_gives_way_to_workers():
    loader = DataLoader(NeverTheSame(160), 8)
    finding = cure(watched(loader))
    assert "nbgpu.tune(loader)" in finding.fix
    assert finding._is_tried


def test_one_pass_of_inference_is_not_promised_what_only_a_second_would_gain():
    loader = DataLoader(Slow(320), 8)
    with nbgpu.watch(show=False) as run, torch.no_grad():
        list(loader)
    assert "nbgpu.tune(loader, seconds=1)" in cure(run).fix
    assert "read once" in cure(run).advice


def test_a_loader_with_no_name_is_tried_though_it_is_gone_by_the_end():
    def build():
        return type("Renamed", (DataLoader,), {})(Slow(), 8)

    with nbgpu.watch(show=False) as run:
        train(build(), epochs=3)
    assert cure(run)._is_tried
    assert cure(run).speedup > 1.5


def test_a_loader_for_each_epoch_has_its_dataset_tried():
    dataset = Slow()
    with nbgpu.watch(show=False) as run:
        for _ in range(3):
            train(DataLoader(Subset(dataset, range(90)), 8), epochs=1)
    assert 'nbgpu.preload(dataset, device="cpu")' in cure(run).fix
    assert cure(run)._is_tried


def test_tensors_that_are_in_place_need_no_more_memory():
    loader = DataLoader(TensorDataset(torch.rand(100_000, 4), torch.rand(100_000)), 512)
    finding = cure(watched(loader, epochs=1000, seconds=0.7))
    assert "in RAM already" in finding.advice


class SlowAfterTheDraw(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        noise = torch.rand(4) + torch.ones(9).sum()
        time.sleep(0.004)
        return noise


def test_a_fix_that_leaves_the_slow_part_is_passed_over():
    loader = DataLoader(SlowAfterTheDraw(), 8)
    assert "nbgpu.tune(" in cure(watched(loader)).fix


def test_fastais_two_loaders_are_sized_together(tmp_path):
    from fastai.vision.all import ImageDataLoaders, Resize

    write_photos(tmp_path, 60)
    squish = Resize(40, "squish")
    dls = ImageDataLoaders.from_folder(
        tmp_path, valid_pct=0.3, item_tfms=squish, bs=4, num_workers=0
    )
    with nbgpu.watch(show=False) as run:
        for _ in range(5):
            train(dls.train, 1)
            list(dls.valid)
        state = dls.train.rng.getstate()
    assert "dls = nbgpu.preload(dls)" in cure(run).fix
    assert stated_bytes(cure(run)) == pytest.approx(60 * 40 * 40 * 3, rel=0.1)
    assert dls.train.rng.getstate() == state


def photo(number):
    return read(number).repeat(400) / 7  # 100 kB


class Triplets(Slow):
    def __getitem__(self, index):
        others = np.random.randint(self.length, size=2).tolist()
        return torch.stack([photo(each)[:4] for each in (index, *others)])


class Patches(Slow):
    def __getitem__(self, index):
        return photo(np.random.randint(12))[:4].clone()


@pytest.mark.parametrize(("dataset", "photos"), [(Triplets(300), 300), (Patches(100_000), 12)])
def test_a_cached_function_is_sized_by_its_distinct_arguments(dataset, photos):
    loader = DataLoader(dataset, 4)
    finding = cure(watched(loader, seconds=0.7))
    assert "what photo returns" in finding.advice
    assert stated_bytes(finding) == pytest.approx(photos * 102_400, rel=0.25)
    assert finding.speedup > 2


def blank(number):
    return np.full(1000, number / 7)


@pytest.mark.parametrize(("photos", "sampled"), [(300, 8), (300, 20), (12, 40)])
def test_chance_repeats_in_a_small_sample_do_not_shrink_a_cached_functions_size(photos, sampled):
    def estimate(seed):
        cached, draw = Observed(blank), np.random.default_rng(seed)

        class Drawn(Slow):
            def __getitem__(self, index):
                return [cached(n) for n in draw.integers(photos, size=3).tolist()]

        try:
            return cached.bytes_when_full(view_of(DataLoader(Drawn(sampled))).source(), 300)
        finally:
            cached.release()

    sizes = [estimate(seed) for seed in range(100)]
    assert sizes == pytest.approx(100 * [photos * 8000], rel=0.25)


class Remembers(Slow):
    def __init__(self):
        super().__init__(200)
        self.kept = {}

    def __getitem__(self, index):
        if index not in self.kept:
            self.kept[index] = read(index)
        return self.kept[index]


def test_a_dataset_that_keeps_its_own_items_is_offered_nothing():
    loader = DataLoader(Remembers(), 8)
    finding = cure(watched(loader, epochs=3))
    assert (finding.fix, finding.advice[:22]) == (None, "Only the first reading")


def test_a_loader_that_lasts_one_pass_is_not_preloaded():
    with nbgpu.watch(show=False) as run:
        for _ in range(3):
            loader = DataLoader(Slow(), 8)
            train(loader, epochs=1)
    assert "what read returns" in cure(run).advice


class Resampled(Slow):
    def __getitem__(self, index):
        time.sleep(0.003)
        return self.transform(torch.ones(4) * self.rows[index])


@pytest.mark.parametrize(("name", "words"), [("rows", "dataset's rows"), ("transform", "worker")])
def test_a_dataset_that_the_loop_changes_is_not_kept(name, words):
    loader = DataLoader(Resampled(), 8)
    loader.dataset.rows, loader.dataset.transform = list(range(96)), torch.abs
    values = {"rows": [list(range(96)) for _ in range(2)], "transform": [torch.sin, torch.cos]}
    with nbgpu.watch(show=False) as run:
        for value in values[name]:
            setattr(loader.dataset, name, value)
            train(loader, epochs=1)
    assert words in cure(run).advice
    assert "Reads the data once" not in cure(run).advice
