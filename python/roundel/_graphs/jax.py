"""JAX's primitive for a collective, and its gradients.

XLA may run a program's calls in any order, so the ranks need another way to pair them. A call with a name has
that. One without is an ordered effect, which is safe anywhere, but makes JAX start the program from Python.
"""

import collections
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core, effects
from jax.extend.core import Primitive
from jax.interpreters import mlir

from roundel import _core
from roundel._comm import session
from roundel._comm.calls import Call, Kind, run
from roundel._comm.ops import Average, Sum
from roundel._comm.process_sets import native_of
from roundel._graphs import calls

_TARGET = "roundel_collective"
_ORDERED = "jax"  # the name of all calls that have none, which keeps them apart from those of other threads


class _InOrder(effects.Effect):
    def __repr__(self) -> str:
        return "RoundelCollective"


_IN_ORDER = _InOrder()
for _allowed in (
    "ordered",
    "lowerable",
    "control_flow_allowed",
    "remat_allowed",
    "custom_derivatives_allowed",
):
    getattr(effects, f"{_allowed}_effects").add_type(_InOrder)

jax.ffi.register_ffi_target(_TARGET, _core.xla_handler(), platform="cpu")
calls.connect()


def check_width(value: Any) -> None:
    """Refuse integers that JAX would cut to 32 bits without a word."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu" and value.dtype.itemsize == 8:
        held = jax.dtypes.canonicalize_dtype(value.dtype)
        if not np.array_equal(value.astype(held), value):
            raise ValueError(f"an integer is too large for JAX's {held}: set JAX_ENABLE_X64=1")


def as_array(value: Any) -> Any:
    check_width(value)
    return jnp.asarray(value)


def collective(call: Call, is_weighted: bool = False) -> list[Any]:
    """Return the call's results, eagerly or under any of `jit` and `grad`."""
    native_of(call.process_set)
    arrays = list(map(as_array, call.tensors))
    for each in arrays:
        if each.dtype.name not in _core.DTYPE_NAMES:
            raise ValueError(f"collectives do not support the dtype {each.dtype}")
        if not call.keeps_shape and not each.ndim:
            raise ValueError("this collective needs arrays with at least one dimension")
    return list(_differentiable(call._replace(tensors=()), is_weighted, *arrays)) if arrays else []


def _bind(call: Call, is_weighted: bool, *arrays: Any) -> tuple[Any, ...]:
    # JAX lowers equal equations once, and then two calls would share a name.
    return tuple(_primitive.bind(*arrays, call=call, is_weighted=is_weighted, site=object()))


def _eagerly(*arrays: Any, call: Call, **_: Any) -> list[Any]:
    on_host = list(map(np.asarray, arrays))
    session.catch_up()
    results = run(call._replace(tensors=on_host, name=call.name or _ORDERED)).tensors
    return [
        jax.device_put(new, old.sharding if old.committed else None)
        for new, old in zip(results, map(jnp.asarray, arrays), strict=True)
    ]


@functools.cache
def _expect_programs(process: int) -> None:
    """JAX returns from a program before it has run. They run in order, so one more waits for all."""
    empty = jax.jit(lambda: jnp.zeros(()), out_shardings=_on_cpu())
    compiled = functools.cache(lambda: empty.lower().compile())

    def wait() -> None:
        if session.is_initialized() and os.getpid() == process:
            with jax.disable_jit(False):
                compiled()().block_until_ready()

    session.backlogs.append(wait)


def _on_cpu() -> Any:
    return jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])


def _shapes(*arrays: Any, call: Call, **_: Any) -> tuple[list[Any], set[Any]]:
    native = native_of(call.process_set)
    size = len(native.ranks)

    def result(array: Any) -> Any:
        if call.keeps_shape:
            return jax.core.ShapedArray(array.shape, array.dtype)
        rows, *rest = array.shape
        if call.kind == Kind.REDUCESCATTER:
            rows = rows // size + (native.index < rows % size)
        return jax.core.ShapedArray(
            (rows * size if call.kind == Kind.ALLGATHER else rows, *rest), array.dtype
        )

    return list(map(result, arrays)), {_IN_ORDER} if call.name is None else set()


def _lower(context: Any, *operands: Any, call: Call, is_weighted: bool, site: object) -> Any:
    module = context.module_context
    if tuple(module.platforms) != ("cpu",) or getattr(module.axis_context, "num_devices", 0) != 1:
        raise NotImplementedError("under jit a collective runs only on one CPU device; call it outside jit")
    _expect_programs(os.getpid())
    in_place = {i: i for i in range(len(operands) * call.keeps_shape)}  # XLA copies one that is still needed
    rule = jax.ffi.ffi_lowering(_TARGET, has_side_effect=True, operand_output_aliases=in_place)
    if call.name is not None:
        uses = module.cached_primitive_lowerings.setdefault(_TARGET, collections.Counter())
        uses[call.name] += 1
        name = call.name if uses[call.name] == 1 else f"{call.name}.{uses[call.name]}"
        return rule(context, *operands, call=calls.text_of(call._replace(name=name), False, is_weighted))
    token = core.abstract_token
    with_token = context.replace(avals_in=[*context.avals_in, token], avals_out=[*context.avals_out, token])
    text = calls.text_of(call._replace(name=_ORDERED), True, is_weighted)
    *results, passed_on = rule(with_token, *operands, context.tokens_in.get(_IN_ORDER), call=text)
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_IN_ORDER: passed_on})))
    return results


_primitive = Primitive(_TARGET)
_primitive.multiple_results = True
_primitive.def_impl(_eagerly)
_primitive.def_effectful_abstract_eval(_shapes)
mlir.register_lowering(_primitive, _lower)


def _backward(call: Call, _: bool, inputs: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...]:
    """Return the true gradient of the sum of all ranks' losses, as JAX's own collectives do."""
    if call.op not in (Average, Sum):
        raise NotImplementedError("a reduction has a gradient only with op=Average or op=Sum")
    wanted = [i for i, each in enumerate(incoming) if jnp.issubdtype(each.dtype, jnp.inexact)]
    back = call._replace(tensors=[incoming[i] for i in wanted], name=call.name and f"{call.name}.gradient")
    size = len(native_of(call.process_set).ranks)
    if call.kind == Kind.BROADCAST:
        totals = collective(back._replace(kind=Kind.ALLREDUCE, root=0))
        # If XLA saw this constant, the root's program would differ, and might order its calls otherwise.
        is_root = jax.lax.optimization_barrier(jnp.asarray(session.rank() == call.root))
        found = [jnp.where(is_root, each, 0) for each in totals]
    elif call.kind == Kind.ALLGATHER:
        if any(len(incoming[i]) != len(inputs[i]) * size for i in wanted):
            raise ValueError("allgather has a gradient only if every rank gives as many rows")
        found = collective(back._replace(kind=Kind.REDUCESCATTER))
    elif call.kind == Kind.REDUCESCATTER:
        factor = call.prescale * call.postscale / (size if call.op == Average else 1)
        found = [each * factor for each in _regathered(back, [len(inputs[i]) for i in wanted], size)]
    else:
        found = collective(back)
    return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(incoming))))


def _regathered(call: Call, totals: list[int], size: int) -> list[Any]:
    """Join shares of `totals` rows. The last ranks' may be a row short, so they travel padded."""
    padded = [
        jnp.pad(each, [(0, -(-rows // size) - len(each)), *[(0, 0)] * (each.ndim - 1)])
        for each, rows in zip(call.tensors, totals, strict=True)
    ]
    gathered = collective(Call(Kind.ALLGATHER, padded, call.name, call.process_set))
    return [
        jnp.concatenate(
            [part[: rows // size + (i < rows % size)] for i, part in enumerate(jnp.split(each, size))]
        )
        for each, rows in zip(gathered, totals, strict=True)
    ]


def _forward(call: Call, is_weighted: bool, *arrays: Any) -> tuple[Any, list[Any]]:
    """The backward pass needs only the inputs' numbers of rows."""
    return _differentiable(call, is_weighted, *arrays), [jnp.empty((*each.shape[:1], 0)) for each in arrays]


_differentiable: Any = functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))(_bind)
_differentiable.defvjp(_forward, _backward)
