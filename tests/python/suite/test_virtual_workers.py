"""The same model on any workers, for every estimator on every engine."""

import re
import signal

import numpy as np
import pytest

from support import noisy
from support.engines import Connect, Local
from support.frameworks import MOMENTUM, RATE, START

ROWS = noisy.make_rows()
_expected = {}


def estimator_and_bits(framework):
    name = type(framework).__name__
    if name not in _expected:
        _expected[name] = noisy.bits(noisy.ESTIMATORS[name](num_proc=1, augment=dict).fit(ROWS))
    return noisy.ESTIMATORS[name], _expected[name]


def reordered(engine):
    rows = ROWS.sample(frac=1, random_state=1)
    return engine.frame([rows[:5], rows[5:5], rows[5:90], rows[90:]])


def test_a_fit_that_loses_its_leader_and_gains_a_worker_has_the_bits_of_one_process(
    framework, engine, tmp_path, capsys
):
    make, expected = estimator_and_bits(framework)
    restarts = isinstance(engine, Connect)
    strike = noisy.Strike(tmp_path, {0: (10, signal.SIGKILL)}, None if restarts else 2)
    fitted = make(num_proc=(1, 2), augment=strike, memory_limit="8KB", verbose=1).fit(reordered(engine))
    assert noisy.bits(fitted) == expected
    said = capsys.readouterr()
    assert said.out.count("Epoch ") == 3
    if not restarts:
        assert strike.ran() == [0, 1, 2]
        assert "roundel: worker 0 died" in said.err
        # Ray may not yet have freed the CPUs of what ran before, and a fit starts on what is free.
        assert re.search(r" on (1, then )?2, then 1, then 2 worker\(s\), ", said.out)


@pytest.mark.exhaustive
def test_fixed_workers_have_the_bits_of_one_process(framework, engine):
    make, expected = estimator_and_bits(framework)
    for count in (2, 3, 4, 8) if isinstance(engine, Local) else (2,):
        assert noisy.bits(make(num_proc=count, augment=dict).fit(reordered(engine))) == expected


@pytest.mark.exhaustive
def test_a_fit_equals_plain_steps_on_the_batches_that_replay_gives(framework, engine):
    rows, frame = ROWS[:23], engine.frame([ROWS[:3], ROWS[3:23]])
    shared = {"feature_cols": ["x"], "label_cols": ["y"], "batch_size": 4, "verbose": 0}
    estimator = framework.estimator(**shared, virtual_workers=3, num_proc=2)
    fitted, weights, velocity, seen = estimator.fit(frame), START.astype(np.float64), 0, []
    for step in (1, 2):
        seen += (ids := estimator.replay(frame, step)["id"].to_pylist())
        x, y = np.c_[np.stack(rows["x"][ids]), np.ones(len(ids))], rows["y"][ids].to_numpy()
        velocity = MOMENTUM * velocity + 2 * x.T @ (x @ weights - y) / len(ids)
        weights = weights - 3 * RATE * velocity
    assert sorted(seen) == list(range(23))
    np.testing.assert_allclose(framework.weights(fitted), weights, rtol=1e-5, atol=1e-6)
