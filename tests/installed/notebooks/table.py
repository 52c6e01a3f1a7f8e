# Rows of a DataFrame, looked up one at a time. The loaders are variables of an earlier cell.

# %%
import pandas as pd
import torch
import torch.nn as nn
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm


class CFG:
    seed = 0
    epochs = 5
    batch_size = 128
    lr = 3e-3
    target = "Exited"


device = "cuda" if torch.cuda.is_available() else "cpu"

# %%
df = pd.read_csv("../input/bank-churn/train.csv").drop(columns="id")
df = pd.get_dummies(df.fillna(df.median(numeric_only=True)), columns=["Geography"], dtype=float)
FEATURES = [c for c in df.columns if c != CFG.target]
df[FEATURES] = StandardScaler().fit_transform(df[FEATURES])
train_df, valid_df = train_test_split(df, test_size=0.2, random_state=CFG.seed)


# %%
class ChurnDataset(Dataset):
    def __init__(self, df):
        self.df = df

    def __len__(self):
        return len(self.df)

    def __getitem__(self, idx):
        x = self.df.iloc[idx][FEATURES].values
        y = self.df[CFG.target].values[idx]
        return {"x": torch.tensor(x, dtype=torch.float), "y": torch.tensor(y, dtype=torch.float)}


train_loader = DataLoader(ChurnDataset(train_df), batch_size=CFG.batch_size, shuffle=True)
valid_loader = DataLoader(ChurnDataset(valid_df), batch_size=CFG.batch_size, shuffle=False)

# %%
torch.manual_seed(CFG.seed)
model = nn.Sequential(
    nn.Linear(len(FEATURES), 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 1)
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=CFG.lr)
criterion = nn.BCEWithLogitsLoss()

history = []
for epoch in range(CFG.epochs):
    model.train()
    train_loss = 0
    pbar = tqdm(train_loader, desc=f"Epoch {epoch + 1}")
    for batch in pbar:
        optimizer.zero_grad()
        loss = criterion(model(batch["x"].to(device)).squeeze(1), batch["y"].to(device))
        loss.backward()
        optimizer.step()
        train_loss += loss.item()
        pbar.set_postfix(loss=loss.item())

    model.eval()
    valid_loss = 0
    with torch.no_grad():
        for batch in valid_loader:
            logits = model(batch["x"].to(device)).squeeze(1)
            valid_loss += criterion(logits, batch["y"].to(device)).item()
    history.append([train_loss / len(train_loader), valid_loss / len(valid_loader)])
