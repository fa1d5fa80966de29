"""An optimizer's update, divided among the ranks: each takes a share of every large parameter.

The optimizer's own code does the update, on views of this rank's shares in place of the parameters. Their
state lies in `optimizer.state`, under those views.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from roundel import _core
from roundel._comm.calls import Call, Kind, run
from roundel._comm.process_sets import ProcessSet, native_of
from roundel.torch._wrappers import has_step_hooks

ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD),
)

_SMALLEST_SHARE = 8192  # elements; for fewer, a collective costs more than it saves
# On a CPU a share is updated in pieces of this many elements for each thread. An optimizer that is not fused
# makes several passes, which then find their values in the cache.
_PIECE = 1 << 17


def is_divisible(param: Tensor, ranks: int) -> bool:
    is_plain = type(param) in (Tensor, torch.nn.Parameter) and param.layout is torch.strided
    return (
        is_plain
        and param.is_floating_point()
        and param.is_contiguous()
        and param.numel() >= _SMALLEST_SHARE * ranks
    )


class _Share:
    """This rank's part of one parameter."""

    def __init__(self, param: Tensor, native: _core.ProcessSet) -> None:
        count, ranks = param.numel(), len(native.ranks)
        self._start, self._stop = (_core.share_start(count, native.index + i, ranks) for i in (0, 1))
        self._length = _PIECE * torch.get_num_threads() if param.is_cpu else count
        self.shape, self.pieces = param.shape, self.cut(param)

    def fits(self, param: Tensor) -> bool:
        """The program may have given it another shape or layout since."""
        return param.shape == self.shape and param.is_contiguous()

    def of(self, whole: Tensor) -> Tensor:
        return whole.detach().reshape(-1)[self._start : self._stop]

    def cut(self, whole: Tensor) -> Sequence[Tensor]:
        return torch.split(self.of(whole), self._length)


class Shares:
    def __init__(self, kind: type[optim.Optimizer], name: str, process_set: ProcessSet) -> None:
        """`kind` is one of ELEMENTWISE."""
        self._own_step = inspect.unwrap(kind.step, stop=lambda step: not hasattr(step, "hooked"))
        self._step = optim.Optimizer.profile_hook_step(self._update)
        self._name, self._process_set = f"{name}.shares", process_set
        self._shares: dict[Tensor, _Share] = {}
        self._state: object = None  # the optimizer's, as it was when they were cut

    def divided(self, optimizer: optim.Optimizer) -> Collection[Tensor]:
        """Return the parameters whose state is in shares."""
        if optimizer.state is not self._state:  # loading a state dict replaces it
            self._shares, self._state = {}, optimizer.state
        return self._shares.keys()

    def scattered(self, optimizer: optim.Optimizer) -> Collection[Tensor]:
        """Return those of which the next step needs only this rank's share of the gradient."""
        divided = () if has_step_hooks(optimizer) else self.divided(optimizer)
        return {param for param in divided if self._shares[param].fits(param)}

    def step(self, optimizer: optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """As `optimizer.step`, with its hooks, given reduced gradients. Collective."""
        return self._step(optimizer, *args, **kwargs)

    @torch.no_grad()
    def consolidate(self, optimizer: optim.Optimizer) -> None:
        """Make the state that of an ordinary optimizer. Collective."""
        for param in list(self.divided(optimizer)):
            self._join(optimizer.state, param)

    def _update(self, optimizer: optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        self.divided(optimizer)
        groups, updated = optimizer.param_groups, list[Tensor]()
        try:
            with torch.no_grad():
                optimizer.param_groups = [
                    group | {"params": self._in_pieces(optimizer.state, group["params"], updated)}
                    for group in groups
                ]
            self._own_step(optimizer)
        finally:
            optimizer.param_groups = groups
            for param in updated:
                for piece in self._shares[param].pieces:
                    piece.grad = None
        self._gather(updated)
        torch.autograd.graph.increment_version(updated)
        return loss

    def _in_pieces(self, state: Any, params: Sequence[Tensor], updated: list[Tensor]) -> list[Tensor]:
        """Return what the optimizer is to see of `params`. Those that are divided are added to `updated`."""
        native, seen = native_of(self._process_set), list[Tensor]()
        ranks = len(native.ranks)
        for param in params:
            if (grad := param.grad) is None:
                continue
            if param in self._shares and (grad.is_sparse or not self._shares[param].fits(param)):
                self._join(state, param)
            if grad.is_sparse or not is_divisible(param, ranks):
                seen.append(param)
                continue
            if (share := self._shares.get(param)) is None:
                share = self._shares[param] = _Share(param, native)
                _divide(state, param, share)
            # The program may have given the parameter other memory.
            for piece, values, its_grad in zip(share.pieces, share.cut(param), share.cut(grad), strict=True):
                piece.data, piece.grad = values, its_grad
            seen += share.pieces
            updated.append(param)
        return seen

    def _join(self, state: Any, param: Tensor) -> None:
        share = self._shares.pop(param)
        parts = [state.pop(piece, {}) for piece in share.pieces]
        for key, first in list(parts[0].items()):
            if not _follows(first, share.pieces[0]):
                state[param][key] = first
                continue
            whole = first.new_empty(share.shape)
            torch.cat([part.pop(key) for part in parts], out=share.of(whole))
            self._gather([whole])
            # Fused optimizers need the parameter's memory layout.
            fits = param.is_contiguous() or param.shape != share.shape
            state[param][key] = whole if fits else torch.empty_like(param, dtype=whole.dtype).copy_(whole)

    def _gather(self, tensors: list[Tensor]) -> None:
        """Fill each with every rank's share."""
        native = native_of(self._process_set)
        if here := [each for each in tensors if each.is_cpu]:
            run(
                Call(
                    Kind.BROADCAST,
                    here,
                    self._name,
                    self._process_set,
                    True,
                    root=native.ranks[0],
                    divided=len(here),
                )
            )
        for each in tensors:
            if not each.is_cpu:  # the GPUs' collectives know no shares
                mine = Call(Kind.ALLGATHER, [_Share(each, native).of(each)], self._name, self._process_set)
                each.detach().view(-1).copy_(run(mine).tensors[0])


def _follows(value: object, param: Tensor) -> bool:
    """Return whether this entry of a state has a value for each element. The others are such as a count."""
    return isinstance(value, Tensor) and value.shape == param.shape


def _divide(state: Any, param: Tensor, share: _Share) -> None:
    for key, value in state.pop(param, {}).items():
        parts = share.cut(value) if _follows(value, param) else [value] * len(share.pieces)
        for piece, part in zip(share.pieces, parts, strict=True):
            state[piece][key] = part.clone() if isinstance(part, Tensor) else part
