"""Made-up data for the notebooks, in Kaggle's layouts. Each label can be learned."""

import json

import numpy as np
import pandas as pd
from PIL import Image


def images(inputs):
    folder, random = inputs / "leaf-disease", np.random.default_rng(0)
    (folder / "train_images").mkdir(parents=True)
    table = pd.DataFrame({"image_id": f"{n}.jpg", "label": n % 3} for n in range(128))
    grain = random.integers(0, 128, (600, 800, 3), np.uint8)
    for name, label in table.itertuples(index=False):
        colour = random.integers(0, 64, 3) + 48 * np.eye(3)[label]
        photo = Image.fromarray(grain + colour.astype(np.uint8))
        photo.save(folder / "train_images" / name, quality=95)
    table.to_csv(folder / "train.csv", index=False)


def table(inputs):
    folder, random, rows = inputs / "bank-churn", np.random.default_rng(0), 1500
    folder.mkdir(parents=True)
    table = pd.DataFrame(random.normal(size=(rows, 20))).add_prefix("feature_")
    table["Geography"] = random.choice(["France", "Germany", "Spain"], rows)
    table["Exited"] = (table.feature_0 + table.feature_1 > random.normal(size=rows)).astype(int)
    table.loc[::17, "feature_2"] = np.nan
    table.to_csv(folder / "train.csv", index_label="id")


def text(inputs):
    folder, random = inputs / "tweets", np.random.default_rng(0)
    (model := folder / "tiny-bert").mkdir(parents=True)
    topics = ["fire", "flood", "storm", "rescue", "the"], ["cake", "music", "beach", "game", "the"]
    pd.DataFrame(
        {"text": " ".join(random.choice(topics[n % 2], random.integers(4, 24))), "target": n % 2}
        for n in range(120)
    ).to_csv(folder / "train.csv", index_label="id")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *np.unique(topics)]
    (model / "vocab.txt").write_text("\n".join(words))
    config = {
        "model_type": "bert",
        "vocab_size": len(words),
        "hidden_size": 64,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
    }
    (model / "config.json").write_text(json.dumps(config))


def audio(inputs):
    import soundfile

    folder, random, rate = inputs / "bird-calls", np.random.default_rng(0), 32_000
    time, rows = np.arange(8 * rate) / rate, []
    for bird, pitch in {"owl": 500, "robin": 2500, "wren": 6000}.items():
        (folder / "train_audio" / bird).mkdir(parents=True)
        for n in range(15):
            call = np.sin(2 * np.pi * pitch * time * (1 + random.uniform(0, 0.05) * time))
            wave = 0.3 * call + random.normal(0, 0.05, len(time))
            rows.append({"primary_label": bird, "filename": f"{bird}/XC{n}.ogg"})
            soundfile.write(folder / "train_audio" / rows[-1]["filename"], wave, rate)
    pd.DataFrame(rows).to_csv(folder / "train.csv", index=False)
