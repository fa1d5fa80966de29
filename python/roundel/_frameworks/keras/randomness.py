"""The generators that a Keras model can draw from."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras.src.random.seed_generator import global_seed_generator

from roundel._core import data as core
from roundel._fit import generators
from roundel._frameworks.keras import arrays
from roundel._frameworks.keras.backends import backend


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed all the generators. An engine may reuse the process, so Keras's is put back afterwards."""
    of_keras = global_seed_generator().state
    before = arrays.to_array(of_keras)
    _seed(seed)
    try:
        yield
    finally:
        of_keras.assign(before)


@contextlib.contextmanager
def unrelated() -> Iterator[None]:
    """Draw numbers that no seed of the user's gives, and leave the generators as they were."""
    of_keras, seed = global_seed_generator().state, secrets.randbits(31)
    before = arrays.to_array(of_keras)
    with generators.put_back(), backend.on(None):
        of_keras.assign([seed, 0])
        generators.seed(seed)
        if keras.backend.backend() == "torch":  # TensorFlow's seed could not be put back
            backend.seed(seed)
        try:
            yield
        finally:
            of_keras.assign(before)


def diverge(model: Any, seed: int) -> None:
    """Give this rank numbers of its own, even in a layer that has a seed."""
    _seed(seed)
    for state in _seed_variables(model)[1:]:
        own, count = arrays.to_array(state).tolist()
        state.assign([core.derive_seed(seed, own % 2**32) % 2**31, count])


def reseeder(model: Any) -> Callable[[int], None]:
    """Return what makes all that the model draws next depend on one seed alone."""
    states = _seed_variables(model)

    def reseed(seed: int) -> None:
        backend.reseed(seed)
        for i, state in enumerate(states):
            state.assign([core.derive_seed(seed, i) % 2**31, 0])

    return reseed


def _seed(seed: int) -> None:
    global_seed_generator().state.assign([seed % 2**31, 0])
    backend.seed(seed % 2**63)
    generators.seed(seed)


def state_of(model: Any, gpu: int | None) -> dict[str, Any]:
    """Return this rank's state, as a checkpoint keeps it."""
    shared = generators.state().items()
    return {
        **{name: [np.array(words, np.uint32), *rest] for name, (words, *rest) in shared},
        "keras": arrays.values_of(_seed_variables(model)),
        "backend": backend.random_state(gpu),
    }


def restore(state: Mapping[str, Any], model: Any, gpu: int | None) -> None:
    generators.restore(state)
    variables = _seed_variables(model)
    if arrays.shapes_match(variables, state["keras"]):  # dropout may have been added
        arrays.assign(variables, state["keras"])
    backend.set_random_state(state["backend"], gpu)


def _seed_variables(model: Any) -> list[Any]:
    weights = set(map(id, model.weights))
    of_layers = [
        each for each in model.variables if id(each) not in weights and "seed_generator" in each.name
    ]
    return [global_seed_generator().state, *of_layers]
