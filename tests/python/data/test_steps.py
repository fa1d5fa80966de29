"""Impute, Standardize and Vocabulary beside scikit-learn and arithmetic, however the rows are divided."""

import collections
import datetime
import math
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import StandardScaler

import roundel
from roundel import Impute, Standardize, Vocabulary
from roundel._data import sources
from roundel._data.shard import fit_on_shard
from roundel._data.steps.step import apply_steps
from support.ranks import run_ranks


def fitted(step, data, **options):
    return fit_on_shard(step, roundel.Shard(data, **options), iter)


def applied(step, data, column="x"):
    (batch,) = sources.to_table(data).combine_chunks().to_batches()
    return apply_steps([pickle.loads(pickle.dumps(step))], batch)[column].to_pylist()


def rows():
    rng = np.random.default_rng(0)
    x = rng.normal(1e9, 3, 3000) * rng.choice([1, 1e-12, np.nan], 3000)
    words = [f"w{n}" for n in rng.zipf(1.1, 3000) % 2000]
    return pd.DataFrame({"x": x, "v": rng.normal(size=(3000, 3)).tolist(), "word": words})


@pytest.mark.parametrize("size", [2, 3])
def test_they_equal_scikit_learn_and_do_not_depend_on_ranks_or_order(size):
    df, steps = rows(), [Standardize("x", "v"), Impute("x"), Vocabulary("word", size=100)]

    def work(rank, size):
        own = df.sample(frac=1, random_state=size)[[0, 2900, 3000, 3000][rank] : [2900, 3000, 3000][rank]]
        return [fitted(step, own, balance=False, memory_limit="64kB").fitted for step in steps]

    scale, fill, code = alone = [fitted(step, df) for step in steps]
    assert run_ranks(work, size) == [[step.fitted for step in alone]] * size
    np.testing.assert_allclose(
        np.array(applied(scale, df), float), StandardScaler().fit_transform(df[["x"]])[:, 0]
    )
    np.testing.assert_allclose(applied(scale, df, "v"), StandardScaler().fit_transform(df["v"].tolist()))
    np.testing.assert_allclose(applied(fill, df), SimpleImputer().fit_transform(df[["x"]])[:, 0], rtol=1e-14)
    counts = collections.Counter(df["word"])
    order = sorted(counts, key=lambda word: (-counts[word], word))[:99]
    assert applied(code, df, "word") == [order.index(word) + 1 if word in order else 0 for word in df["word"]]


@pytest.mark.parametrize(
    "values", [[1e16, 1.0, -1e16], [5e-324, 1e-310, 3e-308], [1e308, 1e308, -1.5], [0.1] * 7]
)
def test_sums_are_exact(values):
    from fractions import Fraction

    record = fitted(Standardize("x"), {"x": values}).fitted["x"]
    assert record["mean"] == [float(sum(map(Fraction, values)) / len(values))]
    assert math.isfinite(record["std"][0])
    assert (record["std"] == [0]) == (len(set(values)) == 1)


def test_a_constant_column_becomes_zeros():
    assert applied(fitted(Standardize("x"), {"x": [0.1] * 3}), {"x": [0.1, 1.1]}) == [0, 1]


def test_times_count_seconds_in_any_unit():
    times = pd.to_datetime(["2026-01-01 00:00:00", "2026-01-01 00:00:04", None])
    step = fitted(Standardize("x"), pd.DataFrame({"x": times.as_unit("ns")}))
    assert applied(step, pd.DataFrame({"x": times.as_unit("s")})) == [-1, 1, None]
    noon = Impute("x", value=datetime.datetime(1970, 1, 1, 12))
    assert applied(fitted(noon, pd.DataFrame({"x": times})), pd.DataFrame({"x": times}))[2] == 43200
    with pytest.raises(ValueError, match="'x' held times without a zone in training, but now holds numbers"):
        applied(step, {"x": [1.0]})


def test_ragged_lists_are_taken_as_a_whole_even_if_each_part_is_even():
    step = fitted(Standardize("x"), [pa.table({"x": [[0.0]]}), pa.table({"x": [[0.0, 2, 2]]})])
    assert applied(step, pa.table({"x": [[0.0, 3], []]})) == [[-1, 2], []]


def test_lists_of_one_length_must_keep_it_and_a_null_one_is_filled():
    step = fitted(Impute("x"), pa.table({"x": [[1.0, 10], [3, None], None]}))
    assert applied(step, pa.table({"x": [None, [None, 0.0]]})) == [[2, 10], [2, 0]]
    with pytest.raises(ValueError, match=r"'x' had the shape \[2\] in training"):
        applied(step, pa.table({"x": [[1.0]]}))


def test_a_given_value_keeps_integers_and_text_as_they_are():
    big = pa.table({"x": [2**60 + 1, None]})
    assert applied(fitted(Impute("x", value=-1), big), big) == [2**60 + 1, -1]
    assert applied(fitted(Impute("x", value=0.5), {"x": [1]}), pa.table({"x": [1, None]})) == [1, 0.5]
    text = pd.DataFrame({"x": pd.Categorical(["a", None])})
    assert applied(fitted(Impute("x", value="none"), text), text) == ["a", "none"]


@pytest.mark.parametrize("blank", [[None], [math.nan], pd.Categorical([None])])
def test_a_row_of_nulls_has_no_type_to_go_by(blank):
    row = pd.DataFrame({"x": blank})
    assert applied(fitted(Vocabulary("x", size=3), {"x": ["a"]}), row) == [0]
    assert applied(fitted(Vocabulary("x", size=3), {"x": [["a"]]}), row) == [[]]
    assert applied(fitted(Impute("x"), {"x": [1, 2]}), row) == [1.5]
    assert applied(fitted(Impute("x", value="a"), {"x": ["b"]}), row) == ["a"]


def test_a_vocabulary_takes_integers_however_they_are_stored():
    step = fitted(Vocabulary("x", size=4), pa.table({"x": [[10, 9, 9], None, [-1, 10, 7, None]]}))
    assert step.fitted["x"]["values"] == [9, 10, -1]
    assert applied(step, pa.table({"x": [[10.0, 7, None], None]})) == [[2, 0, 0], []]
    assert applied(step, pd.DataFrame({"x": pd.Categorical([-1, 9])})) == [3, 1]


def test_a_field_of_a_struct():
    table = pa.table({"user": [{"age": 1, "name": "a"}, {"age": 3, "name": "b"}]})
    assert applied(fitted(Standardize("user.age"), table), table, "user.age") == [-1, 1]


@pytest.mark.parametrize(
    ("step", "values", "message"),
    [
        (Standardize("x"), ["a"], "Standardize takes numbers or times, but column 'x'"),
        (Standardize("x"), [1.0, math.inf], "'x' has an infinite value"),
        (Standardize("y"), [1.0], "there is no column 'y'"),
        (Impute("x"), [math.nan], "'x' has no mean"),
        (Impute("x"), ["a"], "unless its value is text"),
        (Impute("x", value="a"), [1], "takes text if its value is text"),
        (Vocabulary("x", size=5), [0.5], "text or integers, but in column 'x'"),
    ],
)
def test_what_a_step_cannot_take_is_named(step, values, message):
    with pytest.raises(ValueError, match=message):
        fitted(step, {"x": values})


@pytest.mark.parametrize(
    "make",
    [
        Standardize,
        lambda: Standardize(["x"]),
        lambda: Vocabulary("x", size=1),
        lambda: Impute("x", value=math.nan),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(ValueError, match=r"takes the names|must be"):
        make()


def test_imputed_ids_stay_exact_in_any_form():
    big = 2**60 + 1
    step = fitted(Impute("x", value=np.int64(0)), pa.table({"x": [[big, None]]}))
    assert applied(step, pa.table({"x": [[None, big]]})) == [[0, big]]
    ragged = pa.table({"x": [[big], None, [1, None]]})
    assert applied(fitted(Impute("x", value=0), ragged), ragged) == [[big], [], [1, 0]]
    (filled,) = applied(fitted(Impute("x", value=7), {"x": [1]}), pd.DataFrame({"x": [None]}))
    assert (filled, type(filled)) == (7, int)
