"""Trains on PNG files in a binary column. Decoding and augmenting run on threads, ahead of the model."""

import io

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.datasets import load_digits

import roundel


def encode(pixels: np.ndarray) -> bytes:
    Image.fromarray((pixels * 15).astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def decode(batch: dict) -> dict:
    images = [np.asarray(Image.open(io.BytesIO(png)), np.float32) for png in batch["png"]]
    return {"image": np.stack(images)[:, None] / 255}


def add_noise(batch: dict, rng: np.random.Generator) -> dict:
    return batch | {"image": batch["image"] + rng.normal(0, 0.1, batch["image"].shape)}


digits = load_digits()
df = pd.DataFrame({"png": map(encode, digits.images), "digit": digits.target}).sample(frac=1, random_state=0)
layers = [torch.nn.Conv2d(1, 16, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(576, 10)]
net = torch.nn.Sequential(*layers)
model = roundel.TorchEstimator(
    model=net, optimizer=torch.optim.Adam(net.parameters(), lr=0.005), loss=torch.nn.CrossEntropyLoss(),
    feature_cols=["png"], label_cols=["digit"], validation=0.1, epochs=5, num_proc=2,
    preprocess=decode, augment=add_noise, postprocess=lambda logits: {"guess": logits.argmax(1)},
).fit(df[:1500])  # fmt: skip
predicted = model.transform(df[1500:][["png"]])
print(f"Accuracy: {(predicted['guess'] == df['digit'][1500:]).mean():.3f}")
