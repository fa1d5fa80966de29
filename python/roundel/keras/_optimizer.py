"""`DistributedOptimizer`, and the functions that make one."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import keras

from roundel._comm.calls import Call, Kind
from roundel._comm.compression import Compression, Compressor, check_compression
from roundel._comm.ops import Average, Sum
from roundel._comm.process_sets import ProcessSet, global_process_set
from roundel.keras._hook import Hook, hook_of
from roundel.keras._reducer import Reducer


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: Any = None,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Make `optimizer` reduce its gradients over the ranks before it applies them, and return it.

    It keeps its class and its state, and gains `register_local_var(variable)`, which leaves one out.

    Args:
        name: what its collectives are called in errors and in the timeline.
        compression: how dense gradients travel.
        sparse_as_dense: reduce TensorFlow's `IndexedSlices` as dense tensors, in place of gathering them.
        gradient_predivide_factor: divide by this before the sum, and by the rest of the rank count after it.
        op: Average or Sum.
        backward_passes_per_step: sum this many batches' gradients on each rank for one update.
        average_aggregated_gradients: divide that sum by the number of batches.
        process_set: the ranks that reduce. Any other rank applies its own gradients.
        scale_local_gradients: divide the gradients of local variables by the size of the process set.

    `device_dense`, `device_sparse`, `num_groups` and `groups` have no effect: a step is always one call.
    """
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(f"optimizer must be an instance of keras.optimizers.Optimizer, not {optimizer!r}")
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if hook_of(optimizer) or hook_of(inner):
        raise ValueError("optimizer is a DistributedOptimizer already")
    if op not in (Average, Sum):
        raise ValueError(f"op must be Average or Sum, not {op!r}")
    factor: Any = gradient_predivide_factor
    if not isinstance(factor, Real) or not 0 < float(factor) < math.inf:
        raise ValueError(f"gradient_predivide_factor must be a positive number, not {factor!r}")
    if factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=Average")
    passes = backward_passes_per_step
    if not _is_count(passes):
        raise ValueError(f"backward_passes_per_step must be an integer of at least 1, not {passes!r}")
    if passes > 1 and inner.gradient_accumulation_steps:
        raise ValueError(
            "give backward_passes_per_step or the optimizer's gradient_accumulation_steps, not both"
        )
    if num_groups != 0:
        warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=2)
        groups = num_groups if groups is None else groups
    if not (groups is None or isinstance(groups, list) or _is_count(groups)):
        raise ValueError(f"groups must be a positive integer or a list of lists of variables, not {groups!r}")
    if not isinstance(process_set, ProcessSet):
        raise ValueError(f"process_set must be a ProcessSet, not {process_set!r}")
    compression = check_compression("compression", compression)

    name = name or f"Distributed{type(inner).__name__}"
    call = Call(Kind.ALLREDUCE, (), name, process_set, False, op, 1 / float(factor), float(factor))
    reducer = Reducer(call, compression, bool(sparse_as_dense))
    Hook(reducer, passes, bool(average_aggregated_gradients), bool(scale_local_gradients)).attach(optimizer)
    return optimizer


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """As `DistributedOptimizer`, but each rank trains its own weights in `local_layers`: one, or a list."""
    layers = [] if local_layers is None else keras.tree.flatten(local_layers)
    if not all(isinstance(layer, keras.layers.Layer) for layer in layers):
        raise ValueError(f"local_layers must be a Keras layer or a list of them, not {local_layers!r}")
    DistributedOptimizer(
        optimizer,
        name,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    hook = hook_of(optimizer)
    assert hook
    hook.local_layers += layers
    return optimizer


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Compressor = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Load a saved Keras model, with its optimizer made distributed and that optimizer's state kept.

    `custom_optimizers` lists the classes that are not Keras's own. `legacy_opts` has no effect.
    """
    known = {kind.__name__: kind for kind in custom_optimizers or ()} | dict(custom_objects or {})
    model = keras.saving.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
    return model


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0
