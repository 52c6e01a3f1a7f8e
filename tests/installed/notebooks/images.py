# Photos with augmentation. A function builds each fold's loaders, and they have workers.

# %%
import os
import random

import numpy as np
import pandas as pd
import torch
import torch.nn as nn
from PIL import Image
from sklearn.model_selection import StratifiedKFold
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from tqdm import tqdm  # with its widget, workers inherit old iterators, and can crash


class CFG:
    root = "../input/leaf-disease"
    seed = 42
    size = 48
    n_fold = 4
    epochs = 4
    batch_size = 16
    num_workers = 2
    lr = 1e-2
    num_classes = 3
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def seed_everything(seed):
    random.seed(seed)
    os.environ["PYTHONHASHSEED"] = str(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic = True


# %%
train = pd.read_csv(f"{CFG.root}/train.csv")
skf = StratifiedKFold(CFG.n_fold, shuffle=True, random_state=CFG.seed)
for n, (_, val_idx) in enumerate(skf.split(train, train.label)):
    train.loc[val_idx, "fold"] = n
train.head()


# %%
def get_transforms(data):
    augment = [transforms.RandomHorizontalFlip(), transforms.RandomVerticalFlip()]
    return transforms.Compose(
        [
            transforms.Resize((CFG.size, CFG.size)),
            *(augment if data == "train" else []),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )


class LeafDataset(Dataset):
    def __init__(self, df, transform=None):
        self.df = df.reset_index(drop=True)
        self.transform = transform

    def __len__(self):
        return len(self.df)

    def __getitem__(self, idx):
        row = self.df.iloc[idx]
        image = Image.open(f"{CFG.root}/train_images/{row.image_id}").convert("RGB")
        if self.transform:
            image = self.transform(image)
        return image, torch.tensor(row.label).long()


class LeafModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()
        )
        self.fc = nn.Linear(16, CFG.num_classes)

    def forward(self, x):
        return self.fc(self.features(x).mean((2, 3)))


# %%
def train_fn(loader, model, criterion, optimizer):
    model.train()
    losses = []
    for images, labels in tqdm(loader, total=len(loader)):
        images, labels = images.to(CFG.device), labels.to(CFG.device)
        loss = criterion(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.mean(losses)


def valid_fn(loader, model, criterion):
    model.eval()
    losses = []
    for images, labels in tqdm(loader, total=len(loader)):
        with torch.no_grad():
            losses.append(criterion(model(images.to(CFG.device)), labels.to(CFG.device)).item())
    return np.mean(losses)


# %%
def train_loop(folds, fold):
    train_dataset = LeafDataset(folds[folds.fold != fold], get_transforms("train"))
    valid_dataset = LeafDataset(folds[folds.fold == fold], get_transforms("valid"))
    train_loader = DataLoader(
        train_dataset, CFG.batch_size, shuffle=True, num_workers=CFG.num_workers, drop_last=True
    )
    valid_loader = DataLoader(valid_dataset, CFG.batch_size * 2, num_workers=CFG.num_workers)

    model = LeafModel().to(CFG.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=CFG.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, CFG.epochs)
    criterion = nn.CrossEntropyLoss()

    history = []
    for epoch in range(CFG.epochs):
        avg_loss = train_fn(train_loader, model, criterion, optimizer)
        avg_val_loss = valid_fn(valid_loader, model, criterion)
        scheduler.step()
        print(f"Epoch {epoch + 1} - avg_loss: {avg_loss:.4f}  avg_val_loss: {avg_val_loss:.4f}")
        history.append([avg_loss, avg_val_loss])
    return history


# %%
seed_everything(CFG.seed)
history = train_loop(train, fold=0)
