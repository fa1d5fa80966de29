"""A gradient tape whose gradients are reduced across ranks."""

import dataclasses
import functools
import math
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from roundel._comm import collectives, member, session
from roundel._comm.calls import Call, Kind
from roundel._comm.compression import Compression, Compressor, check_compression
from roundel._comm.ops import Average, Max, choose_op
from roundel._comm.process_sets import ProcessSet, global_process_set, refuse
from roundel._graphs.tensorflow import size_of
from roundel.tensorflow._collectives import reduce_mixed

_NAME = "DistributedGradientTape"
_ABSENT, _SPARSE, _DENSE = range(3)  # where the ranks' gradients differ in kind, the last of these counts

Pairs = list[tuple[Any, Any]]


@dataclasses.dataclass
class _Settings:
    call: Call  # an allreduce, lacking only its tensors
    compression: Compressor
    sparse_as_dense: bool
    scales_local: bool
    local: list[Any] = dataclasses.field(default_factory=list)


class DistributedTape:
    """What a distributed tape has besides the members of `tf.GradientTape`."""

    __slots__ = ()
    _settings: _Settings

    def register_local_source(self, source: Any) -> None:
        """Leave this source's gradient unreduced. With `scale_local_gradients` it is divided by the size."""
        self._settings.local.append(source)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """Return the reduced gradients, in the structure of `sources`. They always match by position.

        One that only some ranks have counts as zeros on the others. One that none has stays None.
        """
        if isinstance(use_generic_names, str | tf.UnconnectedGradients):  # where a plain tape has it
            unconnected_gradients = use_generic_names
        plain = super().gradient(target, sources, output_gradients, unconnected_gradients)  # type: ignore[misc]
        flat = tf.nest.flatten(sources)
        return tf.nest.pack_sequence_as(plain, self._reduce(flat, tf.nest.flatten(plain)))

    def get_local_and_global_gradients(
        self, target: Any, sources: Any, output_gradients: Any = None, use_generic_names: bool = False
    ) -> tuple[Pairs, Pairs]:
        """Return the pairs of a source and its gradient: the local ones, and then the reduced ones."""
        flat, local = tf.nest.flatten(sources), set(map(_identity, self._settings.local))
        pairs = list(zip(flat, self.gradient(target, flat, output_gradients), strict=True))
        return (
            [pair for pair in pairs if _identity(pair[0]) in local],
            [pair for pair in pairs if _identity(pair[0]) not in local],
        )

    def _reduce(self, sources: list[Any], gradients: list[Any]) -> list[Any]:
        settings = self._settings
        members, local = settings.call.process_set, set(map(_identity, settings.local))
        if members.size() is None:
            refuse(members)
        if not members.included() or (members.size() == 1 and member.current() is None):
            return gradients
        shared = [i for i, source in enumerate(sources) if _identity(source) not in local]
        results = _reduced([sources[i] for i in shared], [gradients[i] for i in shared], settings)
        reduced = dict(zip(shared, results, strict=True))
        return [
            reduced[i] if i in reduced else _divided(gradient, members) if settings.scales_local else gradient
            for i, gradient in enumerate(gradients)
        ]


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Return `gradtape` as a tape whose `gradient` reduces over the ranks. A rank outside the set does not.

    `device_dense`, `device_sparse`, `num_groups` and `groups` have no effect: a step is always one call.
    """
    if not isinstance(gradtape, tf.GradientTape) or isinstance(gradtape, DistributedTape):
        raise ValueError(f"gradtape must be a plain tf.GradientTape, not {gradtape!r}")
    factor = gradient_predivide_factor
    if not 0 < factor < math.inf or (factor != 1 and op != Average):
        raise ValueError(
            f"gradient_predivide_factor must be positive, and needs op=Average, but is {factor!r}"
        )
    if num_groups != 0:
        warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=2)
        groups = num_groups if groups is None else groups
    if not (groups is None or isinstance(groups, list) or (isinstance(groups, int) and groups > 0)):
        raise ValueError(f"groups must be a positive integer or a list of lists of variables, not {groups!r}")
    call = Call(
        Kind.ALLREDUCE, (), _NAME, process_set, False, choose_op(op, None, process_set), 1 / factor, factor
    )
    wrapped: Any = object.__new__(_subclass(gradtape.__class__))
    wrapped.__dict__ = vars(gradtape)  # so that the two are one tape, recording or not
    compression = check_compression("compression", compression)
    wrapped._settings = _Settings(call, compression, sparse_as_dense, scale_local_gradients)
    return wrapped


def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """As `DistributedGradientTape`, but each rank trains its own weights in `local_layers`: one or more."""
    arguments = {name: value for name, value in locals().items() if name != "local_layers"}
    layers = [] if local_layers is None else tf.nest.flatten(local_layers)
    if not all(isinstance(layer, tf.keras.layers.Layer) for layer in layers):
        raise ValueError(f"local_layers must be a Keras layer or a list of them, not {local_layers!r}")
    tape = DistributedGradientTape(**arguments)
    for layer in layers:
        for weight in layer.trainable_weights:
            tape.register_local_source(weight)
    return tape


@functools.cache
def _subclass(base: type) -> type:
    return type(base.__name__, (DistributedTape, base), {"__slots__": ("_settings",)})


def _identity(source: Any) -> int:
    """A Keras variable and TensorFlow's variable in it are one source."""
    return id(getattr(source, "_value", source))


def _lasting_name(source: Any) -> str | None:
    """Unlike its `id`, no later variable gets it. A tensor has none."""
    return getattr(getattr(source, "_value", source), "_unique_id", None)


def _divided(gradient: Any, members: ProcessSet) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_divided(gradient.values, members), gradient.indices, gradient.dense_shape)
    return None if gradient is None else gradient / size_of(members, gradient)


def _reduced(sources: list[Any], gradients: list[Any], settings: _Settings) -> list[Any]:
    sparse = _DENSE if settings.sparse_as_dense else _SPARSE
    own = [_ABSENT if g is None else sparse if isinstance(g, tf.IndexedSlices) else _DENSE for g in gradients]
    kinds = _agreed(own, sources, settings.call.process_set)
    sent = {i: _as(kind, gradients[i], sources[i]) for i, kind in enumerate(kinds) if kind != _ABSENT}
    dense = {i: each for i, each in sent.items() if kinds[i] == _DENSE}
    slices = {i: each for i, each in sent.items() if kinds[i] == _SPARSE}
    # This shape says which they are, so ranks whose graphs have come to differ in that disagree.
    marker = tf.zeros([0, zlib.crc32(bytes(kinds))], tf.int64)
    call, compression = settings.call._replace(tensors=[*dense.values(), marker]), settings.compression
    found = dict(zip(dense, reduce_mixed(call, compression), strict=False))
    call = call._replace(tensors=[*slices.values()], prescale=1.0, postscale=1.0)
    found |= zip(slices, reduce_mixed(call, compression), strict=True)
    return [found.get(i) for i in range(len(sources))]


def _agreed(own: list[int], sources: Sequence[Any], members: ProcessSet) -> list[int]:
    """Return the kind of each reduced gradient.

    One rank alone may trace again, as for a short last batch, so graphs settle this at their first trace.
    An elastic job's newcomer would trace alone too.
    """

    def exchanged() -> list[int]:
        kinds = np.array(own, np.int8)
        return list(collectives.allreduce_(kinds, None, f"{_NAME}.kinds", Max, process_set=members).tolist())

    if tf.executing_eagerly():
        return exchanged()
    if member.current() is not None:
        return own
    key = members.process_set_id, tuple(map(_lasting_name, sources))
    settled = session.current().settled
    if key not in settled:
        settled[key] = own, exchanged()
    first, agreed = settled[key]
    return agreed if own == first else own


def _as(kind: int, gradient: Any, source: Any) -> Any:
    if kind == _DENSE:
        return tf.zeros_like(source) if gradient is None else tf.convert_to_tensor(gradient)
    if gradient is None:
        nothing = tf.zeros([0, *source.shape[1:]], source.dtype)
        return tf.IndexedSlices(nothing, tf.zeros([0], tf.int64), tf.shape(source))
    return tf.IndexedSlices(gradient.values, tf.cast(gradient.indices, tf.int64), gradient.dense_shape)
