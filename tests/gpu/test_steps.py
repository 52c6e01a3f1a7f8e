import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import nbgpu
from nbgpu._batches import same
from tests.steps.helpers import data, net

pytestmark = pytest.mark.gpu


def test_a_real_out_of_memory_is_survived_and_its_memory_comes_back():
    class Hungry(nn.Linear):
        def forward(self, x):
            torch.empty(len(x), free // 20, dtype=torch.uint8, device="cuda")
            return super().forward(x)

    model, loader = Hungry(4, 3).cuda(), DataLoader(data(), 8)
    nn.Linear.forward(model, torch.ones(2, 4).cuda()).sum().backward()  # cuBLAS keeps a workspace
    torch.cuda.empty_cache()
    free, held = torch.cuda.mem_get_info()[0], torch.cuda.memory_allocated()
    before = copy.deepcopy(model).cpu().state_dict(), torch.cuda.get_rng_state()
    found = nbgpu.find_batch_size(model, loader, cross_entropy)
    assert found.trials[-1] == (32, None, None)
    assert found.batch_size <= 16
    assert found.trials[0].memory >= 2 * (free // 20)
    assert same((model.state_dict(), torch.cuda.get_rng_state()), before)
    assert torch.cuda.memory_reserved() < held + 500e6


def test_models_spread_over_the_cards_end_as_they_do_alone():
    def contender(number):
        torch.manual_seed(number)
        device = torch.device("cuda", number % torch.cuda.device_count())
        model = net(width=8 << number).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(batch):
            x, y = (part.to(device) for part in batch)
            loss = cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss

        return model, step

    loader = DataLoader(data(), 16, shuffle=True)
    models, steps = zip(*map(contender, range(4)), strict=True)
    torch.manual_seed(9)
    nbgpu.train_together(dict(enumerate(steps)), loader, epochs=2)
    for number, model in enumerate(models):
        alone, step = contender(number)
        torch.manual_seed(9)
        for _ in range(2):
            for batch in loader:
                step(batch)
        assert same(model.state_dict(), alone.state_dict())
