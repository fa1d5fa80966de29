"""Ranks that have imported TensorFlow, and the two ways in which it runs a function."""

import functools
import os

import numpy as np
import pytest

from support import ranks

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")

import tensorflow as tf

PRELOAD = ("tensorflow", "roundel.tensorflow._tape", "roundel.tensorflow._layers", "support.tf_ranks")
on_ranks = functools.partial(ranks.on_ranks, preload=PRELOAD)
run_ranks = functools.partial(ranks.run_ranks, preload=PRELOAD)


def eager(function):
    return function


def graph(function):
    return tf.function(function, autograph=False)


in_both = pytest.mark.parametrize("mode", [eager, graph])


def same(found, expected, dtype=None):
    found = tf.convert_to_tensor(found)
    assert dtype in (None, found.dtype)
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found.numpy().astype(complex), np.asarray(expected, complex), 1e-5, 1e-6)
