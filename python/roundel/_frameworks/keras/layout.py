"""Which column is which of a model's inputs and outputs, and in what shape."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from roundel._fit.parameters import checks
from roundel._fit.tensors import LENGTHS, TEXT, Description, TensorSpec, as_given, feature_specs, is_lengths

Shape = tuple[int | None, ...]  # of one row


@dataclasses.dataclass(frozen=True)
class _Slot:
    shape: Shape | None = None
    dtype: str = "float32"
    is_fixed: bool = False  # A subclassed model knows only the shape that it was first called with.


class Inputs:
    """A model's inputs. A subclassed model that has never been called declares none."""

    def __init__(self, model: Any, columns: Sequence[str], parameter: str, by_name: bool = False) -> None:
        declared = _declared_inputs(model)
        if declared is None:
            slots = [_Slot() for _ in columns]
            declared = (
                slots[0] if len(slots) == 1 else dict(zip(columns, slots, strict=True)) if by_name else slots
            )
        self._columns = list(columns)
        self._structure = declared
        self._slots: list[_Slot] = by_column(declared, columns, parameter, "input")

    def specs(self, features: Sequence[TensorSpec], input_shapes: Any, input_dtypes: Any) -> list[TensorSpec]:
        """Return the features, given these two parameters. A shape that only the rows can tell is None."""
        columns, slots = self._columns, self._slots
        given = checks.some_of("input_dtypes", input_dtypes, columns)
        declared = [
            slot.dtype if slot.is_fixed or spec.dtype != "int64" else "int64"
            for slot, spec in zip(slots, features, strict=True)
        ]
        dtypes = [own if dtype is None else dtype for dtype, own in zip(given, declared, strict=True)]
        texts = [dtype is str or (isinstance(dtype, str) and dtype == TEXT) for dtype in dtypes]
        if any(texts) and keras.backend.backend() != "tensorflow":
            raise ValueError(
                f"the feature {columns[texts.index(True)]!r} is a string, which Keras models take only on "
                "the tensorflow backend; turn it into numbers first"
            )
        known: list[Any] = [
            [-1, *slot.shape] if slot.shape is not None and all(slot.shape) else None for slot in slots
        ]
        given = checks.some_of("input_shapes", input_shapes, columns)
        shapes = [own if shape is None else shape for shape, own in zip(given, known, strict=True)]
        numeric = ["float32" if is_text else dtype for dtype, is_text in zip(dtypes, texts, strict=True)]
        specs = feature_specs("feature_cols", as_given(features), shapes, numeric)
        for i, spec in enumerate(specs):
            if (
                slots[i].is_fixed
                and (wanted := known[i])
                and math.prod(wanted) != math.prod(spec.shape or ())
            ):
                raise ValueError(f"{spec.key} is {shapes[i]}, but the model's input has shape {wanted}")
            if texts[i]:
                specs[i] = dataclasses.replace(specs[i], dtype=TEXT, shape=specs[i].shape or (-1,))
        return specs

    def pack(self, columns: Sequence[Any]) -> Any:
        """Return the model's argument, given a batch of each feature."""
        return like(self._structure, self._columns, list(map(_shaped, columns, self._slots)))


def features_for(
    model: Any, parameter: str, plain: Sequence[TensorSpec], shapes: Any, dtypes: Any
) -> list[TensorSpec]:
    """Return the `plain` features in the order, the shapes and the dtypes of the model's inputs."""
    names = [spec.name for spec in plain]
    names, plain, shapes, dtypes = in_order_of_inputs(model, names, plain, shapes, dtypes)
    return Inputs(model, names, parameter).specs(plain, shapes, dtypes)


def made_features(model: Any, batch: Description) -> list[TensorSpec]:
    """Return the inputs in what functions have made. Lengths are passed only to an input of their name."""
    declared = _declared_inputs(model)
    taken = list(declared) if isinstance(declared, Mapping) else _input_names(model)
    keys = [key for key in batch if key in taken or not is_lengths(key, batch)]
    (keys,) = in_order_of_inputs(model, keys)
    return [TensorSpec(key, key, batch[key][1], tuple(batch[key][0]), keyword=key) for key in keys]


def takes_made_batch(model: Any, preprocess: Any, features: Any) -> bool:
    """Return whether only a batch tells its inputs: after functions, or if it takes a keyword's lengths."""
    declared = _declared_inputs(model)
    taken = set(declared) if isinstance(declared, Mapping) else set(_input_names(model))
    keywords = features if isinstance(features, Mapping) else ()
    return bool(preprocess.rest) or any(
        k + LENGTHS in taken and k + LENGTHS not in keywords for k in keywords
    )


def inputs_for(model: Any, features: Sequence[TensorSpec], parameter: str) -> Inputs:
    return Inputs(model, [spec.name for spec in features], parameter, features[0].keyword is not None)


def in_order_of_inputs(model: Any, columns: Sequence[str], *parameters: Any) -> list[Any]:
    """Return the columns, and the lists that go with them, with each column at the input of its name."""
    places = _places(_input_names(model), columns)
    is_paired = [isinstance(each, list | tuple) and len(each) == len(columns) for each in parameters]
    pairs = zip((columns, *parameters), (True, *is_paired), strict=True)
    return [[each[i] for i in places] if is_list else each for each, is_list in pairs]


def check_outputs(model: Any, columns: Sequence[str], parameter: str) -> None:
    """Refuse labels that are crossed with the outputs of their names. Lists of losses would be ambiguous."""
    is_listed = isinstance(model, keras.Function) and isinstance(model.output, list | tuple)
    names = list(model.output_names) if is_listed else []
    if _places(names, columns) != list(range(len(columns))):
        raise ValueError(
            f"{parameter} is {list(columns)}, but the model's outputs are {names}; list them in that order"
        )


def _input_names(model: Any) -> list[str]:
    is_listed = isinstance(model, keras.Function) and isinstance(model.input, list | tuple)
    return [tensor.name for tensor in keras.tree.flatten(model.input)] if is_listed else []


def _places(names: Sequence[str], columns: Sequence[str]) -> list[int]:
    """Return the position of the column for each name. Columns without a match keep their order."""
    if len(names) != len(columns) or len(set(columns)) < len(columns) or len(set(names)) < len(names):
        return list(range(len(columns)))
    others = (i for i, column in enumerate(columns) if column not in names)
    return [columns.index(name) if name in columns else next(others) for name in names]


def _shaped(values: Any, slot: _Slot) -> NDArray[Any]:
    array: NDArray[Any] = np.array(values, object) if isinstance(values, list) else np.asarray(values)
    if slot.shape is None:
        return array[:, None] if array.ndim == 1 else array  # as Keras's layers expect of a number
    if array.shape[1:] == slot.shape or slot.shape.count(None) > 1:
        return array
    is_other_size = math.prod(array.shape[1:]) != math.prod(size or 0 for size in slot.shape)
    if is_other_size and (
        not slot.is_fixed or array.ndim == len(slot.shape) + 1
    ):  # ragged, or Keras says why not
        return array
    return array.reshape(len(array), *(size or -1 for size in slot.shape))


def _declared_inputs(model: Any) -> Any:
    try:
        tensors = model.inputs if isinstance(model, keras.Sequential) else model.input
    except (AttributeError, ValueError):
        tensors = None
    if isinstance(model, keras.Sequential | keras.Function) and tensors is not None:
        if isinstance(tensors, list | tuple) and len(tensors) == 1:
            tensors = tensors[0]
        return keras.tree.map_structure(
            lambda t: _Slot(tuple(t.shape[1:]), _dtype_for(t.dtype), True), tensors
        )
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None:
        return None
    return keras.tree.map_shape_structure(lambda shape: _Slot(tuple(shape[1:]), _dtype_for(None)), shapes)


def _dtype_for(declared: str | None) -> str:
    dtype = str(declared or keras.config.floatx())
    return "float32" if "float" in dtype and dtype != "float64" else dtype  # Keras casts these itself


def by_column(structure: Any, columns: Sequence[str], parameter: str, role: str) -> list[Any]:
    """Return the part of a model's inputs or outputs for each column: a dict's by name, else in order."""
    parts: list[Any] = keras.tree.flatten(structure)
    if len(parts) != len(columns):
        raise ValueError(f"the model has {len(parts)} {role}(s), but {parameter} is {list(columns)}")
    if not isinstance(structure, Mapping) or len(parts) == 1:
        return parts
    if set(structure) != set(columns):
        raise ValueError(
            f"the model's {role}s are a dict, so {parameter} must be its keys {sorted(structure)}, "
            f"not {list(columns)}"
        )
    return [structure[column] for column in columns]


def like(structure: Any, columns: Sequence[str], parts: Sequence[Any]) -> Any:
    """Undo `by_column`."""
    if not isinstance(structure, list | tuple | Mapping):
        return parts[0]
    if isinstance(structure, Mapping) and len(parts) > 1:
        return dict(zip(columns, parts, strict=True))
    return keras.tree.pack_sequence_as(structure, list(parts))


def blank_rows(features: Sequence[TensorSpec], rows: int = 2) -> list[Any]:
    """Return a batch of each feature, with zeros or empty strings."""
    return [
        np.full((rows, *(spec.shape or ())[1:]), *(("", object) if spec.dtype == TEXT else (0, spec.dtype)))
        for spec in features
    ]
