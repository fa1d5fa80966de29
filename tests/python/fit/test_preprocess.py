"""From raw columns to the model's arguments, in fit, evaluate and transform."""

import copy
import json
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import roundel
import roundel.torch as hvd
from roundel import Impute, Standardize, Vocabulary
from roundel._fit.ahead import ahead
from support.estimators import assert_same_weights, make_rows, settings
from support.plain_loop import in_order, train_plainly


class Trips(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.numbers, self.zones = nn.Linear(3, 3), nn.Embedding(3, 3)

    def forward(self, zone, dense):
        return self.numbers(dense) + self.zones(zone)


def trips():
    rng = np.random.default_rng(0)
    df = pd.DataFrame(
        {"miles": rng.gamma(2, 1000, 24), "zone": ["b", "a", "b", "a", "b", "c", None, "d"] * 3}
    )
    df["riders"], df["start"] = [1, 2, None] * 8, pd.date_range("2026", periods=24, freq="37min", unit="ns")
    return df.assign(kind=rng.integers(0, 3, 24))


@pytest.mark.newest
def test_a_raw_table_equals_a_plain_loop_on_scikit_learns_columns(tmp_path):
    import torchmetrics
    from sklearn.metrics import roc_auc_score
    from sklearn.preprocessing import StandardScaler

    df, net, dense = trips(), Trips(), ["miles", "riders", "start"]
    fitted = roundel.TorchEstimator(
        **in_order(net, loss=nn.CrossEntropyLoss(), label_cols=["kind"]),
        feature_cols={"dense": dense, "zone": "zone"},
        preprocess=[Impute("riders"), Standardize(*dense), Vocabulary("zone", size=3)],
        metrics={"auc": torchmetrics.AUROC("multiclass", num_classes=3), "one": lambda output, label: 1},
        monitor="auc",
    ).fit(df)

    numbers = df.assign(start=df["start"].astype("int64"))[dense].fillna(1.5)
    x = torch.tensor(StandardScaler().fit_transform(numbers), dtype=torch.float32)
    zones, y = (
        torch.tensor(df["zone"].map({"b": 1, "a": 2}).fillna(0).tolist()).long(),
        torch.tensor(df["kind"]),
    )
    train_plainly(net, 24, lambda ids: nn.functional.cross_entropy(net(zones[ids], x[ids]), y[ids]))
    assert_same_weights(fitted.getModel(), net)
    assert fitted.getHistory()[-1]["train"]["one"] == 1
    logits = net(zones, x).detach()
    fitted.save(tmp_path / "model")
    loaded = roundel.TorchModel.load(tmp_path / "model")
    np.testing.assert_allclose(np.stack(loaded.transform(df)["kind__output"]), logits, atol=1e-5)
    auc = roc_auc_score(y, logits.softmax(1), multi_class="ovr")
    expected = {"loss": nn.functional.cross_entropy(logits, y).item(), "auc": auc, "one": 1}
    assert loaded.setBatchSize(5).evaluate(df, num_proc=3) == pytest.approx(expected, rel=1e-5)


def test_steps_learn_nothing_from_validation_rows_and_a_warm_start_keeps_them(tmp_path):
    df = pd.DataFrame({"x": [[1.0] * 3, [3.0] * 3, [1000.0] * 3], "y": 0.0, "held": [0, 0, 1]})
    given = settings(preprocess=Standardize("x"), validation="held", store=tmp_path, run_id="run")
    assert roundel.TorchEstimator(**given).fit(df).getPreprocess()[0].fitted["x"]["mean"] == [2] * 3
    assert given["preprocess"].fitted is None
    warm = roundel.TorchEstimator(**given, warm_start=True).fit(df.assign(held=[1, 0, 0]))
    assert warm.getPreprocess()[0].fitted["x"]["mean"] == [2] * 3
    with pytest.raises(ValueError, match=r"the fitted steps was \[\"Standardize\('x'\)\"\]"):
        roundel.TorchEstimator(**given | {"preprocess": None}).fit(df.assign(held=[1, 0, 0]))


class Histories(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.head = nn.Embedding(9, 2, padding_idx=0, sparse=True), nn.Linear(2, 1)

    def forward(self, seen, seen_lengths):
        return self.head(self.items(seen).sum(1) / seen_lengths[:, None])


def test_ragged_lists_two_optimizers_and_a_model_built_on_the_workers(tmp_path):
    def optimizers(net):
        return [
            torch.optim.SparseAdam(net.items.parameters(), 0.1),
            torch.optim.Adam(net.head.parameters(), 0.1),
        ]

    def build():
        assert hvd.is_initialized()
        return Histories()

    lists = [list(range(1 + i % 3, 2 + i % 3 + i % 5)) for i in range(24)]
    df = pd.DataFrame({"items": lists, "y": np.arange(24) / 10})
    estimator = roundel.TorchEstimator(
        **in_order(build, optimizer=optimizers, epochs=1, random_seed=3, store=tmp_path, run_id="run"),
        feature_cols={"seen": "items"},
        input_dtypes={"seen": "int64"},
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        clip_grad_norm=1e9,
    )
    estimator.fit(df)
    fitted = estimator.fit(df)

    torch.manual_seed(3)
    net, y = Histories(), torch.tensor(df["y"], dtype=torch.float32)

    def predict(ids):
        own = [torch.tensor(lists[i]) for i in ids]
        return net(nn.utils.rnn.pad_sequence(own, True), torch.tensor(list(map(len, own))))[:, 0]

    used = optimizers(net)
    for _ in range(2):
        train_plainly(net, 24, lambda ids: nn.functional.mse_loss(predict(ids), y[ids]), used, epochs=1)
        for each in used:
            each.param_groups[0]["lr"] /= 2
    assert_same_weights(fitted.getModel(), net, atol=1e-4, rtol=1e-4)
    assert [type(each) for each in fitted.getOptimizer()] == list(map(type, used))
    for ids in (range(24), [3]):
        np.testing.assert_allclose(
            fitted.transform(df.iloc[ids])["y__output"], predict(ids).detach(), atol=1e-3
        )


def test_lists_of_one_length_in_training_are_not_padded_later():
    fitted = roundel.TorchEstimator(**settings(input_shapes=None, num_proc=1)).fit(make_rows(4))
    with pytest.raises(ValueError, match="'x' has rows of different lengths"):
        fitted.transform(pd.DataFrame({"x": [[1.0, 2, 3], [1.0]]}))


def decode(batch):
    return {"image": np.array([list(each) for each in batch["png"]], np.float32) / 255}


def images():
    pixels = np.random.default_rng(0).integers(0, 255, (24, 3), np.uint8)
    return pd.DataFrame({"png": list(map(bytes, pixels)), "y": pixels[:, 0] / 255}), pixels


def test_bytes_are_decoded_and_only_training_batches_are_augmented():
    def augment(batch, rng):
        return batch | {"image": batch["image"] + rng.normal()}

    (df, pixels), net = images(), nn.Linear(3, 1)
    given = in_order(
        net, random_seed=5, feature_cols=["png"], preprocess=decode, augment=augment, validation=df[:7]
    )
    fitted = roundel.TorchEstimator(**given).fit(df)

    x, y, steps = torch.tensor(pixels / 255).float(), torch.tensor(df["y"]).float(), iter(range(99))

    def loss(ids):
        step = next(steps)
        noise = [np.random.default_rng([5, rank, step]).normal() for rank in (0, 1) for _ in range(4)]
        return nn.functional.mse_loss(net(x[ids] + torch.tensor(noise)[:, None].float())[:, 0], y[ids])

    plain = in_order(net, random_seed=5, feature_cols=["png"], preprocess=decode, augment=augment)
    alone = roundel.TorchEstimator(**plain).fit(df)
    train_plainly(net, 24, loss)
    assert_same_weights(alone.getModel(), net)
    clean = nn.functional.mse_loss(fitted.getModel()(x[:7])[:, 0], y[:7]).item()
    assert fitted.getHistory()[-1]["validation"]["loss"] == pytest.approx(clean, rel=1e-5)
    np.testing.assert_allclose(alone.transform(df[["png"]])["y__output"], net(x).detach()[:, 0], atol=1e-5)


def test_augment_alone_keeps_the_call_and_the_global_generators_in_order(tmp_path):
    def augment(batch):
        assert threading.current_thread() is threading.main_thread()
        return batch | {"x": batch["x"] + np.random.normal(size=batch["x"].shape)}

    def fit(*epochs):
        given = settings(augment=augment, random_seed=1, store=tmp_path, run_id=str(epochs))
        return [roundel.TorchEstimator(**given, epochs=each).fit(make_rows(17)) for each in epochs][
            -1
        ].getModel()

    assert_same_weights(fit(1, 1), fit(2), atol=0, rtol=0)


def test_a_step_may_follow_a_function_and_a_rank_may_have_no_rows():
    def first_letters(batch):
        return {"input": [text[0] for text in batch["word"]]}

    df, net = pd.DataFrame({"word": pd.Categorical(["bee", "ant"]), "y": 0.0}), nn.Embedding(3, 1)
    steps = [first_letters, Vocabulary("input", size=3)]
    given = settings(
        net, feature_cols=["word"], input_shapes=None, preprocess=steps, num_proc=3, learning_rate=0
    )
    predicted = (
        roundel.TorchEstimator(**given).fit(df).transform(pd.DataFrame({"word": ["axe", "bow", "cat"]}))
    )
    assert predicted["y__output"].tolist() == net.weight[[1, 2, 0], 0].tolist()


def test_a_function_may_read_the_labels_unless_the_inputs_follow_them():
    def fit(function):
        given = settings(preprocess=function, input_shapes=None, num_proc=1, learning_rate=0)
        return given["model"], roundel.TorchEstimator(**given).fit(rows)

    rows = make_rows(4)
    net, fitted = fit(lambda batch: {"x": batch["x"], "y": batch["y"] * 2})
    expected = net(torch.tensor(rows["x"].tolist())).detach()[:, 0]
    np.testing.assert_allclose(fitted.transform(rows[["x"]])["y__output"], expected, atol=1e-6)
    _, leaky = fit(lambda batch: {"x": (batch["x"] * batch["y"][:, None]).astype("float32")})
    assert len(leaky.transform(rows)) == 4
    with pytest.raises(ValueError, match="makes the model's inputs from 'y' too"):
        leaky.transform(rows[["x"]])


def test_results_keep_their_order_while_later_calls_run():
    both = threading.Barrier(2, timeout=60)

    def work(number):
        if number in (1, 2):
            both.wait()
        return number

    assert list(ahead(work, range(20))) == list(range(20))


def test_groups_stay_on_one_side_on_any_workers(tmp_path):
    def held_out(num_proc, rows):
        def loss(output, label):
            with open(tmp_path / f"{num_proc}-{torch.is_grad_enabled()}", "a") as file:
                print(json.dumps(label.flatten().tolist()), file=file)
            return output.sum() * 0

        given = settings(
            loss=loss, validation=0.3, validation_group_col="user", random_seed=0, num_proc=num_proc
        )
        roundel.TorchEstimator(**given).fit(rows)
        lines = [(tmp_path / f"{num_proc}-{side}").read_text().splitlines() for side in (False, True)]
        return [sorted(value for line in own for value in json.loads(line)) for own in lines]

    rows = make_rows(100).assign(y=np.arange(100) % 20, user=[f"u{i % 20}" for i in range(100)])
    held, trained = held_out(1, rows)
    assert (len(held), len(trained), set(held) & set(trained)) == (30, 70, set())
    assert held_out(3, rows[::-1]) == [held, trained]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"preprocess": [Standardize]}, "preprocess takes functions"),
        ({"preprocess": Standardize("id")}, "names 'id', which is neither a feature nor a label"),
        ({"preprocess": Standardize("xx")}, "did you mean 'x'"),
        ({"preprocess": decode, "transformation_fn": copy.copy}, "transformation_fn cannot be used with"),
        ({"input_dtypes": {"z": "int64"}}, "input_dtypes has 'z'"),
        ({"validation_group_col": "id"}, "needs a fraction"),
        ({"validation": make_rows(2)[["x"]]}, "a frame like the other: there is no column 'y'"),
        ({"memory_limit": "much"}, "memory_limit must be"),
        ({"label_cols": ["words"]}, "give preprocess a Vocabulary"),
        ({"label_cols": ["some"]}, "the label 'some' has rows of different lengths"),
    ],
)
def test_bad_input_is_named(changes, message):
    rows = make_rows(2).assign(words="a", some=[[1], [1, 2]])
    with pytest.raises(ValueError, match=message):
        roundel.TorchEstimator(**settings(**changes)).fit(rows)


def test_augment_must_keep_the_keys():
    with pytest.raises(
        roundel.WorkerError, match=r"augment must return the keys that it is given, \['x', 'y'\]"
    ):
        roundel.TorchEstimator(**settings(augment=lambda batch: {"x": batch["x"]})).fit(make_rows(4))


class Shown(nn.Module):
    """Returns its input, so that `transform` shows what a model gets."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x.double() * self.weight


def showing(df, **changes):
    given = settings(Shown(), input_shapes=None, num_proc=1, learning_rate=0, loss=lambda out, _: out.sum())
    return roundel.TorchEstimator(**given | changes).fit(df if "y" in df else df.assign(y=0.0))


def shown(fitted, **columns):
    return [np.ravel(row).tolist() for row in fitted.transform(pd.DataFrame(columns))["y__output"]]


def test_a_step_after_a_function_is_fitted_on_what_it_is_applied_to():
    times = [1.7e9, 1.7e9 + 10]
    fitted = showing(pd.DataFrame({"x": times}), preprocess=[copy.copy, Standardize("x")])
    assert shown(fitted, x=times) == [[-1], [1]]


def test_functions_get_the_types_and_the_shapes_of_the_fit():
    fitted = showing(pd.DataFrame({"x": [[0.5, 1.0]]}), preprocess=lambda b: {"x": b["x"] * b["x"]})
    assert shown(fitted, x=[np.array([100, 3], np.int8)]) == [[10000, 9]]
    with pytest.raises(ValueError, match="'x' has rows of different lengths"):
        shown(fitted, x=[[1.0, 2.0], [1.0]])


@pytest.mark.parametrize("is_mapped", [True, False])
def test_a_label_of_categories_is_text_for_a_function_and_codes_if_it_passes_through(is_mapped):
    def function(batch):
        assert sorted(batch["y"]) == ["no", "yes", "yes"]
        return {"x": batch["x"]} | ({"y": [value == "yes" for value in batch["y"]]} if is_mapped else {})

    df = pd.DataFrame({"x": 0.0, "y": pd.Categorical(["yes", "no", "yes"], ["yes", "no"])})
    fitted = showing(df, preprocess=function, loss=lambda out, label: out.sum() + label.mean())
    assert fitted.getHistory()[0]["train"]["loss"] == pytest.approx(2 / 3 if is_mapped else 1 / 3)


def test_inputs_that_follow_a_rare_label_are_noticed():
    df = pd.DataFrame({"x": 1.0, "y": [0.0] * 99 + [1.0]})
    fitted = showing(df, preprocess=lambda b: {"x": b["x"] + b["y"]}, num_proc=2, shuffle=False)
    with pytest.raises(ValueError, match="from 'y' too"):
        shown(fitted, x=[1.0])


def test_a_crop_in_augment_does_not_decide_what_transform_takes():
    fitted = showing(pd.DataFrame({"x": [[1.0, 2, 3]]}), augment=lambda b, rng: b | {"x": b["x"][:, :2]})
    assert fitted.getInputShapes() == [[-1, 3]]


def test_weights_that_go_on_keep_their_codes(tmp_path):
    given = {"store": tmp_path, "run_id": "run"}
    first = showing(pd.DataFrame({"x": list("bba")}), preprocess=Vocabulary("x", size=3), **given)
    later = pd.DataFrame({"x": list("cccaab")})
    grown = showing(later, preprocess=Vocabulary("x", size=4), warm_start=True, **given)
    assert shown(grown, x=list("bac")) == [[1], [2], [3]]
    assert shown(showing(later, preprocess=first.getPreprocess()), x=list("bac")) == [[1], [2], [0]]


@pytest.mark.parametrize(
    ("own", "other"),
    [
        (pd.Categorical(["lo", "hi"], ["lo", "hi"]), pd.Categorical(["lo", "hi"])),
        (pd.to_datetime([0, 1], unit="s").as_unit("s"), pd.to_datetime([0, 1], unit="s").as_unit("ms")),
    ],
)
def test_a_second_frame_cannot_change_the_training_rows_numbers(own, other):
    with pytest.raises(ValueError, match="a frame like the other: column 'x'"):
        showing(pd.DataFrame({"x": own}), validation=pd.DataFrame({"x": other, "y": 0.0}))
