"""torch's collectives in terms of the core's.

Each method checks its arguments and returns the action that runs the collective. Tensors travel flat, since
torch lets ranks differ in shape.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed import ReduceOp

from roundel import _core
from roundel._comm import ops
from roundel._comm.calls import Call, Kind, Outcome, run
from roundel._errors import HorovodInternalError
from roundel.torch._adapter import is_wrapper, unwrapped

Action = Callable[[], object]
Tensors = Sequence[torch.Tensor]

_CORE_OPS = {
    ReduceOp.SUM: ops.Sum,
    ReduceOp.AVG: ops.Average,
    ReduceOp.MIN: ops.Min,
    ReduceOp.MAX: ops.Max,
    ReduceOp.PRODUCT: ops.Product,
    ReduceOp.PREMUL_SUM: ops.Sum,
}
_BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
_SUM = Call(Kind.ALLREDUCE, in_place=True, op=ops.Sum)
_CORE_DTYPES = {getattr(torch, name) for name in _core.DTYPE_NAMES}
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Operations:
    def __init__(self, native: _core.ProcessSet) -> None:
        self._native = native
        self._rank = native.index
        self._size = len(native.ranks)

    def allreduce(self, tensors: Tensors, op: ReduceOp) -> Action:
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self._allreduce_sparse(tensors[0], op)
        kind = _checked(op, tensors)

        def action() -> None:
            if kind == ReduceOp.SUM and self._run_as_is(_SUM, tensors):
                return
            flats = [flat(tensor) for tensor in tensors]
            self._reduce_in_place(flats, op, kind)
            _write_back(tensors, flats)

        return action

    def reduce(self, tensor: torch.Tensor, root: int, op: ReduceOp) -> Action:
        self._require_rank(root)
        kind = _checked(op, [tensor])

        def action() -> None:
            values = flat(tensor) if root == self._rank else flat(tensor).clone()
            self._reduce_in_place([values], op, kind, root)
            if root == self._rank:
                write_back(tensor, values)

        return action

    def broadcast(self, tensors: Tensors, root: int) -> Action:
        self._require_rank(root)

        def action() -> None:
            call = Call(Kind.BROADCAST, in_place=True, root=root)
            if self._run_as_is(call, tensors):
                return
            flats = [flat(tensor) for tensor in tensors]
            run(call._replace(tensors=flats), self._native)
            if root != self._rank:
                _write_back(tensors, flats)

        return action

    def allgather(self, outputs: Sequence[Tensors | torch.Tensor], inputs: Tensors) -> Action:
        """An output is one tensor for all ranks' values, or a tensor for each."""
        if len(outputs) != len(inputs):
            raise ValueError(f"all_gather has {len(inputs)} inputs, but {len(outputs)} outputs")
        expected = []
        for output, tensor in zip(outputs, inputs, strict=True):
            expected += (counts := self._counts(output, tensor, "output"))
            _require_count("this rank's part of the output", counts[self._rank], tensor.numel())

        def action() -> None:
            outcome = self._run(Kind.ALLGATHER, [flat(tensor) for tensor in inputs])
            self._require_received(outcome.splits, expected)
            for output, gathered in zip(outputs, outcome.tensors, strict=True):
                fill(output, gathered)

        return action

    def gather(self, output: Tensors | torch.Tensor, tensor: torch.Tensor, root: int) -> Action:
        self._require_rank(root)
        sent = [tensor.numel() if rank == root else 0 for rank in range(self._size)]
        if root != self._rank:
            return self._exchange([], [0] * self._size, tensor, sent, root)
        return self._exchange(output, self._counts(output, tensor, "output"), tensor, sent, root)

    def scatter(self, output: torch.Tensor, inputs: Tensors, root: int) -> Action:
        self._require_rank(root)
        expected = [output.numel() if rank == root else 0 for rank in range(self._size)]
        if root != self._rank:
            return self._exchange(output, expected, output.new_empty(0), [0] * self._size, root)
        return self._exchange(output, expected, inputs, self._counts(inputs, output, "input"), root)

    def alltoall(self, outputs: Tensors, inputs: Tensors) -> Action:
        like = next(itertools.chain(inputs, outputs), torch.empty(0))
        sent = self._counts(inputs, like, "input")
        return self._exchange(outputs, self._counts(outputs, like, "output"), inputs, sent)

    def alltoall_rows(
        self, output: torch.Tensor, tensor: torch.Tensor, received: Sequence[int], sent: Sequence[int]
    ) -> Action:
        _require_dtype([output], tensor, "output")
        expected = self._row_counts(output, received, "output")
        return self._exchange(output, expected, tensor, self._row_counts(tensor, sent, "input"))

    def reducescatter(
        self, outputs: Tensors, inputs: Sequence[Tensors | torch.Tensor], op: ReduceOp
    ) -> Action:
        if len(outputs) != len(inputs):
            raise ValueError(f"reduce_scatter has {len(inputs)} inputs, but {len(outputs)} outputs")
        kind = _checked(op, outputs)
        shares = [self._counts(each, output, "input") for each, output in zip(inputs, outputs, strict=True)]
        for counts, output in zip(shares, outputs, strict=True):
            _require_count("this rank's part of the input", counts[self._rank], output.numel())

        def action() -> None:
            flats = [_joined(each) for each in inputs]
            if kind in _BITWISE or kind == ReduceOp.PREMUL_SUM or any(min(n) != max(n) for n in shares):
                flats = [values.clone() for values in flats]
                self._reduce_in_place(flats, op, kind)
                parts = [values.split(n)[self._rank] for values, n in zip(flats, shares, strict=True)]
            else:
                parts = self._run(Kind.REDUCESCATTER, flats, op=_CORE_OPS[kind]).tensors
            for output, part in zip(outputs, parts, strict=True):
                fill(output, part)

        return action

    def barrier(self) -> Action:
        return functools.partial(self._native.run, Call(Kind.BARRIER), [], [], None)

    def _run(self, kind: int, tensors: Tensors, **fields: Any) -> Outcome:
        return run(Call(kind, tensors, **fields), self._native)

    def _run_as_is(self, call: Call, tensors: Tensors) -> bool:
        """Return whether the core could take the tensors as they are, as it does DDP's buckets."""
        vectors = [tensor for tensor in tensors if tensor.dim() == 1]
        return len(vectors) == len(tensors) and self._native.run(call, vectors, vectors, None) is not None

    def _reduce_in_place(self, flats: Tensors, op: ReduceOp, kind: Any, root: int = 0) -> None:
        """`root` changes no result, but ranks must agree on it."""
        if combine := _BITWISE.get(kind):
            gathered = self._run(Kind.ALLGATHER, flats, root=root)
            self._require_received(gathered.splits, [len(each) for each in flats for _ in range(self._size)])
            for values, everyone in zip(flats, gathered.tensors, strict=True):
                values.copy_(functools.reduce(combine, everyone.view(self._size, len(values))))
            return
        if kind == ReduceOp.PREMUL_SUM:
            factor = op.__getstate__()[1]  # type: ignore[index]
            for values in flats:
                values.mul_(factor)
        run(Call(Kind.ALLREDUCE, flats, in_place=True, op=_CORE_OPS[kind], root=root), self._native)

    def _allreduce_sparse(self, tensor: torch.Tensor, op: ReduceOp) -> Action:
        if _checked(op, [tensor]) != ReduceOp.SUM:
            raise ValueError("a sparse tensor can only be reduced with ReduceOp.SUM")

        def action() -> None:
            mine = tensor.detach().coalesce()
            # The third tensor has no rows. It makes ranks that disagree on the shape fail.
            parts = [mine._indices().T, mine._values(), mine._indices().new_empty(0, *mine.shape)]
            indices, values, _ = self._run(Kind.ALLGATHER, parts).tensors
            total = torch.sparse_coo_tensor(indices.T, values, mine.shape, check_invariants=False)
            with torch.no_grad():
                tensor.copy_(total.coalesce())

        return action

    def _exchange(
        self,
        output: Tensors | torch.Tensor,
        expected: list[int],
        source: Tensors | torch.Tensor,
        sent: list[int],
        root: int = 0,
    ) -> Action:
        def action() -> None:
            outcome = self._run(Kind.ALLTOALL, [_joined(source)], splits=sent, root=root)
            self._require_received(outcome.splits, expected)
            fill(output, outcome.tensors[0])

        return action

    def _counts(self, parts: Tensors | torch.Tensor, like: torch.Tensor, role: str) -> list[int]:
        """Return the elements for each rank. One tensor holds as many for each as `like` has."""
        if isinstance(parts, torch.Tensor):
            _require_dtype([parts], like, role)
            _require_count(f"the {role}", parts.numel(), like.numel() * self._size)
            return [like.numel()] * self._size
        if len(parts) != self._size:
            raise ValueError(
                f"the {role} list has {len(parts)} tensors, but the group has {self._size} ranks"
            )
        _require_dtype(parts, like, role)
        return [part.numel() for part in parts]

    def _row_counts(self, tensor: torch.Tensor, rows: Sequence[int], role: str) -> list[int]:
        total = tensor.shape[0] if tensor.dim() else 1
        shares = rows or [total // self._size] * self._size
        if len(shares) != self._size or sum(shares) != total or min(shares) < 0:
            how = f"as {list(rows)}" if rows else "equally"
            raise ValueError(f"the {role}'s {total} rows cannot be split {how} among {self._size} ranks")
        return [count * math.prod(tensor.shape[1:]) for count in shares]

    def _require_rank(self, rank: int) -> None:
        if not 0 <= rank < self._size:
            raise ValueError(f"the root must be a rank from 0 to {self._size - 1}, not {rank}")

    def _require_received(self, received: list[int], expected: list[int]) -> None:
        for position, (came, room) in enumerate(zip(received, expected, strict=True)):
            if came != room:
                sender = position % self._size
                raise HorovodInternalError(
                    f"rank {sender} sent {came} elements, but rank {self._rank} expected {room}"
                )


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values as a vector that autograd does not watch: a view if possible, else a copy."""
    values = unwrapped(tensor) if is_wrapper(tensor) else tensor.data
    if not _is_plain(values):
        values = values.clone(memory_format=torch.contiguous_format)
    if values.dim() != 1:
        values = values.view(-1)
    return values if values.dtype in _CORE_DTYPES else values.view(_CARRIERS[values.itemsize])


def fill(target: Tensors | torch.Tensor, values: torch.Tensor) -> None:
    """Copy a vector into a tensor, or into several in turn."""
    if isinstance(target, torch.Tensor):
        target.data.copy_(
            (values if values.dtype == target.dtype else values.view(target.dtype)).view(target.shape)
        )
    elif target:
        for part, share in zip(target, values.split([part.numel() for part in target]), strict=True):
            fill(part, share)


def write_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Give a tensor the changes to what `flat` returned for it."""
    if is_wrapper(tensor) or values.data_ptr() != tensor.data_ptr():
        fill(tensor, values)


def settle(tensor: torch.Tensor) -> None:
    """Wait for the functional collective that makes the tensor, if any. Only the caller's thread may."""
    if is_wrapper(tensor) and hasattr(tensor, "trigger_wait"):
        tensor.trigger_wait()


def _is_plain(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided:
        raise ValueError(f"only all_reduce takes a sparse tensor, and only a COO one, not {tensor.layout}")
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _joined(source: Tensors | torch.Tensor) -> torch.Tensor:
    if isinstance(source, torch.Tensor):
        return flat(source)
    flats = [flat(part) for part in source]
    return torch.cat(flats, out=flats[0].new_empty(sum(map(len, flats))))  # with `out`, autocast stays away


def _write_back(tensors: Tensors, flats: Tensors) -> None:
    for tensor, values in zip(tensors, flats, strict=True):
        write_back(tensor, values)


def _checked(op: ReduceOp, tensors: Tensors) -> Any:
    kind: Any = getattr(op, "op", op)
    for tensor in tensors:
        inexact = tensor.is_floating_point() or tensor.is_complex()
        if tensor.dtype not in _CORE_DTYPES or (
            kind not in _CORE_OPS if inexact else kind == ReduceOp.PREMUL_SUM
        ):
            raise ValueError(f"ReduceOp.{kind.name} is not defined for {tensor.dtype}")
    return kind


def _require_dtype(tensors: Tensors, like: torch.Tensor, role: str) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise ValueError(f"the {role} must have the dtype {like.dtype}, not {tensor.dtype}")


def _require_count(what: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise ValueError(f"{what} must have {wanted} elements, not {found}")
