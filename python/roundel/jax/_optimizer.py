"""Making an Optax optimizer average its gradients across ranks."""

from typing import Any

from roundel._comm.compression import Compression, Compressor, check_compression
from roundel._comm.ops import Average, Sum
from roundel._comm.process_sets import ProcessSet, global_process_set
from roundel.jax._collectives import allreduce


def DistributedOptimizer(
    optimizer: Any,
    *,
    op: int = Average,
    name: str | None = "optimizer",
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return an Optax transformation that reduces the gradients in one call, and gives them to `optimizer`.

    Its state is that of `optimizer`. The keywords `value` and `grad` of `update` are reduced too. A rank
    outside `process_set` uses its own gradients. It neither scales the rate nor broadcasts the parameters.
    """
    import optax

    if not isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps):
        raise ValueError(f"optimizer must be an Optax transformation, not {optimizer!r}")
    if op not in (Average, Sum):
        raise ValueError(f"op must be Average or Sum, not {op!r}")
    inner, compression = (
        optax.with_extra_args_support(optimizer),
        check_compression("compression", compression),
    )

    def update(updates: Any, state: Any, params: Any = None, **others: Any) -> Any:
        if "value_fn" in others:
            raise ValueError("a line search would take other steps on each rank, so value_fn is refused")
        shared = {key: others[key] for key in ("value", "grad") if key in others}
        if process_set.included() is not False:
            updates, shared = allreduce(
                (updates, shared), op, name=name, compression=compression, process_set=process_set
            )
        return inner.update(updates, state, params, **others | shared)

    return optax.GradientTransformationExtraArgs(inner.init, update)
