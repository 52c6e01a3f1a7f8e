"""The demo's training script, as a user would write it. It runs from a copy beside the data."""

from collections.abc import Iterable
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import to_tensor

import nbgpu
from nbgpu._machine.devices import resolve_device

SAMPLES = 80_000  # to train on, over all epochs


class Digits(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, split: str) -> None:
        self.paths = sorted(Path().glob(f"{split}/*/*.png"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(self.paths[index]).convert("L")
        return to_tensor(image), int(self.paths[index].parent.name)


def fit(name: str, batches: Iterable[list[torch.Tensor]], device: torch.device) -> float:
    """Trains a fresh network under a watch, and gives its accuracy on the held-out digits."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.LazyLinear(30), nn.ReLU(), nn.Linear(30, 10)).to(device)
    images, labels = next(iter(DataLoader(Digits("valid"), 10_000)))
    model(images.to(device))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with nbgpu.watch(name, show=False) as run:
        for _ in range(SAMPLES // len(Digits("train"))):
            for x, y in batches:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
                optimizer.step()
    print(f"{run}\n", flush=True)
    return float((model(images.to(device)).argmax(1).cpu() == labels).float().mean())


if __name__ == "__main__":
    device = resolve_device(None)
    loader = DataLoader(Digits("train"), batch_size=64, shuffle=True)
    before = fit("before", loader, device)
    after = fit("after", nbgpu.preload(loader), device)
