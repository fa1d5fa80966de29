"""Fine-tunes a Hugging Face classifier on a column of text, and predicts from text."""

import itertools

import pandas as pd
import torch
import transformers

import roundel

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = {"awful": 0, "dull": 0, "a mess": 0, "too long": 0, "superb": 1, "moving": 1, "a joy": 1, "clever": 1}
pairs = itertools.product(["The film", "Its ending", "The plot", "This book", "The acting", "It"], WORDS)
df = pd.DataFrame([{"text": f"{thing} was {word}.", "label": WORDS[word]} for thing, word in pairs])
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)

model = roundel.TorchEstimator(
    model=lambda: transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2),
    optimizer=lambda net: torch.optim.AdamW(net.parameters(), lr=1e-4),
    lr_scheduler=lambda optimizer: transformers.get_linear_schedule_with_warmup(optimizer, 2, 12),
    lr_scheduler_interval="step",
    clip_grad_norm=1.0,
    loss="model",
    feature_cols=["text"],
    label_cols=["label"],
    preprocess=lambda batch: tokenizer(batch["text"], padding=True, return_tensors="pt"),
    postprocess=lambda output: {"liked": output.logits.argmax(1)},
    batch_size=8,
    epochs=4,
    random_seed=0,
    num_proc=2,
).fit(df)
predicted = model.transform(pd.DataFrame({"text": ["The music was wonderful.", "The sequel was terrible."]}))
print("Liked:", predicted["liked"].tolist())
