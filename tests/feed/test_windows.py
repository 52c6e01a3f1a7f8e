"""Windows over a series are gathered from the series, and near misses are never served wrong."""

import bisect
import io
import pickle
import random
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from torch import FloatTensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, random_split

import nbgpu
from nbgpu._adapters.registry import view_of
from nbgpu._batches import bytes_in
from nbgpu._errors import NbgpuWarning
from nbgpu._stores import budget
from nbgpu._stores.preload.windows import tracing
from nbgpu._stores.preload.windows.plan import WindowPlan
from tests.feed.helpers import Items, assert_same, epochs

ROWS, W = 700, 24
COUNT = ROWS - 2 * W
ARRAY = np.random.RandomState(0).randn(ROWS, 4)
TENSOR = torch.from_numpy(ARRAY).float()
LABELS = np.random.RandomState(1).randint(0, 3, ROWS)
TOKENS = np.random.RandomState(2).randint(0, 50_000, ROWS).astype(np.uint16)
FRAME = pd.DataFrame(ARRAY, columns=[*"abcd"]).assign(label=LABELS, name="x")
DATED = FRAME.set_axis(pd.date_range("2020-01-01", periods=ROWS))
DEVICES = FRAME.rename(columns={"label": "device"})
NUMBERS, NESTED = ARRAY[:, 0].tolist(), ARRAY.tolist()
STARTS = [start for start in range(ROWS - W - 1) if not 200 < start < 230][:COUNT]
GROUPS = [ARRAY[:300], ARRAY[300:420], ARRAY[420:]]
ENDS = np.cumsum([len(group) - W for group in GROUPS])
PAIRS = [(n, start) for n, group in enumerate(GROUPS) for start in range(len(group) - W)]
NAMED = {f"stock {n}": group.T.copy() for n, group in enumerate(GROUPS)}
NAMED_PAIRS = [(f"stock {n}", start) for n, start in PAIRS]
PANEL = TENSOR.view(7, 100, 4)
MEAN, STD = ARRAY.mean(0), ARRAY.std(0)
HOLED = FRAME[[*"abcd"]].copy()
HOLED.iloc[411, 2] = np.nan
SOME_LABELS = [None if row == 333 else 1 for row in range(ROWS)]
FLAT = np.where(np.arange(ROWS)[:, None] < 600, 1.0, ARRAY)


def informer(i):
    middle = i + W - 8
    return (
        ARRAY[i : i + W],
        ARRAY[middle : middle + 20],
        TENSOR[i : i + W],
        TENSOR[middle : middle + 20],
    )


def shifted_chunk(i):
    chunk = torch.from_numpy(TOKENS[i : i + W + 1].astype(np.int64))
    return chunk[:-1], chunk[1:]


def frame_window(i):
    window = DATED.iloc[i : i + W]
    features = window.drop(columns=["label", "name"]).to_numpy(dtype="float32")
    return features, window["label"].iloc[-1], window[["d", "a", "b"]].values


def by_pairs(i):
    group, start = PAIRS[i]
    return GROUPS[group][start : start + W], GROUPS[group][start + W, 0], group


def by_names(i):
    name, start = NAMED_PAIRS[i]
    return NAMED[name][:, start : start + W]


def by_search(i):
    group = int(np.searchsorted(ENDS, i, side="right"))
    start = i - (ENDS[group - 1] if group else 0)
    return GROUPS[group][start : start + W]


def by_bisection(i):
    group = bisect.bisect_right(ENDS, i)
    i -= ENDS[group - 1] if group > 0 else 0
    return GROUPS[group][i : i + W], torch.tensor([group])


def by_division(i):
    series, start = divmod(i, 100 - W)
    return PANEL[series, start : start + W], PANEL[series][start + W], series


def checked(i):
    i = i.tolist() if torch.is_tensor(i) else i
    assert isinstance(i, int)
    if i >= COUNT:
        raise IndexError(f"{i} is too far")
    window = ARRAY[i : i + W]
    return torch.from_numpy(window) if isinstance(window, np.ndarray) else window


def padded(i):
    if i < W:
        return torch.cat([torch.zeros(W - i, 4), TENSOR[:i]])
    return TENSOR[i - W : i]


def with_one_odd_item(i):
    window = TENSOR[i : i + W]
    return -window if i == 401 else window


def standardized(i):
    window = TENSOR[i : i + W]
    return (window - window.mean(0)) / window.std(0)


def blanked_at_holes(i):
    window = HOLED.values[i : i + W]
    return np.zeros_like(window) if np.isnan(window).any() else window


def blanked_if_unlabelled(i):
    return TENSOR[i : i + W] * (0 if SOME_LABELS[i] is None else 1)


def edited(i):
    window = TENSOR[i : i + W].clone()
    window[-1, 0] = window[-1, 0].clamp(max=2.5)
    return window


PROVED = {
    "a tensor": lambda i: TENSOR[i : i + W],
    "the next row": lambda i: (TENSOR[i : i + W], TENSOR[i + W]),
    "one column": lambda i: (TENSOR[i : i + W, :-1], TENSOR[i + W, -1].long()),
    "a later window": lambda i: (ARRAY[i : i + W], ARRAY[i + W : i + W + 12, 0]),
    "converted": lambda i: (
        torch.tensor(ARRAY[i : i + W], dtype=torch.float32),
        torch.tensor(LABELS[i + W]),
    ),
    "legacy types": lambda i: (FloatTensor(ARRAY[i : i + W]), torch.LongTensor([LABELS[i + W]])),
    "Python numbers": lambda i: (TENSOR[i : i + W], float(ARRAY[i, 1]), int(LABELS[i + W])),
    "transposed": lambda i: torch.from_numpy(ARRAY[i : i + W]).float().T.unsqueeze(0),
    "permuted": lambda i: TENSOR[None, i : i + W].permute(2, 0, 1).contiguous(),
    "flattened": lambda i: ARRAY[i : i + W].reshape(-1),
    "reversed": lambda i: ARRAY[i : i + W][::-1].copy(),
    "chosen columns": lambda i: ARRAY[i : i + W, [3, 0, 1]],
    "time last": lambda i: TENSOR.T[..., i : i + W],
    "dilated": lambda i: TENSOR[i : i + 2 * W : 2],
    "normalized": lambda i: ((ARRAY[i : i + W] - MEAN) / STD, TENSOR[i + W] / 3),
    "a list": lambda i: (torch.tensor(NUMBERS[i : i + W]), NUMBERS[i + W]),
    "a list of rows": lambda i: (np.array(NESTED[i : i + W]), torch.tensor(NESTED[i + W])),
    "a frame": lambda i: (
        torch.tensor(FRAME[["a", "b"]].iloc[i : i + W].values, dtype=torch.float32),
        FRAME["label"].iloc[i + W],
    ),
    "a frame by labels": lambda i: (
        FRAME.loc[i : i + W - 1, ["a", "c"]].to_numpy(),
        FRAME.at[i + W, "label"],
        FRAME["d"][i + W],
    ),
    "a frame by places": lambda i: (DATED.iloc[i : i + W, :5].values, DATED.iloc[i + W]["label"]),
    "a frame's window": frame_window,
    "columns as attributes": lambda i: (DATED.a.values[i : i + W], DEVICES.iloc[i + W].device),
    "tokens": shifted_chunk,
    "four fields": informer,
    "a dict and the index": lambda i: {"x": TENSOR[i : i + W], "index": i, "weight": 0.5},
    "checks": checked,
    "a stride": (lambda i: TENSOR[4 * i : 4 * i + W], COUNT // 4),
    "starts": (lambda i: TENSOR[int(STARTS[i]) : STARTS[i] + W], len(STARTS)),
    "pairs": (by_pairs, len(PAIRS)),
    "names": (by_names, len(PAIRS)),
    "a search": (by_search, len(PAIRS)),
    "a bisection": (by_bisection, len(PAIRS)),
    "a panel": (by_division, 7 * (100 - W)),
    "a constant stretch": lambda i: FLAT[i : i + W],
}
# The series is kept, and so many items are read for what is not in it.
PARTLY_READ = {
    "padding": (padded, W),
    "one odd item": (with_one_odd_item, 1),
    "a computed label": (lambda i: (TENSOR[i : i + W], LABELS[i : i + W].max()), COUNT),
    "a rise": (lambda i: (ARRAY[i : i + W], 1 if ARRAY[i + W, 0] > ARRAY[i, 0] else 0), COUNT),
    "a text": (lambda i: (TENSOR[i : i + W], f"day {i}"), COUNT),
}
NEAR_MISSES = {
    "standardized by itself": standardized,
    "relative to its first row": lambda i: TENSOR[i : i + W] - TENSOR[i],
    "tapered": lambda i: TENSOR[i : i + W] * torch.linspace(0, 1, W)[:, None],
    "filled within itself": lambda i: HOLED.iloc[i : i + W].ffill().values,
    "blanked at a hole": blanked_at_holes,
    "blanked for one label": blanked_if_unlabelled,
    "edited now and then": edited,
    "centred, and mostly constant": lambda i: FLAT[i : i + W] - FLAT[i : i + W].mean(0),
    "side by side": (lambda i: TENSOR[i * W : (i + 1) * W], ROWS // W),
}


def items_of(case):
    return Items(*case) if isinstance(case, tuple) else Items(case, COUNT)


def table_of(loader):
    return view_of(loader).feed.store.data.storage


def bytes_served(loader):
    return sum(bytes_in(batch) for batch in loader)


def preloaded_alike(dataset):
    plain = DataLoader(dataset, 100, shuffle=True)
    fixed = nbgpu.preload(plain, device="cpu")
    assert_same(epochs(fixed, 1), epochs(plain, 1))
    return fixed


@pytest.fixture
def rows_read(monkeypatch):
    """The rows that filling reads one by one."""
    rows, read_run = [], WindowPlan._read_run

    def counting(self, probe, run):
        rows.extend(self._to_read[run])
        return read_run(self, probe, run)

    monkeypatch.setattr(WindowPlan, "_read_run", counting)
    monkeypatch.setattr("nbgpu._stores.preload.filling.workers_for", lambda *_: 0)
    monkeypatch.setattr("nbgpu._items.reader.REREADS", 16)  # so that the tests must find faults
    return rows


class Forecasts(Dataset):
    def __init__(self, series, window=W):
        self.series, self.window = series, window

    def __len__(self):
        return len(self.series) - self.window

    def __getitem__(self, index):
        return self.series[index : index + self.window], self.series[index + self.window]


@pytest.mark.parametrize("name", PROVED)
def test_windows_are_gathered_from_their_series_without_reading_the_items(name, rows_read):
    fixed = preloaded_alike(items_of(PROVED[name]))
    assert table_of(fixed).nbytes < bytes_served(fixed) / 5
    assert rows_read == []


@pytest.mark.parametrize("name", PARTLY_READ)
def test_only_what_is_not_in_the_series_is_read(name, rows_read):
    make, count = PARTLY_READ[name]
    fixed = preloaded_alike(items_of(make))
    assert table_of(fixed).nbytes < bytes_served(fixed) / 5
    assert len(rows_read) == count


@pytest.mark.parametrize("name", NEAR_MISSES)
@pytest.mark.usefixtures("rows_read")
def test_near_misses_are_kept_item_by_item(name):
    fixed = preloaded_alike(items_of(NEAR_MISSES[name]))
    assert table_of(fixed).nbytes == bytes_served(fixed)


def test_windows_that_grow_short_at_the_end_keep_their_lengths():
    dataset = Items(lambda i: TENSOR[i : i + W], ROWS)
    assert_same(list(nbgpu.preload(dataset, device="cpu").loader(1)), list(DataLoader(dataset)))


@pytest.mark.usefixtures("rows_read")
def test_an_item_with_other_keys_keeps_them():
    def named(i):
        return {"x": TENSOR[i : i + W], "gap" if np.isnan(HOLED.iat[i, 2]) else "y": (i, "day")}

    dataset = Items(named, COUNT)
    fixed = nbgpu.preload(dataset, device="cpu")
    assert_same([fixed[410], fixed[411]], [dataset[410], dataset[411]])


@pytest.mark.parametrize("rare", [False, True])
def test_a_random_step_is_never_frozen(rare):
    def jittered(i):
        window = TENSOR[i : i + W]
        return window + random.random() if i == 401 or not rare else window

    plain = DataLoader(Items(jittered, COUNT), COUNT)
    try:
        first, second = epochs(nbgpu.preload(plain, device="cpu"))
    except nbgpu.NbgpuError as error:
        assert "draws random numbers" in str(error)  # noqa: PT017 (either outcome is right)
    else:
        assert not torch.equal(first[0][401], second[0][401])


def test_fields_share_one_copy_of_a_mapped_file(tmp_path, rows_read):
    np.save(tmp_path / "series.npy", ARRAY)
    fixed = preloaded_alike(Items(_over(np.load(tmp_path / "series.npy", mmap_mode="r")), COUNT))
    assert table_of(fixed).nbytes == (COUNT + W) * 4 * 4
    assert rows_read == []


def _over(mapped):
    return lambda i: tuple(torch.tensor(mapped[n : n + W]).float() for n in (i, i + 1))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda whole: Subset(whole, range(100, 600)),
        lambda whole: Subset(whole, torch.arange(600).flip(0)),
        lambda whole: random_split(whole, [0.8, 0.2])[0],
        lambda whole: ConcatDataset([whole, Forecasts(TENSOR[:90] * 2), whole]),
        lambda whole: ConcatDataset([Subset(whole, range(n, n + 90)) for n in (0, 200, 400)]),
        lambda whole: random_split(whole + Forecasts(TENSOR * 2), [0.7, 0.3])[1],
    ],
)
def test_parts_and_chains_of_windows_are_windows(wrap, rows_read):
    fixed = preloaded_alike(wrap(Forecasts(TENSOR)))
    assert table_of(fixed).nbytes < 2.5 * TENSOR.nbytes
    assert rows_read == []


def test_folds_share_the_series_and_tensors_has_a_row_for_each_item():
    plain = Forecasts(TENSOR)
    whole = nbgpu.preload(plain, device="cpu")
    assert "11 kB" in repr(whole)
    assert_same([*whole.tensors], next(iter(DataLoader(plain, ROWS))))
    assert whole.tensors[0].untyped_storage().nbytes() == TENSOR.nbytes
    assert_same(whole[-1], plain[len(plain) - 1])
    rows = torch.randperm(len(plain))[:500]
    fold, own = (nbgpu.preload(Subset(each, rows), device="cpu") for each in (whole, plain))
    assert table_of(fold.loader()) is table_of(whole.loader())
    expected = next(iter(DataLoader(Subset(plain, rows), ROWS)))
    for subset in fold, own:
        assert_same([*subset.tensors], expected)
        assert_same(next(iter(subset.loader(ROWS))), expected)


def test_editing_a_batch_alters_neither_the_series_nor_later_batches():
    series = TENSOR.clone()
    plain = DataLoader(Forecasts(series), 50)
    fixed = nbgpu.preload(plain, device="cpu")
    for x, _ in fixed:
        x.zero_()
    fixed.dataset[3][0].zero_()
    assert torch.equal(series, TENSOR)
    assert_same(list(fixed), list(plain))


@pytest.mark.parametrize(
    "change",
    [lambda data: data.series[300].fill(7), lambda data: setattr(data, "window", 30)],
)
def test_later_changes_are_followed(change):
    plain = DataLoader(Forecasts(ARRAY.copy()), 50)
    fixed = nbgpu.preload(plain, device="cpu")
    change(plain.dataset)
    with pytest.warns(NbgpuWarning, match="read again"):
        assert_same(list(fixed), list(plain))
    assert table_of(fixed).nbytes == ARRAY.nbytes


def test_a_pickle_holds_the_series_once():
    plain = Subset(Forecasts(TENSOR), range(600, 0, -1))
    fixed, saved = nbgpu.preload(plain, device="cpu"), io.BytesIO()
    torch.save(fixed, saved)
    pickled = pickle.dumps(fixed)
    assert max(len(pickled), saved.tell()) < 3 * TENSOR.nbytes
    saved.seek(0)
    for again in pickle.loads(pickled), torch.load(saved, weights_only=False):
        assert_same(list(again.loader(64)), list(DataLoader(plain, 64)))


def test_release_frees_the_series():
    fixed = nbgpu.preload(Forecasts(TENSOR), device="cpu")
    base = weakref.ref(table_of(fixed.loader()).columns[0].data)
    fixed.release()
    assert base() is None


def test_the_budget_counts_the_series(monkeypatch, capsys):
    plain = DataLoader(Forecasts(TENSOR), 50)
    room = budget.Budget(4 * TENSOR.nbytes, 4 * TENSOR.nbytes)
    for module in ("_stores.budget", "_fixes.speed_up"):
        monkeypatch.setattr(f"nbgpu.{module}.budget_on", lambda _: room)
    assert_same(list(nbgpu.speed_up(plain)), list(plain))
    assert "Preloaded the data: it takes about 11 kB" in capsys.readouterr().out
    with pytest.raises(nbgpu.NbgpuError, match=r"needs 45 kB.*its series alone"):
        nbgpu.preload(Forecasts(TENSOR.repeat(4, 1)), device="cpu")


def test_other_datasets_are_traced_once_at_most(monkeypatch):
    branches = []
    monkeypatch.setattr(tracing, "Branch", lambda n, of=tracing.Branch: branches.append(n) or of(n))
    nbgpu.preload(Items(lambda i: (TENSOR[i], LABELS[i]), ROWS), device="cpu")
    assert branches == []
    nbgpu.preload(Items(lambda i: (TENSOR[i, :3], LABELS[i]), ROWS), device="cpu")
    assert branches == [ROWS]


def test_many_small_groups_are_traced_only_if_their_windows_would_not_fit(monkeypatch):
    groups, branches = [TENSOR[n : n + W + 20].clone() for n in range(60)], []
    dataset = Items(lambda i: groups[i // 20][i % 20 : i % 20 + W], 60 * 20)
    monkeypatch.setattr(tracing, "Branch", lambda n, of=tracing.Branch: branches.append(n) or of(n))
    fixed = preloaded_alike(dataset)
    assert (len(branches), table_of(fixed).nbytes) == (1, bytes_served(fixed))
    monkeypatch.setattr(
        "nbgpu._stores.preload.windows.plan.budget_on", lambda _: budget.Budget(0, 0)
    )
    assert table_of(preloaded_alike(dataset)).nbytes < bytes_served(fixed) / 5


def test_tracing_leaves_no_stand_in_among_the_users_objects():
    seen = []

    def logging(i):
        seen.append(i)
        return TENSOR[i : i + W]

    assert table_of(preloaded_alike(Items(logging, COUNT))).nbytes <= TENSOR.nbytes
    assert {type(each) for each in seen} == {int}
