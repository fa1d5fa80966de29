"""A step of a torch module, taken once for each virtual worker. Lightning shares it."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from roundel._fit.epochs import Batch
from roundel._fit.virtual.turns import Turn
from roundel._frameworks.torch import agreement, pickler
from roundel._frameworks.torch.averaging import hooks_off
from roundel._frameworks.torch.carried import Carried, Left, plain
from roundel._job.failure import InputError
from roundel.torch import SyncBatchNorm

T = TypeVar("T")


def refuse_layers(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, SyncBatchNorm | nn.SyncBatchNorm):
            raise InputError(
                f"with virtual_workers a step cannot call a collective, as the SyncBatchNorm {name!r} does"
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise InputError(
                f"with virtual_workers a step cannot change weights, as max_norm does in {name!r}"
            )


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """Zero leaves them as they are."""
    before = torch.get_num_threads()
    if count:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count:
            torch.set_num_threads(before)


def seeder(device: torch.device) -> Callable[[int], object]:
    """`torch.manual_seed` would take a large part of a small step."""
    if device.type == "cpu":
        return torch.default_generator.manual_seed
    generators = torch.default_generator, torch.cuda.default_generators[device.index]
    return lambda seed: [each.manual_seed(seed) for each in generators]


class VirtualSteps:
    def __init__(
        self, holders: Sequence[nn.Module], device: torch.device, ignored: Collection[str] = ()
    ) -> None:
        """`holders` are the model, and then whatever else a step may change."""
        self.left: list[Left] = []  # by the latest step
        self._holders, self._device, self._ignored = holders, device, ignored
        self._seed = seeder(device)
        self._surveyed: object = None
        self._checked = set[int]()  # training and validation, each at its first step

    def take(
        self, turn: Turn, work: Callable[[Batch], tuple[T, float]], weights: Sequence[Tensor] = ()
    ) -> list[tuple[T, float]]:
        """Return what `work` gives for each virtual worker: a result, and how much its gradients count.

        The sum of those of `weights` then waits for `add_gradients`. Collective.
        """
        checks = turn.turns.side not in self._checked
        self._checked.add(turn.turns.side)
        if turn.step == 0 or self._surveyed is not turn.turns:
            self.carried, self._surveyed = Carried(self._holders, self._device, self._ignored), turn.turns
            self._hooked = {each for each in weights if pickler.hooks_of(each)}
        carried, tree, earlier = self.carried, turn.tree, [each.grad for each in weights]
        self._weights, self._tree, self._spent = weights, tree, [None] * len(weights)

        def own(worker: int, batch: Batch) -> tuple[T, float, tuple[Any, ...], dict[int, Tensor]]:
            nonlocal checks
            for each in weights:
                each.grad = None
            before, checks = self._fixed() if checks else None, False
            result, share = work(batch)
            if before is not None:
                self._check_unchanged(before)
            grads: list[Any] = [each.grad for each in weights]
            sparse = {}
            if tree.add(worker, grads, share):
                self._spent = grads
            else:
                sparse = {
                    i: g.coalesce().cpu() * share
                    for i, g in enumerate(grads)
                    if g is not None and g.is_sparse
                }
                if not tree.add(
                    worker, [None if g is None or g.is_sparse else plain(g) for g in grads], share
                ):
                    raise InputError("with virtual_workers every gradient must have one of the usual dtypes")
            return result, share, tuple(carried.take(worker == 0)), sparse

        carried.begin()
        with hooks_off(self._hooked) if self._hooked else contextlib.nullcontext():
            notes = turn.run(own, self._seed)
        self.left, self._sparse = [Left(*note[2]) for note in notes], [note[3] for note in notes if note[3]]
        carried.keep(self.left)
        for each, grad in zip(weights, earlier, strict=True):
            each.grad = grad
        return [note[:2] for note in notes]

    def add_gradients(self, factor: float) -> None:
        """A weight's hooks, such as one that clips, run now, and see the gradient of the whole batch."""
        weights, spent, self._spent = self._weights, self._spent, []
        totals: list[Any] = [
            None
            if not has
            else torch.empty(weight.shape, dtype=weight.grad_dtype, device="cpu")
            if g is None
            else g
            for weight, g, has in zip(weights, spent, self._tree.present(), strict=False)
        ]
        self._tree.read(totals, factor)
        totals += [None] * (len(weights) - len(totals))
        for i in {i for each in self._sparse for i in each}:
            parts = [each[i] for each in self._sparse if i in each]
            indices, values = (
                torch.cat([p._indices() for p in parts], 1),
                torch.cat([p._values() for p in parts]),
            )
            total = torch.sparse_coo_tensor(indices, values * factor, parts[0].shape, check_invariants=False)
            totals[i] = total.coalesce() if totals[i] is None else totals[i] + total.coalesce()
        for weight, total, own in zip(weights, totals, spent, strict=True):
            if total is None:
                continue
            if total is not own:  # fused optimizers need the weight's memory layout
                is_alike = total.is_sparse or (weight.is_cpu and weight.is_contiguous())
                total = (
                    total.to(weight.device)
                    if is_alike
                    else torch.empty_like(weight, dtype=total.dtype).copy_(total)
                )
            if weight.grad is None and not (self._hooked and weight in self._hooked):
                weight.grad = total
            else:
                torch.autograd.backward(weight, total)

    def _fixed(self) -> dict[str, Any]:
        model = self._holders[0]
        weights = {f"the parameter {name!r}": each for name, each in model.named_parameters()}
        names = map("the buffer {!r}".format, model.state_dict())
        return agreement.digests(weights | self.carried.large_tensors()) | dict.fromkeys(names, 0)

    def _check_unchanged(self, before: dict[str, Any]) -> None:
        if changed := [name for name, value in self._fixed().items() if before.get(name) != value]:
            raise InputError(
                f"the step makes or changes {changed[0]}, which virtual_workers cannot keep apart: "
                "pass a batch through the model first, and keep large state in persistent buffers"
            )
