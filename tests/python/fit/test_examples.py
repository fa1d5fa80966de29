"""The jobs in `examples`, as a user runs them."""

import re
from pathlib import Path

import pytest

from support import forked_workers
from support.forked_workers import run_example

EXAMPLES = Path(__file__).parents[3] / "examples"
JOBS = ("tabular", "sentiment", "images", "recommender", "tuning")


def figure(name, said):
    return float(re.search(rf"^{name}: (\S+)", said, re.MULTILINE)[1])


@pytest.mark.parametrize("job", JOBS)
def test_each_is_short(job):
    assert len((EXAMPLES / f"{job}.py").read_text().splitlines()) <= 40


def test_tabular(tmp_path):
    said = run_example(EXAMPLES / "tabular.py", tmp_path, forked_workers.LIGHTNING)
    assert figure("AUC", said) > 0.92
    assert re.search(r"chance\n0 +[01]\.\d+", said)


def test_sentiment(tmp_path):
    assert "Liked: [1, 0]" in run_example(EXAMPLES / "sentiment.py", tmp_path, forked_workers.TRANSFORMERS)


@pytest.mark.parametrize(("job", "least"), [("images", 0.93), ("recommender", 0.93)])
def test_accuracy(job, least, tmp_path):
    assert figure("Accuracy", run_example(EXAMPLES / f"{job}.py", tmp_path)) > least


def test_elastic(tmp_path):
    said = run_example(EXAMPLES / "elastic.py", tmp_path)
    calm, struck = re.findall(r"^Digest: (\w+)", said, re.MULTILINE)
    assert calm == struck
    assert " on 3, then 2" in said


@pytest.mark.spark
def test_tuning(tmp_path):
    said = run_example(EXAMPLES / "tuning.py", tmp_path, forked_workers.SPARK)
    assert "The grid's best rate: 0.05" in said
    assert "Trials: ['COMPLETE', 'PRUNED']" in said
