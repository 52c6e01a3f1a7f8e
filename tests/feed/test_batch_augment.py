"""`prefetch` and `cache(gpu=)` leave the end of a pipeline to whole batches."""

import pickle
import random
from functools import partial

import albumentations
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms

import nbgpu
from nbgpu._errors import NbgpuError, NbgpuWarning
from tests.cache.helpers import row
from tests.feed.helpers import Items, assert_same, epochs
from tests.feed.pictures import COUNT, SIDE, Pictures, flipped, flips, loader_of, picture
from tests.split import shapes

prefetch = partial(nbgpu.prefetch, batch_augment=True)
cache = partial(nbgpu.cache, gpu="1MB", batch_augment=True)
ROW_BYTES = SIDE * SIDE * 3 + 8
FIXES = {
    "prefetch": prefetch,
    "cache": cache,
    "half cached": partial(cache, gpu=COUNT // 2 * ROW_BYTES),
    "cache, prefetch": lambda loader: nbgpu.prefetch(cache(loader)),
    "RAM, prefetch": lambda loader: prefetch(nbgpu.cache(loader)),
    "prefetch, RAM": lambda loader: nbgpu.cache(prefetch(loader)),
}
every_fix = pytest.mark.parametrize("fix", FIXES.values(), ids=FIXES)
both_fixes = pytest.mark.parametrize("fix", [prefetch, cache], ids=["prefetch", "cache"])
UNEVEN = {index: SIDE + index % 5 for index in range(COUNT)}
takes_turns = pytest.mark.filterwarnings("ignore:This loader and the training loop")


@pytest.fixture
def own_flips(monkeypatch):
    """Grows whenever this process runs torchvision's flip."""
    calls, flip = [], transforms.functional.hflip
    monkeypatch.setattr(transforms.functional, "hflip", lambda x: calls.append(1) or flip(x))
    return calls


@every_fix
def test_batches_equal_the_plain_loaders_where_draws_decide_nothing(fix, own_flips):
    plain = loader_of(Pictures(p=1), shuffle=True, generator=torch.Generator())
    fixed, runs = fix(plain), []
    iter(fixed)  # planning runs the user's steps
    for loader in (plain, fixed):
        plain.generator.manual_seed(0)
        own_flips.clear()
        runs.append(epochs(loader, 3))
    assert_same(*runs)
    assert not own_flips


@pytest.mark.parametrize("fix", [prefetch, FIXES["half cached"]], ids=["prefetch", "cache"])
@pytest.mark.parametrize("workers", [0, 1])
def test_draws_are_fresh_and_a_seeded_run_repeats(fix, workers):
    loader = fix(loader_of(Pictures(), shuffle=True, num_workers=workers))
    first, second = epochs(loader)
    assert flipped(first) == flipped(second) == {True, False}
    assert flips(first) != flips(second)
    assert_same(epochs(loader, 1), [first])


def test_the_default_of_prefetch_and_false_keep_the_users_draws():
    plain = loader_of(Pictures(), shuffle=True)
    with pytest.warns(NbgpuWarning, match="nothing on the GPU.*batch_augment=False"):
        cached = cache(plain, batch_augment=False)
    for loader in (cached, nbgpu.prefetch(plain), nbgpu.prefetch(prefetch(plain))):
        assert_same(epochs(loader), epochs(plain))


def test_the_gpu_tier_keeps_the_fixed_parts_and_ram_the_rest():
    cached = FIXES["half cached"](loader_of(Pictures()))
    epochs(cached, 3)
    assert row(cached, "GPU") == row(cached, "RAM") == (COUNT, COUNT // 2)


def test_a_folder_hits_whether_or_not_the_steps_are_batched(tmp_path):
    list(nbgpu.cache(loader_of(Pictures()), folder=tmp_path))
    cached = cache(loader_of(Pictures()), folder=tmp_path)
    flips(cached)
    assert row(cached, "disk")[0] == COUNT


@takes_turns
@pytest.mark.parametrize("name", ["prefetch", "RAM, prefetch"])
def test_photos_of_many_sizes_are_cropped_one_by_one_and_flipped_together(name, own_flips):
    crop = transforms.RandomResizedCrop(SIDE, scale=(0.8, 1))
    loader = FIXES[name](loader_of(Pictures(crop, p=1, sides=UNEVEN)))
    own_flips.clear()
    assert flipped(loader) == flipped(loader) == {True}
    assert not own_flips


def test_the_gpu_tier_says_that_sizes_differ():
    plain = loader_of(Pictures(transforms.RandomCrop(SIDE), sides=UNEVEN))
    with pytest.warns(NbgpuWarning, match="nothing on the GPU.*differ in size"):
        cached = cache(plain, batch_augment=None)
    assert_same(epochs(cached), epochs(plain))


@takes_turns
@every_fix
def test_an_item_unlike_the_sample_is_finished_by_itself_in_its_place(fix, own_flips):
    crop = transforms.RandomCrop(SIDE, padding=1, padding_mode="edge")
    dataset = Pictures(crop, p=1, sides={1: 20, 2: 15, 30: 14})
    loader = fix(loader_of(dataset, shuffle=True))
    iter(loader)
    own_flips.clear()
    assert flipped(loader) == flipped(loader) == {True}
    assert len(own_flips) == 2 * 3


def shake(image):
    return image.rotate(0 * random.random())


@takes_turns
def test_an_unknown_step_is_named_and_stays_in_the_workers(own_flips):
    plain = loader_of(Pictures(shake, p=1))
    with pytest.warns(NbgpuWarning, match="shake has no batched version; it takes"):
        loader = prefetch(plain)
    own_flips.clear()
    assert flipped(loader) == {True}
    assert not own_flips
    with pytest.warns(NbgpuWarning, match="nothing on the GPU.*shake has no batched version"):
        cached = cache(plain, batch_augment=None)
    assert_same(epochs(cached), epochs(plain))


def last_unknown():
    dataset = Pictures()
    dataset.transform.transforms.append(torch.sqrt)
    return loader_of(dataset)


def reseeding():
    transform = Pictures().transform

    def make(index):
        state = torch.get_rng_state()
        label = torch.rand(()) < 0.5
        torch.set_rng_state(state)
        return transform(picture(index)), label

    return loader_of(Items(make))


def using_the_result():
    transform = Pictures().transform
    return loader_of(Items(lambda index: transform(picture(index)).sum()))


REFUSED = {
    "sqrt has no batched version": last_unknown,
    "collate_fn": lambda: loader_of(Pictures(), collate_fn=list),
    "no Compose": using_the_result,
    "Compose whose": lambda: loader_of(TensorDataset(torch.ones(8, 2))),
    "set_rng_state": reseeding,
    "__iter__": lambda: [torch.ones(2)],
    "apply that fix to the loader": lambda: loader_of(nbgpu.cache(Pictures())),
    "is preloaded": lambda: nbgpu.preload(loader_of(Pictures()), batch_augment=False),
}


@takes_turns
@pytest.mark.parametrize("cause", REFUSED)
def test_true_raises_with_the_cause_and_none_keeps_the_users_steps(cause):
    plain = REFUSED[cause]()
    with pytest.raises(NbgpuError, match=f"(?s){cause}.*Leave out batch_augment=True"):
        prefetch(plain)
    with pytest.warns(NbgpuWarning, match=cause):
        loader = prefetch(plain, batch_augment=None)
    assert_same(epochs(loader), epochs(plain))


def test_bad_arguments_are_named():
    for fix in (prefetch, cache):
        with pytest.raises(NbgpuError, match="batch_augment='yes' is not a choice"):
            fix(loader_of(Pictures()), batch_augment="yes")
    with pytest.raises(NbgpuError, match="needs a cache on the GPU"):
        nbgpu.cache(loader_of(Pictures()), batch_augment=True)
    with pytest.raises(NbgpuError, match="sqrt has no batched version"):
        cache(last_unknown())


@both_fixes
@pytest.mark.usefixtures("nothing_is_left_running")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_changes_between_epochs_are_followed(fix, options):
    dataset = Pictures(p=0)
    loader = fix(loader_of(dataset, **options))
    assert flipped(loader) == {False}
    dataset.flip.p = 1
    assert flipped(loader) == {True}
    dataset.offset = 5
    assert flipped(loader, offset=5) == {True}
    dataset.transform = Pictures(p=0).transform
    assert flipped(loader, offset=5) == {False}
    dataset.transform.transforms.append(transforms.Lambda(partial(torch.flip, dims=[2])))
    with pytest.warns(NbgpuWarning, match="Lambda has no batched version"):
        assert flipped(loader, offset=5) == {True}


def test_a_new_setting_shows_at_the_next_batch_and_keeps_the_rows():
    dataset = Pictures(p=0)
    cached = cache(loader_of(dataset))
    list(cached)
    batches = iter(cached)
    first = next(batches)
    dataset.flip.p = 1
    assert [*flips([first, *batches]).values()] == [[False]] * 8 + [[True]] * 32
    assert flipped(cached) == {True}
    assert row(cached, "GPU") == (8 + COUNT, COUNT)


@both_fixes
@pytest.mark.parametrize("echoes_first", [True, False])
def test_each_repeat_of_an_echo_has_its_own_draws(fix, echoes_first, own_flips):
    plain, echo = loader_of(Pictures()), partial(nbgpu.echo, passes=4)
    loader = fix(echo(plain)) if echoes_first else echo(fix(plain))
    own_flips.clear()
    servings = flips(epochs(loader)[1]).values()
    assert {len(each) for each in servings} == {4}
    assert sum(len(set(each)) == 2 for each in servings) > COUNT / 2
    assert not own_flips


def test_echo_says_that_repeats_share_the_workers_draws():
    loader = prefetch(loader_of(Pictures(transforms.RandomCrop(SIDE), sides=UNEVEN)))
    with pytest.warns(NbgpuWarning, match="repeats share"):
        nbgpu.echo(loader, passes=2)


def test_batch_transform_and_tune_get_finished_batches():
    shapes = set()
    loader = prefetch(loader_of(Pictures()), batch_transform=lambda batch: (batch[0] * 2, batch[1]))
    tuned = nbgpu.tune(loader, step=lambda batch: shapes.add(batch[0].dtype), seconds=0.3)
    assert shapes == {torch.float32}
    assert {float(images.max()) for images, _ in tuned} == {2.0}


@both_fixes
def test_a_pickled_loader_batches_again(fix, own_flips):
    loader = pickle.loads(pickle.dumps(fix(loader_of(Pictures(p=1)))))
    list(loader)
    own_flips.clear()
    assert flipped(loader) == {True}
    assert not own_flips


def test_spawned_workers_serve_it():
    plain = loader_of(Pictures(p=1), num_workers=1, multiprocessing_context="spawn")
    assert flipped(prefetch(plain)) == {True}


@both_fixes
def test_albumentations_in_a_dict(fix, monkeypatch):
    steps = [albumentations.HorizontalFlip(p=1), albumentations.Normalize()]
    transform = albumentations.Compose([*steps, albumentations.ToTensorV2()])

    def make(index):
        return {"x": transform(image=np.array(picture(index)))["image"], "y": index / 2}

    plain = DataLoader(Items(make), 8)
    loader, expected = fix(plain), list(plain)
    list(loader)
    monkeypatch.delattr(albumentations.HorizontalFlip, "apply")
    torch.testing.assert_close(list(loader), expected)


@takes_turns
def test_masks_follow_their_images_past_a_crop_in_the_workers(monkeypatch):
    steps = [albumentations.RandomCrop(SIDE, SIDE), albumentations.HorizontalFlip()]
    transform = albumentations.Compose([*steps, albumentations.ToTensorV2()])

    def make(index):
        image = np.array(picture(index, UNEVEN[index]))
        both = transform(image=image, mask=image[..., 1].copy())
        return both["image"].float(), both["mask"].long()

    loader = prefetch(DataLoader(Items(make, COUNT), COUNT))
    list(loader)
    monkeypatch.delattr(albumentations.HorizontalFlip, "apply")
    ((images, masks),) = loader
    assert_same(masks, images[:, 1].long())
    assert 0 < (masks[:, 0, 0] > masks[:, 0, -1]).sum() < COUNT


@pytest.mark.parametrize("reading", [shapes.by_numpy, shapes.v2_target, shapes.two_views])
def test_masks_and_operations_after_a_pipeline_give_the_plain_batches(reading):
    plain = loader_of(shapes.Shapes(reading, p=1, crop=14))
    cached, expected = cache(plain, gpu=15_000), list(plain)
    for loader in (prefetch(plain), cached, cached):
        torch.testing.assert_close(list(loader), expected)
    assert row(cached, "GPU")[0] > 0


@takes_turns
@pytest.mark.filterwarnings("ignore:Some steps still run", "ignore:Using lambda")
def test_a_rare_step_in_the_workers_is_no_change(monkeypatch):
    rare = albumentations.Lambda(image=lambda image, **_: 0 * image, p=0.02)
    steps = [rare, albumentations.HorizontalFlip(), albumentations.ToTensorV2()]
    transform = albumentations.Compose(steps, seed=0)
    dataset = Items(lambda index: transform(image=np.array(picture(index)))["image"], 250)
    loader = prefetch(DataLoader(dataset, 10))
    monkeypatch.delattr(albumentations.HorizontalFlip, "apply")
    images = torch.cat([*loader, *loader])
    assert not images.flatten(1).any(1).all()


def test_a_dataset_may_read_each_image_into_one_array():
    transform, buffer = Pictures(p=0).transform, torch.empty(3, SIDE, SIDE, dtype=torch.uint8)
    transform.transforms[-1] = transforms.ConvertImageDtype(torch.float32)
    plain = loader_of(Items(lambda index: transform(buffer.fill_(index))))
    assert_same(list(prefetch(plain)), list(plain))


@both_fixes
def test_fastai_over_a_torch_dataset(fix, own_flips):
    from fastai.data.core import DataLoaders

    dls = fix(DataLoaders.from_dsets(Pictures(p=1), Pictures(p=0), bs=8, num_workers=0))
    own_flips.clear()
    assert flipped(dls.train) == flipped(dls.train) == {True}
    assert not own_flips
    assert flipped(dls.valid) == flipped(dls.train.new(Pictures(p=0))) == {False}
    assert type(next(iter(dls.train))) is type(dls.one_batch()) is tuple
