"""Which fix the verdict offers, and what it says of it."""

from dataclasses import replace

import pytest

from nbgpu._explain import explain
from nbgpu._record.recording import Binding, Excerpt, Gpu, GpuMemory, Tally
from nbgpu._record.tried import Tried
from tests.explain.recordings import recording, site, t4

DECODE = site("item", cpu=80, source="image = Image.open(path)", libraries=["PIL"])
GB = 10**9


def starved(*sites, gigabytes=0.064, gpus=None, loader=(), **changes):
    """The top finding for a T4 that waits 80% of the time for this much data."""
    loader = {"sample_bytes": gigabytes * GB / 64_000} | dict(loader)
    gpus = [t4(0.2)] if gpus is None else gpus
    return explain(recording(*sites or [DECODE], wait=80, gpus=gpus, loader=loader, **changes))[0]


def fix_of(finding):
    return finding.fix and finding.fix.partition("nbgpu.")[2].partition("(")[0]


def test_a_collate_fns_slow_handover_is_tuned_since_preloading_would_keep_it():
    sites = site("handover", cpu=60), site("item", cpu=20, in_worker=True)
    loader = {"workers": 1, "own_collate": True}
    assert "nbgpu.tune(" in explain(recording(*sites, wait=80, loader=loader))[0].fix


def test_no_payback_is_promised_for_augmentation_that_cannot_be_seen_into():
    augmenting = site("item", cpu=80, source="x = aug(image=x)", libraries=["albumentations"])
    top = explain(recording(augmenting, wait=80))[0]
    assert top.speedup is None
    assert "if much of the work comes before the first random step" in top.advice


@pytest.mark.parametrize(
    ("loader", "fix"),
    [
        ({}, "preload"),
        ({"sample_bytes": 300_000}, "cache"),  # 19 GB: more than the card has
        ({"sample_bytes": 10**7}, "tune"),
        ({"sample_bytes": 10**7, "workers": 3}, None),
        ({"streamed": True}, "prefetch"),
        ({"streamed": True, "fixes": ["prefetch"]}, None),
    ],
)
def test_the_fix_fits_the_data_and_the_machine(loader, fix):
    decode = site("item", cpu=80, libraries=["PIL"], in_worker="workers" in loader)
    top = explain(recording(decode, wait=80, gpus=[t4(0.2)], loader=loader))[0]
    assert top.fix == (fix and f"train_dl = nbgpu.{fix}(train_dl)")
    assert (top.speedup is not None) == (fix in ("preload", "cache"))


def test_preload_is_sized_as_it_stores_images_and_cache_as_they_are_served():
    images = {"compact_share": 0.25}
    assert fix_of(starved(gigabytes=20)) == "cache"
    assert "GPU memory: an estimated 5 GB of 15 GB" in starved(gigabytes=20, loader=images).advice
    assert "of an estimated 60 GB" in starved(gigabytes=60, loader=images).advice


def test_the_prediction_leaves_the_models_time_and_wins_back_stolen_cores():
    assert explain(recording(DECODE, wait=80))[0].speedup == pytest.approx(5, rel=0.01)
    in_workers = site("item", cpu=180, in_worker=True, libraries=["PIL"])
    crowded = {"workers": 4, "quick_step": 0.01 / 1.15}  # a fifth of the mean step
    top = explain(recording(in_workers, wait=50, loader=crowded))[0]
    assert top.share == pytest.approx(0.9, abs=0.01)
    assert top.speedup == pytest.approx(11.8, rel=0.02)  # 8.7 ms steps, less for cold caches


def test_no_gain_is_predicted_where_augmentation_is_much_of_the_work():
    augment = site("item", cpu=80, libraries=["albumentations"])
    top = explain(recording(augment, wait=80))[0]
    assert (top.fix, top.speedup) == ("train_dl = nbgpu.preload(train_dl)", None)


@pytest.mark.parametrize(
    ("loader", "words"),
    [
        ({"fixes": ["preload"], "by_item": True}, "nbgpu.tune(train_dl)"),
        ({"fixes": ["preload"], "random": True}, "what is left is random"),
        ({"own_iter": True, "binding": None}, "num_workers"),
        ({"own_iter": True}, "nbgpu.prefetch(train_dl)"),
        ({"own_iter": True, "in_lockstep": True}, "num_workers"),
    ],
)
def test_a_loader_is_offered_only_what_it_can_take(loader, words):
    top = explain(recording(DECODE, wait=80, gpus=[t4(0.15)], loader=loader))[0]
    assert words in f"{top.fix} {top.advice}"


def test_prefetch_is_offered_to_busy_workers_only_for_their_copies():
    making = site("item", cpu=200, libraries=["PIL"], in_worker=True)
    loader = {"sample_bytes": 10**7, "workers": 3}
    top = explain(recording(making, wait=60, gpus=[t4(0.4)], loader=loader))[0]
    assert (top.fix, "nbgpu.echo" in top.advice, "folder=" in top.advice) == (None, True, True)
    copying = site("batch_copy", cpu=50)
    run = recording(making, copying, wait=60, gpus=[t4(0.4)], loader=loader)
    assert fix_of(explain(run)[0]) == "prefetch"


@pytest.mark.parametrize("workers", [0, 3])
def test_batched_steps_are_offered_for_augmentation_that_cannot_be_preloaded(workers):
    def is_offered(library="albumentations", gigabytes=640, gpus=None, **loader):
        making = site(
            "item", cpu=240 if workers else 80, libraries=[library], in_worker=workers > 0
        )
        top = starved(making, gigabytes=gigabytes, gpus=gpus, loader={"workers": workers} | loader)
        return "nbgpu.prefetch(train_dl, batch_augment=True)" in top.advice

    assert is_offered()
    assert not any([is_offered("PIL"), is_offered(gigabytes=0.1), is_offered(gpus=[])])
    assert not is_offered(own_collate=True)


def test_reading_only_the_clip_is_advised_on_a_gpu_too():
    whole = site("item", cpu=240, source="y = sf.read(path)", call="soundfile.read", sliced=True)
    whole.in_worker, whole.libraries = True, ["soundfile"]
    top = starved(whole, loader={"workers": 3, "random": True})
    assert (top.fix, "Read only the clip" in top.advice) == (None, True)


def test_a_stream_that_dwarfs_the_step_has_nothing_to_hide_behind():
    run = recording(site("item", cpu=95), wait=95, gpus=[t4(0.04)], loader={"streamed": True})
    top = explain(run)[0]
    assert (top.fix, top.speedup) == (None, None)
    assert "even 1.1× as fast. Give the loader workers" in top.advice


def test_a_cache_that_would_hold_too_little_to_matter_gives_way_to_the_next_fix():
    def top(gigabytes):
        loader = {"sample_bytes": gigabytes * GB / 64_000}
        decode = site("item", cpu=25, libraries=["PIL"])
        return explain(recording(decode, wait=25, loader=loader))[0]

    assert (fix_of(top(20)), fix_of(top(60))) == ("cache", "tune")


def test_no_fix_is_offered_beside_a_full_gpu():
    findings = explain(recording(DECODE, wait=30, gpus=[t4(0.95)]))
    assert [finding.fix for finding in findings] == [None] * len(findings)


def preload_tried(**found):
    return [Tried(0, "preload", **{"nbytes": GB, "on_gpu": True} | found)]


@pytest.mark.parametrize(
    ("tried", "memory"),
    [
        (preload_tried(nbytes=7.2 * GB), "GPU memory: about"),
        (preload_tried(nbytes=7.2 * GB, on_gpu=False), "RAM: about"),
        ([], "GPU memory or RAM: an estimated"),
    ],
)
def test_augmented_data_is_sized_against_the_memory_that_it_would_go_to(tried, memory):
    options = {"gigabytes": 7.2, "loader": {"random": True}, "tried": tried}
    assert f"keeps it in {memory} 7.2 GB" in starved(**options).advice
    short_of_ram = starved(**options, machine={"ram_free": 5 * GB})
    assert fix_of(short_of_ram) == ("cache" if "RAM" in memory else "preload")


@pytest.mark.parametrize(
    ("found", "speedup"),
    [
        ({}, 5),
        ({"batch_seconds": 0.02, "start_seconds": 10}, 1.85),
        ({"batch_seconds": 0.01, "workers": 2}, 5),  # hidden behind the steps
        ({"batch_seconds": 0.04, "workers": 2}, 2.5),
        ({"batch_seconds": 0.02, "workers": 4}, 3.33),  # they and the steps share four cores
    ],
)
def test_the_gain_is_the_tried_loaders_time_beside_the_runs_steps(found, speedup):
    top = starved(tried=preload_tried(**found), gpus=[t4(0.1)])
    assert (top.speedup, top._is_tried) == (pytest.approx(speedup, rel=0.01), True)


@pytest.mark.parametrize(
    "found",
    [{"refusal": "It draws."}, {"batch_seconds": 0.075}, {"one_off_seconds": 10_000}],
    ids=["refused", "weak", "never-pays-back"],
)
def test_a_fix_that_fails_its_trial_gives_way_to_the_next(found):
    assert fix_of(starved(tried=preload_tried(**found))) == "tune"


@pytest.mark.parametrize(
    ("passes", "pass_batches", "outcome", "words"),
    [
        (10, 100, "finished", "pays back in epoch 3."),
        (10, 10_000, "finished", "pays back in epoch 3."),  # the loop ends each epoch early
        (1, 10_000, "trial", "pays back in epoch 1."),
        (2, 900, "trial", "pays back in epoch 1."),
        (100, 10, "finished", "pays back in epoch 26."),
    ],
)
def test_payback_counts_the_loading_in_the_loops_own_epochs(passes, pass_batches, outcome, words):
    tally = Tally(passes, 1000, 64_000, wait=80, fetch=80, step=20)
    loader = {"training": tally, "pass_batches": pass_batches}
    top = starved(loader=loader, outcome=outcome, tried=preload_tried(one_off_seconds=20.1))
    assert f"takes about 20 s, and {words}" in top.advice


def test_a_run_that_ends_before_the_payback_is_told_so():
    top = starved(loader={"pass_batches": 1000}, tried=preload_tried(one_off_seconds=90))
    assert "pays back in epoch 2, so a run as short as this one gains nothing" in top.advice


def test_a_model_on_the_cpu_keeps_its_batches_there_beside_an_idle_gpu():
    findings = explain(recording(DECODE, wait=80, gpus=[t4(0, used=False)]))
    assert findings[0].fix == 'train_dl = nbgpu.preload(train_dl, device="cpu")'


def test_items_for_a_collate_fn_go_to_ram_however_small_the_card():
    top = starved(gigabytes=16, loader={"own_collate": True})
    assert "keeps it in RAM: an estimated 16 GB of 30 GB" in top.advice


@pytest.mark.parametrize(
    "run",
    [
        {"gpus": [t4(0.2, memory_peak=12 * GB)]},
        {"gpu_memory": GpuMemory(free=13 * GB, total=15 * GB, model_needs=10 * GB)},
    ],
    ids=["running", "ended"],
)
def test_the_model_is_left_its_peak(run):
    assert [fix_of(starved(gigabytes=size, **run)) for size in (1.5, 3)] == ["preload", "cache"]


def test_a_mig_slice_is_not_sized_by_ram_or_by_the_whole_card():
    def top(gigabytes):
        whole = Gpu(0, "A100", memory_total=80 * GB)
        loader = {"sample_bytes": gigabytes * GB / 64_000}
        run = recording(DECODE, wait=80, gpus=[whole], loader=loader)
        run.on_cuda, run.gpu_memory = True, GpuMemory(9 * GB, 10 * GB, GB)
        return explain(run)[0]

    assert "in GPU memory: an estimated 4 GB of 10 GB" in top(4).advice
    assert fix_of(top(12)) == "cache"


def test_ranks_share_the_ram():
    fixes = [fix_of(starved(gigabytes=12, gpus=[], world_size=ranks)) for ranks in (1, 2)]
    assert fixes == ["preload", "cache"]


@pytest.mark.parametrize(
    ("run", "is_told"),
    [
        ({}, True),
        ({"loader": {"streamed": True}}, True),
        ({"gigabytes": 19}, False),
        ({"gpus": []}, False),
        ({"loader": {"on_device": True}}, False),
    ],
    ids=["preload", "prefetch", "cache", "cpu", "there-already"],
)
def test_the_user_is_told_when_labels_move_to_the_gpu(run, is_told):
    assert ("y.cpu().numpy()" in starved(**run).advice) == is_told


@pytest.mark.parametrize(
    ("line", "has_folds"),
    [
        ("data = ImageFolder(folder)", False),
        ("data = Patches(F.fold(x.unfold(0, 2, 2)), scaffold)  # fold it back", False),
        ("data = Leaves(df[df.fold != 0])", True),
        ("data = Leaves(next(StratifiedKFold(5).split(df)))", True),
        ("data = Leaves(df, N_FOLDS)", True),
    ],
)
def test_files_are_cached_across_folds_only_where_there_are_folds(line, has_folds):
    source = f"def train():\n    {line}\n    dl = DataLoader(data)"
    binding = Binding("dl", "cell 4", 3, "train", Excerpt(source, 1), "    ", imported=True)
    dataset = "class Leaves:\n    def __getitem__(self, i):\n        return Image.open(i)"
    read = replace(DECODE, line=3, excerpt=Excerpt(dataset, 1))
    fix = starved(read, loader={"binding": binding}).fix
    assert "dl = nbgpu.preload(dl)" in fix
    assert ("read_once" in fix) == has_folds


def test_data_that_a_trial_finds_too_large_is_called_so():
    top = starved(tried=preload_tried(nbytes=900 * GB))
    assert (fix_of(top), top.advice[:42]) == ("tune", "At about 900 GB, the data is too large to ")
