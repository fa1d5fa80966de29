"""Hugging Face's models through the estimator, and its Trainer on Roundel's backend."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import roundel
from support import forked_workers
from support.estimators import assert_same_weights
from support.plain_loop import in_order, train_plainly

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    " ".join(["a good", "very dull", "long"][(i + j) % 3] for j in range(1 + i * 7 % 5)) for i in range(8)
]
TOKENS = [list(range(1 + i % 3, 2 + i % 3 + (i * i) % 7)) for i in range(16)]


@pytest.fixture(autouse=True)
def quick_workers(monkeypatch):
    forked_workers.use(monkeypatch, forked_workers.TRANSFORMERS)


def language_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    )


def padded(lists):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def test_a_pretrained_classifier_equals_a_plain_loop_and_predicts_from_text():
    def tokenize(batch):
        return tokenizer(batch["text"], padding=True, return_tensors="pt")

    tokenizer, df = (
        transformers.AutoTokenizer.from_pretrained(NAME),
        pd.DataFrame({"text": TEXTS, "y": [0, 1] * 4}),
    )
    options = {"num_hidden_layers": 2, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    net = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, **options)
    fitted = roundel.TorchEstimator(
        **in_order(net, loss="model", feature_cols=["text"], preprocess=tokenize)
    ).fit(df)
    y = torch.tensor(df["y"])
    train_plainly(net, 8, lambda ids: net(**tokenize({"text": [TEXTS[i] for i in ids]}), labels=y[ids]).loss)
    assert_same_weights(fitted.getModel(), net, atol=1e-5, rtol=1e-4)
    expected = net(**tokenize({"text": TEXTS})).logits.detach()
    np.testing.assert_allclose(np.stack(fitted.transform(df[["text"]])["y__output"]), expected, atol=1e-4)
    by_hand = roundel.TorchModel(
        model=net, preprocess=tokenize, feature_columns=["text"], label_columns=["y"]
    )
    np.testing.assert_allclose(np.stack(by_hand.transform(df)["y__output"]), expected, atol=1e-4)


@pytest.mark.parametrize("from_function", [True, False])
def test_a_language_models_loss_is_weighted_by_the_tokens_that_count(from_function):
    def tokenize(batch):
        return padded([list(map(int, text.split())) for text in batch["text"]])

    net, df = (
        language_model(),
        pd.DataFrame({"text": [" ".join(map(str, own)) for own in TOKENS], "ids": TOKENS}),
    )
    df["mask"], df["y"] = [[1] * len(own) for own in TOKENS], TOKENS
    given = {"feature_cols": {"input_ids": "ids", "attention_mask": "mask"}, "input_dtypes": ["int64"] * 2}
    if from_function:
        given = {"feature_cols": ["text"], "label_cols": None, "preprocess": tokenize}
    fitted = roundel.TorchEstimator(**in_order(net, loss="model", **given)).fit(df)
    train_plainly(net, 16, lambda ids: net(**padded([TOKENS[i] for i in ids])).loss)
    assert_same_weights(fitted.getModel(), net)
    assert fitted.evaluate(df, num_proc=3)["loss"] == pytest.approx(
        net(**padded(TOKENS)).loss.item(), rel=1e-5
    )
    for own, logits in zip(TOKENS, fitted.transform(df).iloc[:, -1], strict=True):
        np.testing.assert_allclose(logits, net(torch.tensor([own])).logits.detach().flatten(), atol=1e-5)


def test_one_ragged_column_is_input_and_label_and_accumulated_batches_count_by_their_tokens():
    net, given = (
        language_model(),
        {"feature_cols": {"input_ids": "y"}, "input_dtypes": ["int64"], "loss": "model"},
    )
    estimator = roundel.TorchEstimator(**in_order(net, **given, batch_size=2, backward_passes_per_step=2))
    fitted = estimator.fit(pd.DataFrame({"y": TOKENS}))
    train_plainly(net, 16, lambda ids: net(**padded([TOKENS[i] for i in ids])).loss)
    assert_same_weights(fitted.getModel(), net)


def test_virtual_workers_count_by_their_tokens():
    net, given = (
        language_model(),
        {"feature_cols": {"input_ids": "y"}, "input_dtypes": ["int64"], "loss": "model"},
    )
    given |= {"virtual_workers": 4, "shuffle": True, "batch_size": 4, "epochs": 1, "scale_lr": False}
    estimator = roundel.TorchEstimator(
        **in_order(net, **given) | {"optimizer": torch.optim.SGD(net.parameters(), 0.1)}
    )
    fitted = estimator.fit(pd.DataFrame({"y": TOKENS}))
    net(**padded(TOKENS)).loss.backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    assert_same_weights(fitted.getModel(), net)


def test_trainer_on_roundel_equals_trainer_on_gloo(tmp_path):
    def train(shard, backend):
        torch.distributed.init_process_group(backend)
        options = {"per_device_train_batch_size": 2, "learning_rate": 0.01, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **options)
        trainer = transformers.Trainer(
            language_model(), arguments, data_collator=padded, train_dataset=TOKENS
        )
        trainer.args.remove_unused_columns = False
        trainer.train()
        assert trainer.model_wrapped.process_group.name() == backend
        return trainer.model

    ours, gloos = (
        roundel.run_on_dataframe(train, {"id": [1, 2]}, (backend,), num_proc=2)
        for backend in ("roundel", "gloo")
    )
    for model in ours:
        assert_same_weights(model, gloos[0], atol=0, rtol=0)
    assert not torch.equal(ours[0].lm_head.weight, language_model().lm_head.weight)


def test_a_reused_worker_forgets_which_rank_trainer_had():
    from accelerate import PartialState

    from roundel._job.reused_process import torch_group_ended

    with torch_group_ended():
        PartialState(cpu=True)
    assert not PartialState._shared_state
