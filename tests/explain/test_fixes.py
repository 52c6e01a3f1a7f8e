"""A verdict's code runs as written."""

import numpy as np
import pytest
from PIL import Image

from nbgpu._record.recording import Excerpt
from nbgpu._user_code.edits import cache_the_read
from tests.kernel import kernel_with_nbgpu

DATASET = """\
import os, time, numpy as np, pandas as pd, torch
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset

# With no source it passes for a library's reader, whose time goes to the line that calls it.
exec('''def slow_open(path):
    with open("opened", "a") as log:
        print(path, file=log)
    time.sleep(0.01)
    return Image.open(path)''')

class Leaves(Dataset):
    def __init__(self, df):
        self.df = df
    def __len__(self):
        return len(self.df)
    def __getitem__(self, i):
        image = OPEN(self.df.path.iloc[i]).convert("RGB")
        x = torch.from_numpy(np.array(image)).float()
        return x.flip(0) if torch.rand(1) < 0.5 else x, i

df = pd.DataFrame({"path": [f"{n}.png" for n in range(60)]})"""
FOLDS = """\
def run_fold(fold):
    train_df = df[df.index % 3 != fold]
    train_dl = DataLoader(
        Leaves(train_df), 4, shuffle=True, num_workers=WORKERS
    )
    return [sorted(i for _, ids in train_dl for i in ids.tolist()) for epoch in range(2)]"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds")
    for number in range(60):
        Image.fromarray(np.full((8, 8), number, np.uint8)).save(folder / f"{number}.png")
    with kernel_with_nbgpu(folder) as kernel:
        yield kernel


@pytest.mark.parametrize("workers", [0, 2])
def test_the_fold_function_is_edited_and_files_are_read_once_for_all_folds(kernel, workers):
    kernel.run(DATASET.replace("OPEN", "slow_open"))
    kernel.run(FOLDS.replace("WORKERS", str(workers)))
    verdict = kernel.run("%%gpu\nbefore = [run_fold(fold) for fold in range(3)]").text
    assert "train_dl = nbgpu.preload(train_dl)" in verdict
    assert "def __len__" not in verdict  # of the edited class, only what is new
    cell = kernel.run("%gpu fix").next_input
    assert "    )\n    train_dl = nbgpu.preload(train_dl)\n    return" in cell
    kernel.run("os.remove('opened')")
    kernel.run(cell)
    assert kernel.run("before == [run_fold(fold) for fold in range(3)]").value == "True"
    opened = eval(kernel.run("open('opened').read().split()").value)
    assert len(set(opened)) == 60
    assert len(opened) < 60 + 20  # a few are read twice, to check that they are not random


def test_loaders_in_a_dict_are_named_and_fixed_together(kernel):
    kernel.run(DATASET.replace("OPEN", "slow_open"))
    kernel.run("loaders = {part: DataLoader(Leaves(df), 4) for part in ('train', 'val')}")
    kernel.run("%%gpu\nfor part in loaders:\n    list(loaders[part])")
    fix = kernel.run("%gpu fix").next_input
    assert sorted(fix.splitlines()) == [
        f"loaders[{part!r}] = nbgpu.preload(loaders[{part!r}])" for part in ("train", "val")
    ]


@pytest.mark.parametrize(
    ("line", "reader", "call"),
    [
        (
            'x = Image.open(self.paths[i]).convert("L")',
            'Image.open(path).convert("L")',
            "self.paths[i]",
        ),
        ("x = cv2.cvtColor(cv2.imread(f'{i}.jpg'), 4)", "cv2.imread(path)", "f'{i}.jpg'"),
        ("x, _ = librosa.load(i, sr=self.sr)", "librosa.load(path, sr=option1)", "i, self.sr"),
        ("x = Image.open(i).resize(self.size)", "Image.open(path)", "i"),
        ("x = open(i).read()", None, None),
        ("x = self.reader.load(i)", None, None),
    ],
)
def test_the_read_is_moved_into_a_cached_function(line, reader, call):
    source = f"class Data:\n    def __getitem__(self, i):\n        {line}\n        return x"
    edit = cache_the_read(Excerpt(source, 10), 12)
    if reader is None:
        assert edit is None
    else:
        assert f"    return {reader}\n" in edit.new
        assert f"read_once({call})" in edit.new.partition("class Data")[2]
        compile(edit.new, "fix", "exec")
