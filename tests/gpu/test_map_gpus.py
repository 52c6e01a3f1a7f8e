"""Jobs on the cards, started from a real kernel that is using CUDA itself."""

import os
import re

import pytest
import torch

pytest.importorskip("IPython")
pytest.importorskip("ipykernel")

from tests.jobs.helpers import value_of
from tests.kernel import running_kernel

pytestmark = pytest.mark.gpu

CELL = """
import os, time, torch, nbgpu
from pathlib import Path
from torch.utils.data import DataLoader, Dataset

names = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2]
os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names)
device = torch.device("cuda:1")

class Points(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((2,), index / 8)

class Net(torch.nn.Linear):
    pass

model, offset = Net(2, 1).to(device), torch.ones(1, device="cuda:0")
torch.empty(2**28, dtype=torch.uint8, device="cuda:0")  # stays in torch's cache

def fit(model, rate):
    loader = DataLoader(Points(), 4, num_workers=2, collate_fn=lambda rows: torch.stack(rows))
    for batch in loader:
        model.zero_grad()
        model(batch.to(device)).square().mean().backward()
        for weight in model.parameters():
            weight.data -= rate.to(device) * weight.grad
    return model

def train(item):
    number, rate, awaited = item
    Path(f"started-{number}").touch()
    while not Path(f"started-{awaited}").exists():
        time.sleep(0.05)
    print("training", number)
    facts = {
        "card": os.environ["CUDA_VISIBLE_DEVICES"],
        "cards": torch.cuda.device_count(),
        "devices": set(map(str, (device, model.weight.device, offset.device, rate.device))),
        "memory": torch.cuda.memory_allocated(),
        "threads": torch.get_num_threads(),
        "draws": (torch.rand(1, device="cuda").item(), torch.rand(1).item(), hash("label")),
    }
    torch.left_behind = torch.empty(2**24, dtype=torch.uint8, device="cuda")
    return fit(model, rate), facts

# The first job holds its card until the last has started, which takes a second card.
rates = [torch.tensor(0.1 * (number + 1), device=device) for number in range(4)]
items = list(zip(range(4), rates, [3, 0, 0, 0]))
cached = torch.cuda.memory_reserved(0)
torch.manual_seed(0)
models, facts = zip(*nbgpu.map_gpus(train, items))
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second card")
    with running_kernel(tmp_path_factory.mktemp("notebook")) as kernel:
        kernel.call = kernel.run(CELL)
        kernel.names, kernel.facts = value_of(kernel, "[names, facts]")
        yield kernel


def each(kernel, fact):
    return [facts[fact] for facts in kernel.facts]


def test_four_jobs_share_two_cards_and_a_free_card_takes_the_next(kernel):
    first, second = kernel.names
    assert each(kernel, "card") == [first, second, second, second]
    assert each(kernel, "cards") == [1] * 4
    assert sorted(re.findall(r"\[job (\d)\] training \1", kernel.call.printed)) == list("0123")
    assert max(each(kernel, "threads")) <= max(1, os.cpu_count() // 2)


def test_what_was_on_any_card_arrives_on_the_jobs_own(kernel):
    assert each(kernel, "devices") == [{"cuda:0"}] * 4


def test_results_come_in_order_on_the_cpu_as_the_notebook_would_compute_them(kernel):
    kernel.run(
        "import copy\n"
        "for got, rate in zip(models, rates, strict=True):\n"
        "    assert type(got) is Net\n"
        "    torch.testing.assert_close(got.weight, fit(copy.deepcopy(model), rate).weight.cpu())"
    )


def test_neither_a_job_nor_the_notebooks_cache_takes_memory_from_the_next(kernel):
    assert len(set(each(kernel, "memory"))) == 1
    assert value_of(kernel, "cached - torch.cuda.memory_reserved(0)") >= 2**28


def test_on_one_chosen_card_the_results_are_the_same_and_cuda_1_is_explained(kernel):
    cell = kernel.run(
        "os.environ['CUDA_VISIBLE_DEVICES'] = names[1]\n"
        "torch.manual_seed(0)\n"
        "job = lambda item: train(item) if item else torch.ones(1, device='cuda:1')\n"
        "nbgpu.map_gpus(job, [*items[:2], None])",
        fails=True,
    )
    assert 'Write "cuda" in place of "cuda:1"' in cell.traceback
    facts = value_of(kernel, "[facts for _, facts in nbgpu.map_gpus.finished.values()]")
    assert [fact["card"] for fact in facts] == [kernel.names[1]] * 2
    assert [fact["draws"] for fact in facts] == each(kernel, "draws")[:2]
    assert len({draws[0] for draws in each(kernel, "draws")}) == 4
