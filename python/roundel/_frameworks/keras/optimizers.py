"""What Keras's config of an optimizer leaves out, and the scaling of its learning rate."""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from roundel._frameworks.keras import arrays, configs


def leaves_of(optimizer: Any) -> list[Any]:
    """Return the optimizers that update weights: this one, or those that it wraps."""
    if (inner := getattr(optimizer, "inner_optimizer", None)) is not None:
        return leaves_of(inner)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def name_of(optimizer: Any) -> str:
    return " and ".join(type(leaf).__name__ for leaf in leaves_of(optimizer))


def exclusions_of(optimizer: Any, model: Any) -> list[dict[str, Any]]:
    """Return what `exclude_from_weight_decay` was told, with weights as their positions in the model."""
    found = []
    for leaf in leaves_of(optimizer):
        keys = getattr(leaf, "_exclude_from_weight_decay", ())
        pattern = getattr(leaf, "_exclude_from_weight_decay_pattern", None)
        places = [i for i, weight in enumerate(model.weights) if leaf._var_key(weight) in keys]
        found.append({"weights": places, "names": [pattern.pattern] if pattern else []})
    return found


def exclude(optimizer: Any, model: Any, exclusions: Sequence[Any]) -> None:
    """Undo `exclusions_of`, for a new optimizer."""
    weights = model.weights
    for leaf, excluded in zip(leaves_of(optimizer), exclusions, strict=False):
        if excluded["weights"] or excluded["names"]:
            leaf.exclude_from_weight_decay([weights[i] for i in excluded["weights"]], excluded["names"])


def places_of(optimizer: Any, model: Any) -> list[int] | None:
    """Return the positions of the weights that it was built for, if those are the model's."""
    places = {optimizer._var_key(weight): i for i, weight in enumerate(model.weights)}
    found = [places.get(optimizer._var_key(weight)) for weight in optimizer._trainable_variables]
    return found if found and None not in found else None  # type: ignore[return-value]


def resume(optimizer: Any, model: Any, places: Sequence[int] | None, state: Sequence[Any] | None) -> None:
    """Give a new optimizer the `state` of one that had been built. Layers may have been frozen since."""
    if state is not None and model.built:
        weights = model.weights
        optimizer.build(model.trainable_variables if places is None else [weights[i] for i in places])
        if places or arrays.shapes_match(optimizer.variables, state):  # else it was another model's
            arrays.assign(optimizer.variables, state, "optimizer")


def check_covers(optimizer: Any, model: Any) -> None:
    """Refuse one that was built before a layer was thawed, as `model.fit` does."""
    known = set(map(optimizer._var_key, optimizer._trainable_variables))
    if known and (new := [each for each in model.trainable_weights if optimizer._var_key(each) not in known]):
        raise ValueError(
            f"the optimizer has state from earlier training, but none for the weight {new[0].path!r}, "
            "which was not trained then; give a new optimizer"
        )


def describe(optimizer: Any) -> Any:
    """Return its class and its hyperparameters, for `Fit.identify`."""
    with configs.described(optimizer, {}) as (config, _):
        return _settings(config)


def _settings(config: Any) -> Any:
    """An option that is off has no entry, so a release of Keras that adds one changes nothing."""
    if isinstance(config, list | tuple):
        return list(map(_settings, config))
    if not isinstance(config, dict):
        return config if isinstance(config, int | float | str) else None
    if "class_name" in config:
        own = config.get("config")
        config = {"class": config["class_name"], **(own if isinstance(own, dict) else {})}
    entries = {name: _settings(value) for name, value in config.items() if name != "name"}
    return {name: value for name, value in entries.items() if value is not None and value is not False}


def scale_schedules(optimizer: Any, factor: int) -> None:
    """Multiply the rates that are not variables. The config stays as it was, so a saved model is plain."""
    for leaf in leaves_of(optimizer):
        if factor != 1 and not isinstance(leaf._learning_rate, keras.Variable):
            rate = functools.partial(_scaled, leaf._get_current_learning_rate, factor)
            vars(leaf)["_get_current_learning_rate"] = rate


def rescale(optimizer: Any, before: int, after: int) -> None:
    """Change the rates that are variables from one multiple of the user's to another."""
    for leaf in leaves_of(optimizer):
        if before != after and isinstance(leaf._learning_rate, keras.Variable):
            leaf.learning_rate = rate_of(leaf) / before * after


def set_rate(optimizer: Any, rate: float) -> None:
    for leaf in leaves_of(optimizer):
        if not isinstance(leaf._learning_rate, keras.Variable):
            raise ValueError(
                "learning_rate would have no effect, since the optimizer has a schedule of its own"
            )
        leaf.learning_rate = rate


def rate_of(optimizer: Any) -> float:
    return float(keras.ops.convert_to_numpy(leaves_of(optimizer)[0].learning_rate))


def _scaled(rate: Any, factor: int) -> Any:
    return rate() * factor
