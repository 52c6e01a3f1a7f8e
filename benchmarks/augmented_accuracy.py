"""Whether training on batched augmentation reaches the accuracy of the user's own.

A small CNN on 6,000 of Fashion-MNIST's images, with the same seeds for both.
"""

import statistics

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms as T

import nbgpu
from benchmarks.common import FASHION_MNIST, Targets
from benchmarks.rivals import Items

IMAGES, EPOCHS, SEEDS = 6000, 4, 15
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = [
    T.RandomResizedCrop(28, scale=(0.6, 1)),
    T.RandomHorizontalFlip(),
    T.ColorJitter(0.3, 0.3),
    T.RandAugment(),
    T.ToTensor(),
    T.RandomErasing(0.25),
]


class Fashion(Items):
    def __getitem__(self, index):
        pixels, label = self.read[index]
        return self.transform(Image.fromarray(pixels)), label


def accuracy(loader, valid, seed):
    torch.manual_seed(seed)
    blocks = [
        layer
        for inputs, outputs in ((1, 16), (16, 32))
        for layer in (nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32 * 49, 10)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)).backward()
            optimizer.step()
            schedule.step()
    x, y = (tensor.to(DEVICE) for tensor in valid)
    with torch.no_grad():
        return 100 * (model.eval()(x / 255).argmax(1) == y).float().mean().item()


if __name__ == "__main__":
    data = nbgpu.load(FASHION_MNIST, device="cpu")
    x, y = (tensor[:IMAGES] for tensor in data.train.tensors)
    pairs = [*zip(x[:, 0].numpy(), y.tolist(), strict=True)]
    own = DataLoader(Fashion(pairs, T.Compose(STEPS), IMAGES), 64, shuffle=True)
    with Targets() as targets:
        means = []
        for name, loader in {"own": own, "batched": nbgpu.preload(own, batch_augment=True)}.items():
            scores = [accuracy(loader, data.valid.tensors, seed) for seed in range(SEEDS)]
            means.append(statistics.mean(scores))
            print(f"       {name}: {means[-1]:.2f}%, deviation {statistics.stdev(scores):.2f}")
        targets.check("points between the mean accuracies", abs(means[0] - means[1]), at_most=0.7)
