"""Many fits in one job, since starting the workers takes far longer than a small fit does."""

import copy
import dataclasses
import sys
import threading
import traceback
from concurrent.futures import Future
from unittest import mock

import cloudpickle

from roundel._data.shard import shard_of
from roundel._fit import estimator

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests


def fit_all(estimators, rows):
    """Return a future of each estimator's `fit(rows)`, by its key. They must agree on workers and columns.

    Each `fit` has a thread, which waits where it would start its job. Only one thread runs at a time.
    """
    run_job, turn, waiting, fitted = estimator.run_job, threading.Semaphore(0), [], {}

    def wait_for_the_job(function, *job, on_event):
        waiting.append((function, job, outcomes := Future()))
        turn.release()
        return outcomes.result()

    def fit(each, future):
        try:
            future.set_result(each.fit(rows))
        except BaseException as error:
            future.set_exception(error)
        turn.release()

    if torch := sys.modules.get("torch"):
        # With no GPU, torch 2.11 keeps an object of the first thread that compiles, even once that has ended.
        torch._C._ensureCUDADeviceGuardSet()
    with mock.patch.object(estimator, "run_job", wait_for_the_job):
        for key, each in estimators.items():
            fitted[key] = Future()
            threading.Thread(target=fit, args=(each, fitted[key]), daemon=True).start()
            turn.acquire()
    if waiting:
        functions, (job, *_), futures = zip(*waiting, strict=True)
        by_rank = run_job(
            lambda shard: [_attempt(function, shard) for function in functions],
            *job,
            on_event=lambda *_: None,
        )
        for future, outcomes in zip(futures, zip(*by_rank, strict=True), strict=True):
            if failures := [each for each in outcomes if isinstance(each, str)]:
                future.set_exception(RuntimeError(failures[0]))
            else:
                future.set_result(list(outcomes))
            turn.acquire()
    return fitted


def _attempt(function, shard):
    try:
        pieces = list(map(copy.copy, shard._contents.pieces))  # virtual workers use up those that they get
        return function(shard_of(dataclasses.replace(shard._contents, pieces=pieces)))
    except Exception:
        return traceback.format_exc()
