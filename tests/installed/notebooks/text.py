# Short texts, tokenized one at a time and padded to a fixed length, for a small BERT.

# %%
import numpy as np
import pandas as pd
import torch
import torch.nn as nn
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoModel, AutoTokenizer, set_seed


class CFG:
    model = "../input/tweets/tiny-bert"
    seed = 2026
    max_len = 256
    epochs = 2
    batch_size = 8
    lr = 2e-3
    max_grad_norm = 1.0


device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
tokenizer = AutoTokenizer.from_pretrained(CFG.model)

# %%
df = pd.read_csv("../input/tweets/train.csv")
train_df = df.sample(frac=0.8, random_state=CFG.seed)
valid_df = df.drop(train_df.index)


# %%
class TweetDataset(Dataset):
    def __init__(self, df):
        self.texts = df["text"].values
        self.targets = df["target"].values

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, item):
        inputs = tokenizer(
            self.texts[item], max_length=CFG.max_len, padding="max_length", truncation=True
        )
        return {
            "input_ids": torch.tensor(inputs["input_ids"], dtype=torch.long),
            "attention_mask": torch.tensor(inputs["attention_mask"], dtype=torch.long),
            "target": torch.tensor(self.targets[item], dtype=torch.long),
        }


class CustomModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = AutoConfig.from_pretrained(CFG.model)
        self.config.update({"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
        self.model = AutoModel.from_config(self.config)
        self.fc = nn.Linear(self.config.hidden_size, 2)

    def forward(self, input_ids, attention_mask):
        outputs = self.model(input_ids=input_ids, attention_mask=attention_mask)
        return self.fc(outputs.last_hidden_state[:, 0])


# %%
train_loader = DataLoader(TweetDataset(train_df), batch_size=CFG.batch_size, shuffle=True)
valid_loader = DataLoader(TweetDataset(valid_df), batch_size=CFG.batch_size * 2)


# %%
def run_epoch(model, loader, optimizer=None):
    model.train(optimizer is not None)
    losses = []
    for data in tqdm(loader, leave=False):
        data = {k: v.to(device) for k, v in data.items()}
        with torch.set_grad_enabled(optimizer is not None):
            logits = model(data["input_ids"], data["attention_mask"])
            loss = nn.CrossEntropyLoss()(logits, data["target"])
        if optimizer:
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), CFG.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return np.mean(losses)


# %%
set_seed(CFG.seed)
model = CustomModel().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=CFG.lr)
history = []
for epoch in range(CFG.epochs):
    history.append([run_epoch(model, train_loader, optimizer), run_epoch(model, valid_loader)])
    print(epoch, history[-1])
