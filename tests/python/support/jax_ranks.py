"""Ranks that have imported JAX, and the two ways in which it runs a function."""

import functools

import jax
import pytest

from support import ranks

PRELOAD = ("jax", "optax", "roundel.jax")
on_ranks = functools.partial(ranks.on_ranks, preload=PRELOAD)
run_ranks = functools.partial(ranks.run_ranks, preload=PRELOAD)


def eager(function):
    return function


def jit(function):
    return jax.jit(function)


in_both = pytest.mark.parametrize("mode", [eager, jit])


def listed(tree):
    return jax.tree.map(lambda each: each.tolist(), tree)
