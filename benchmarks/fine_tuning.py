"""Time an epoch of fine-tuning MiniLM on a text column, beside `transformers.Trainer` with DDP on Gloo."""

import functools
import os
import tempfile
import time
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import roundel
from harness import RANKS
from harness.program import confine, flags
from harness.tables import Target, judged, print_table, spread
from harness.turns import medians, take_turns

# A confined program has a home of its own.
_CACHE = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
os.environ.setdefault("HF_HOME", os.path.join(_CACHE, "huggingface"))
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TARGET = Target("at least", 1.15)
BATCH, RATE = 8, 5e-5  # the Trainer's defaults
FILLERS = ["the", "film", "story", "was", "quite", "and", "its", "music", "seemed", "very", "long", "scene"]


def make_rows(count: int) -> pa.Table:
    """Sentences of 8 to 32 words, of which the first gives the label away."""
    random = np.random.default_rng(0)
    labels = random.integers(2, size=count)
    texts = [
        " ".join([["awful", "superb"][label], *random.choice(FILLERS, random.integers(7, 32))])
        for label in labels
    ]
    return pa.table({"text": texts, "label": labels})


def make_model() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)


def make_tokenizer() -> Any:
    import transformers

    return functools.partial(
        transformers.AutoTokenizer.from_pretrained(NAME), padding=True, return_tensors="pt"
    )


def with_estimator(rows: pa.Table) -> float:
    tokenize, ends = make_tokenizer(), list[float]()
    fitted = roundel.TorchEstimator(
        model=make_model,
        optimizer=lambda net: torch.optim.AdamW(net.parameters(), RATE, weight_decay=0, fused=True),
        scale_lr=False,
        clip_grad_norm=1.0,
        loss="model",
        feature_cols=["text"],
        label_cols=["label"],
        preprocess=lambda batch: tokenize(batch["text"]),
        batch_size=BATCH,
        epochs=2,
        num_proc=RANKS,
        on_epoch_end=lambda _: ends.append(time.perf_counter()),
        verbose=0,
    ).fit(rows)
    first, second = (entry["train"]["loss"] for entry in fitted.getHistory())
    assert second < first, "the estimator did not learn"
    return ends[1] - ends[0]


def on_trainers_rank(rows: list[dict[str, Any]]) -> float:
    import transformers

    tokenize, ends = make_tokenizer(), list[float]()

    class Clock(transformers.TrainerCallback):
        def on_epoch_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    def collate(batch: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            **tokenize([row["text"] for row in batch]),
            "labels": torch.tensor([row["label"] for row in batch]),
        }

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "epoch", "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
            ddp_broadcast_buffers=False,
            remove_unused_columns=False,
            per_device_train_batch_size=BATCH,
            num_train_epochs=2,
            optim="adamw_torch_fused",
            learning_rate=RATE,
            lr_scheduler_type="constant",
            **quiet,
        )
        trainer = transformers.Trainer(make_model(), arguments, collate, rows, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    first, second = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    assert arguments.world_size == RANKS and second < first, "the Trainer did not learn on all ranks"
    return ends[1] - ends[0]


def with_trainer(rows: pa.Table) -> float:
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    return max(roundel.run(on_trainers_rank, (rows.to_pylist(),), num_proc=RANKS, env=env))


def main() -> None:
    options = flags(__doc__, turns=(3, 1), steps=(24, 4)).parse_args()
    confine()
    rows = make_rows(RANKS * BATCH * options.steps)
    times = take_turns(
        {"ours": lambda: with_estimator(rows), "theirs": lambda: with_trainer(rows)}, options.turns
    )
    ours, theirs = medians(times).values()
    print_table(
        ["`TorchEstimator`, s", "`Trainer`, s", "Speed-up", "Target"],
        [[*map(spread, times.values()), *judged(theirs, ours, TARGET)]],
        f"The second epoch of {options.steps} steps. The median and range of {options.turns} turns.",
    )


if __name__ == "__main__":
    main()
