"""Four models on one stream of batches, against one model in a plain loop.

The job is bound by its loader, which decodes and shrinks a JPEG for each sample.
"""

import io

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

import nbgpu
from benchmarks.common import Targets, side_by_side
from nbgpu._batches import same

RATES = (1e-4, 3e-4, 1e-3, 3e-3)


class Photos(Dataset):
    def __init__(self):
        self.files = []
        for pixels in np.random.default_rng(0).integers(0, 256, (10, 48, 64, 3), np.uint8):
            file = io.BytesIO()
            Image.fromarray(pixels).resize((640, 480)).save(file, "JPEG")
            self.files.append(file.getvalue())

    def __len__(self):
        return 640

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.files[index % 10])).resize((32, 32))
        return torch.from_numpy(np.array(image)).flatten() / 255, index % 10


def contender(rate):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3072, 64), nn.ReLU(), nn.Dropout(0.3), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), rate)

    def step(batch):
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return model, step


def alone(loader, rate):
    model, step = contender(rate)
    for batch in loader:
        step(batch)
    return model.state_dict()


def together(loader):
    models, steps = zip(*map(contender, RATES), strict=True)
    nbgpu.train_together(dict(zip(RATES, steps, strict=True)), loader)
    return [model.state_dict() for model in models]


def main():
    torch.set_num_threads(1)
    loader = DataLoader(Photos(), 64, shuffle=True)
    with Targets() as targets:
        pairs = zip(RATES, together(loader), strict=True)
        equal = sum(same(weights, alone(loader, rate)) for rate, weights in pairs)
        targets.check("models with exactly the weights reached alone", equal, at_least=4)
        times = side_by_side(
            {
                "loading": lambda: list(loader),
                "one": lambda: alone(loader, RATES[0]),
                "four": lambda: together(loader),
            },
            rounds=3,
        )
        print(", ".join(f"{name}: {seconds:.2f} s" for name, seconds in times.items()))
        targets.check("four together, over one alone", times["four"] / times["one"], at_most=1.3)


if __name__ == "__main__":
    main()
