# A spectrogram of a random clip of each recording. The training cell builds its own loaders.

# %%
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile as sf
import torch
import torch.nn as nn
import torchaudio
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm


class CFG:
    data_dir = Path("../input/bird-calls")
    seed = 7
    sr = 32_000
    duration = 1
    n_mels = 32
    epochs = 5
    batch_size = 8
    lr = 1e-2
    device = "cuda" if torch.cuda.is_available() else "cpu"


# %%
meta = pd.read_csv(CFG.data_dir / "train.csv")
label2id = {name: i for i, name in enumerate(sorted(meta.primary_label.unique()))}
meta["target"] = meta.primary_label.map(label2id)
valid_meta = meta.groupby("target").sample(frac=0.2, random_state=CFG.seed)
train_meta = meta.drop(valid_meta.index)


# %%
class BirdDataset(Dataset):
    def __init__(self, df, mode="train"):
        self.df = df
        self.mode = mode
        self.mel = torchaudio.transforms.MelSpectrogram(CFG.sr, n_fft=1024, n_mels=CFG.n_mels)

    def __len__(self):
        return len(self.df)

    def __getitem__(self, idx):
        row = self.df.iloc[idx]
        audio, sr = sf.read(CFG.data_dir / "train_audio" / row["filename"], dtype="float32")
        length = sr * CFG.duration
        start = np.random.randint(len(audio) - length) if self.mode == "train" else 0
        spec = self.mel(torch.from_numpy(audio[start : start + length]))
        return torch.log(spec + 1e-6).unsqueeze(0), row["target"]


class BirdModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm2d(1)
        self.conv = nn.Conv2d(1, 16, (CFG.n_mels, 3))
        self.head = nn.Linear(16, len(label2id))

    def forward(self, x):
        return self.head(self.conv(self.bn(x)).relu().mean((2, 3)))


# %%
np.random.seed(CFG.seed)
torch.manual_seed(CFG.seed)
train_dl = DataLoader(BirdDataset(train_meta), batch_size=CFG.batch_size, shuffle=True)
valid_dl = DataLoader(BirdDataset(valid_meta, "valid"), batch_size=CFG.batch_size)

model = BirdModel().to(CFG.device)
optimizer = torch.optim.Adam(model.parameters(), lr=CFG.lr)
criterion = nn.CrossEntropyLoss()

history = []
for epoch in range(CFG.epochs):
    model.train()
    losses = []
    for spec, target in tqdm(train_dl, desc=f"train {epoch}"):
        loss = criterion(model(spec.to(CFG.device)), target.to(CFG.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    model.eval()
    val_losses = []
    with torch.no_grad():
        for spec, target in tqdm(valid_dl, desc=f"valid {epoch}"):
            val_losses.append(criterion(model(spec.to(CFG.device)), target.to(CFG.device)).item())
    history.append([np.mean(losses), np.mean(val_losses)])
