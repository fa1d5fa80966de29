"""Trying a batch on the driver, so that a layer of the wrong size does not wait for the workers.

The copy that is tried has shapes and no values, so it costs nothing and no row is seen twice. Only if that
fails over a size are zeros tried, which give torch's usual message. Both run in a fork, as `forward` may fill
a cache.
"""

import dis
import math
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import nn

from roundel._data.leaves import Kind, is_list
from roundel._data.schema import find
from roundel._fit.forked import ask_fork
from roundel._fit.plan import Plan
from roundel._fit.tensors import TensorSpec
from roundel._frameworks.torch import modules, pickler, pickling
from roundel._frameworks.torch.objective import Objective
from roundel._job.engine import Source

_SECONDS = 2.0
_MISMATCH = re.compile(r"shape|size|\bdim|channels|(keyword|positional) argument", re.IGNORECASE)


class _WithoutValues(pickler.Pickler):
    def reduce_memory(self, block: torch.UntypedStorage) -> pickler.Reduction:
        return _no_memory, (block.nbytes(),)


def _no_memory(size: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device="meta")


def try_batch(model: nn.Module, objective: Objective, plan: Plan, source: Source) -> None:
    """Raise ValueError if the model cannot take the features' shapes. In any doubt, the workers find out."""
    assert source.schema is not None
    rows = source.engine.first_rows(source, plan.columns)
    shapes = {spec.key: _shape_of(spec, source.schema, rows) for spec in plan.tensors}
    if None in shapes.values() or any(isinstance(each, torch.jit.ScriptModule) for each in model.modules()):
        return

    def mismatch() -> str | None:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        copies = pickling.loads(pickling.dumps({"model": model, "objective": objective}, _WithoutValues))
        first = _mismatch(copies["model"], copies["objective"], shapes, plan, "meta")
        return (
            _mismatch(model, objective, shapes, plan, "cpu")
            if first and "meta" not in first.lower()
            else None
        )

    if error := ask_fork(mismatch, _SECONDS):
        described = {spec.name: [-1, *(shapes[spec.key] or ())] for spec in [*plan.features, *plan.labels]}
        given = ", with input_shapes as given" if any(spec.shape for spec in plan.features) else ""
        raise ValueError(f"the model cannot take a batch of the shapes {described}{given}: {error}")


@torch.no_grad()
def _mismatch(
    model: nn.Module, objective: Objective, shapes: Mapping[str, Any], plan: Plan, device: str
) -> str | None:
    modules.start_training(model)
    objective.attach(model, plan)
    is_torchs = all(getattr(loss, "__module__", "").startswith("torch.") for loss in objective.losses)
    with torch.device(device), torch.compiler.set_stance("force_eager"):
        dtypes = {spec.key: getattr(torch, spec.dtype or "int64") for spec in plan.tensors}
        batch = {
            key: torch.zeros(plan.batch_size, *shapes[key], dtype=dtype) for key, dtype in dtypes.items()
        }
        arguments, labels, weights = objective.unpack(batch)
        try:
            result = model(*arguments.args, **arguments.keywords)
            if is_torchs:
                objective.judge(result, labels, weights)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            return str(error) if _MISMATCH.search(str(error)) and _is_from_torch(error) else None
    return None


def _is_from_torch(error: Exception) -> bool:
    """Whether it was not the user's own `raise`, which may go by the values or the rank."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    assert last is not None
    is_raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return not is_raised or last.tb_frame.f_globals.get("__name__", "").partition(".")[0] == "torch"


def _shape_of(spec: TensorSpec, schema: pa.Schema, rows: pa.Table | None) -> tuple[int, ...] | None:
    """Return that of one row, if the parameters, the types or the first rows tell."""
    if spec.shape:
        return spec.shape[1:]
    found = []
    for leaf in (leaf for name in spec.columns for leaf in find(name, schema)):
        dims: list[Any] = list(leaf.dims if leaf.tensor is None else (*leaf.dims[:-1], *leaf.tensor))
        if dims == [None] and rows is not None and is_list(rows.schema.field(leaf.path[0]).type):
            lengths = pc.list_value_length(rows[leaf.path[0]]).unique().to_pylist()
            dims = lengths if len(lengths) == 1 and leaf.kind is not Kind.VECTOR else dims
        if None in dims or pa.types.is_null(leaf.type):
            return None
        found.append(tuple(dims))
    return found[0] if len(found) == 1 and not spec.side_by_side else (sum(map(math.prod, found)),)
