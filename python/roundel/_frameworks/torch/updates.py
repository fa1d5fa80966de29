"""Taking one training batch: Roundel's own way, or through the user's `train_minibatch_fn`."""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._comm.collectives import allreduce
from roundel._comm.compression import Compressor
from roundel._comm.objects import allgather_object, broadcast_object
from roundel._comm.state import size
from roundel._frameworks.torch import agreement, optimizers, stateful_metrics
from roundel._frameworks.torch.averaging import Averaging, hooked_weights
from roundel._frameworks.torch.calling import Arguments
from roundel._frameworks.torch.objective import Counted, Objective, total_of
from roundel._frameworks.torch.precision import Precision
from roundel._frameworks.torch.rates import Rates
from roundel._frameworks.torch.terms import weighted
from roundel.torch import DistributedOptimizer
from roundel.torch._optimizer import Distributed
from roundel.torch._shares import Shares

Tensors = dict[str, Any]
# Takes the outputs, the labels, the loss, and its parts if their terms are not the rows.
Record = Callable[[list[Tensor], list[Tensor], float, Counted], None]


@dataclasses.dataclass(kw_only=True)
class Updates:
    """A rank's gradients count `weight` times in the average. A rank without rows has weight 0."""

    model: nn.Module
    network: Callable[..., Any]  # the model, or its compiled form
    precision: Precision
    optimizer: Optimizer
    objective: Objective
    rates: Rates
    compression: Compressor
    batches_per_update: int

    def __post_init__(self) -> None:
        self._averaging: Averaging | None = None
        self._tables: dict[str, Any] = {}
        self._has_forwarded = size() == 1
        self._agreed_groups: int | None = None  # how many the optimizer had when the ranks last compared
        self._tokens: list[float] | None = None  # in each batch so far, if an update has several
        self._drifts = False  # whether an update leaves the ranks with different weights
        self.shares: Shares | None = None  # for this epoch

    def start_epoch(self) -> None:
        """A callback may have changed the model or the optimizer."""
        self._tables = agreement.renormed_tables(self.model)
        if size() > 1:
            self._follow_hooks()
        self.rates.multiply()

    def take(self, index: int, batch: Tensors, weight: float, record: Record) -> None:
        """Add the gradients of the epoch's batch number `index`."""
        self.begin(index)
        self._add_gradients(batch, weight, record)

    def begin(self, index: int) -> None:
        if index % self.batches_per_update == 0:
            optimizers.drop_gradients(self.optimizer)
            self._tokens = [] if self.objective.is_models and self.batches_per_update > 1 else None

    def update(self, is_last: bool) -> None:
        """Called after every `batches_per_update` batches, and after the epoch's last."""
        shares, averaging = self.shares, self._averaging
        if shares is not None and (is_last or not self._stays_equal()):
            self.consolidate()  # so that between epochs, all is as an ordinary update leaves it
            shares = None
        if averaging is not None:
            # Clipping needs whole gradients. With more than two terms, a share's sum has another order.
            needs_share = shares is not None and size() == 2 and not self.precision.clips
            averaging.before_step(shares.scattered(self.optimizer) if shares and needs_share else ())
            self._scale_new_groups()
        if self._tokens and any(self._tokens):
            self._even_out_tokens(self._tokens)
        if shares is None:
            self.precision.step(self.optimizer)
        else:
            self.precision.clip(self.optimizer)
            shares.step(self.optimizer)
        if averaging is not None:
            self._keep_equal(is_last)

    def consolidate(self) -> None:
        """Make the optimizer's state whole. Collective."""
        if self.shares is not None:
            self.shares.consolidate(self.optimizer)

    def _stays_equal(self) -> bool:
        """Return whether an update has shown that only gradients change the weights."""
        return self._agreed_groups is not None and not (self._drifts or self._tables)

    def _follow_hooks(self) -> None:
        before = None if self._averaging is None else list(map(id, self._averaging.hooked))
        if before != list(map(id, hooked_weights(self.optimizer))):
            self._averaging = None  # which takes its own hooks off
            self._averaging = Averaging(self.optimizer, self.compression, self.batches_per_update)

    def _scale_new_groups(self) -> None:
        if len(self.optimizer.param_groups) != self._agreed_groups:
            self.rates.multiply()

    def _keep_equal(self, is_last: bool) -> None:
        """An optimizer that adds noise, say, draws other numbers on each rank. Then rank 0's steps count."""
        groups = len(self.optimizer.param_groups)
        if self._drifts:
            agreement.copy_from_first(agreement.weights_of(self.model, self.optimizer))
        elif is_last or groups != self._agreed_groups:
            differed = agreement.equalize(agreement.weights_of(self.model, self.optimizer))
            self._drifts = bool(differed) and self._agreed_groups in (None, groups) and not self._tables
        self._agreed_groups = groups

    def _add_gradients(self, batch: Tensors, weight: float, record: Record | None) -> float:
        """Return this rank's part of the update's loss."""
        averaging = self._averaging
        if averaging is None or not (averaging.hooked or self._tables):
            return self._backward(batch, weight, record)
        deferred = averaging.hooks_deferred() if averaging.hooked else contextlib.nullcontext()
        with deferred, agreement.renorming_alike(self._tables):
            return self._backward(batch, weight, record)

    def _backward(self, batch: Tensors, weight: float, record: Record | None) -> float:
        objective, inputs = self.objective, None
        if weight:
            inputs, labels, sample_weights = objective.unpack(batch)
        with self.precision.autocast():
            if not self._has_forwarded:
                result = self._first_forward(inputs)
            elif inputs:
                result = self.network(*inputs.args, **inputs.keywords)
            if inputs:
                outputs, labels, parts = objective.judge(result, labels, sample_weights)
        if terms := objective.terms:
            counts = terms.count(self.model, inputs, labels, len(labels[0])) if inputs else []
            totals = self.divisors(terms.totals(counts))
        if not inputs:
            return 0.0
        loss = weighted(parts, counts, totals) / weight if terms else total_of(parts)
        factor, value = weight / self.batches_per_update, 0.0
        if not terms or any(counts):
            self.precision.scaled(loss if factor == 1 else loss * factor).backward()
            value = loss.item()
        if record is not None:
            record(outputs, labels, value, list(zip(parts, counts, strict=True)) if terms else ())
        return value * factor

    def divisors(self, totals: list[float]) -> list[float]:
        """The tokens of an update's batches all count alike. Their sum is known only at its end."""
        if self._tokens is None:
            return totals
        self._tokens += totals
        return [next(filter(None, self._tokens), 0)]

    def _even_out_tokens(self, tokens: list[float]) -> None:
        factor = next(filter(None, tokens)) * len(tokens) / sum(tokens)
        for weight in optimizers.weights_of(self.optimizer):
            if weight.grad is not None:
                weight.grad.mul_(factor)

    def _first_forward(self, inputs: Arguments | None) -> Any:
        """A model may make or set weights at its first call. Then all take rank 0's, and call it again."""
        self._has_forwarded, model = True, self.model
        given = {name for name, _ in model.named_buffers()}

        def made() -> dict[str, Tensor]:
            renormed = {table.weight for table in self._tables.values()}
            weights = agreement.weights_of(model, self.optimizer).items()
            buffers = {name: each for name, each in model.named_buffers() if name not in given}
            stored = model.state_dict().keys() if buffers else ()  # the others are caches
            return {name: each for name, each in weights if each not in renormed} | {
                name: each for name, each in buffers.items() if name in stored
            }

        norms = [each for each in model.modules() if isinstance(each, nn.modules.batchnorm._NormBase)]
        statistics = [(each, each.clone()) for norm in norms for each in norm.buffers(recurse=False)]
        counted = copy.deepcopy(stateful_metrics.states(model))
        result = inputs and self.network(*inputs.args, **inputs.keywords)
        ranks = allgather_object((inputs is not None, agreement.digests(made())))
        if all(digests == ranks[0][1] for _, digests in ranks):
            return result
        shown: Any = broadcast_object(
            inputs and inputs.to("cpu"), [has_rows for has_rows, _ in ranks].index(True)
        )
        if inputs is None:
            shown = shown.map(lambda each: each.to(next(model.parameters(), each).device))
            model(*shown.args, **shown.keywords)
        agreement.equalize(made())
        torch.clear_autocast_cache()
        with torch.no_grad():
            for buffer, before in statistics:
                buffer.copy_(before)
        if counted:
            stateful_metrics.load_states(model, counted)
        return inputs and self.network(*inputs.args, **inputs.keywords)


@dataclasses.dataclass(kw_only=True)
class ClosureUpdates(Updates):
    """For an optimizer that evaluates the loss itself, any number of times. The history has the first."""

    _batches: list[tuple[Tensors, float, Record]] = dataclasses.field(default_factory=list)

    def take(self, index: int, batch: Tensors, weight: float, record: Record) -> None:
        # A loader may reuse a batch's memory for a later one.
        self._batches.append((_cloned(batch), weight, record))

    def update(self, is_last: bool) -> None:
        batches, self._batches, is_first = self._batches, [], True

        @torch.enable_grad()
        def closure() -> Any:
            nonlocal is_first
            self.optimizer.zero_grad()
            loss = sum(
                self._add_gradients(b, weight, record if is_first else None) for b, weight, record in batches
            )
            is_first = False
            if self._averaging is not None:
                self._averaging.before_step()
                loss = float(allreduce(np.array(loss), name="the closure's loss"))
            self.precision.clip(self.optimizer)
            return torch.tensor(loss, dtype=torch.float64)

        self.optimizer.step(closure)
        if self._averaging is not None:
            self._keep_equal(is_last)


@dataclasses.dataclass(kw_only=True)
class CustomUpdates(Updates):
    """Only the function knows when it steps, so every rank must call it for every batch."""

    function: Callable[..., Any]
    stand_in: Tensors | None  # what a rank without rows passes, at weight 0
    steps: int  # in an epoch

    def __post_init__(self) -> None:
        super().__post_init__()
        wrapped: Any = DistributedOptimizer(self.optimizer, None, self.compression, self.batches_per_update)
        self._wrapped, self._its_own = wrapped, {"step", *vars(wrapped).keys() - vars(self.optimizer).keys()}
        self._is_applied = False  # whether a step has followed the latest gradients

        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            self._scale_new_groups()
            result = type(optimizer).step(optimizer, *args, **kwargs)
            self._is_applied = True
            if size() > 1:
                self._keep_equal(False)
            return result

        vars(wrapped)["step"] = MethodType(step, wrapped)

    def start_epoch(self) -> None:
        self._copy_attributes(self.optimizer, self._wrapped)
        self.rates.multiply()

    def take(self, index: int, batch: Tensors, weight: float, record: Record) -> None:
        if not weight:
            assert self.stand_in is not None
            batch = _cloned(self.stand_in)
        objective, passes, losses = self.objective, self.batches_per_update, []
        inputs, labels, sample_weights = objective.unpack(batch)

        def weigh(grad: Tensor) -> Tensor:
            self._is_applied = False
            return grad * weight if weight else torch.zeros_like(grad)

        def loss_fn(*args: Any, **kwargs: Any) -> Any:
            losses.append((loss := objective.loss(*args, **kwargs)).detach().clone())
            return loss

        self._is_applied = False
        with contextlib.ExitStack() as stack:
            if weight != 1 or index + 1 == self.steps:
                for each in dict.fromkeys([*self.model.parameters(), *optimizers.weights_of(self.optimizer)]):
                    if each.requires_grad and not nn.parameter.is_lazy(each):
                        stack.enter_context(each.register_hook(weigh))
            if not weight and "torchmetrics" in sys.modules:
                stack.enter_context(stateful_metrics.uncounted())
            result = self.function(
                self.network,
                self._wrapped,
                objective.align,
                objective.loss if passes == 1 else loss_fn,
                inputs.keywords or inputs.args,
                labels,
                sample_weights,
                passes,
                index,
            )
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"train_minibatch_fn must return (outputs, loss), not {type(result).__name__}")
        if weight:
            outputs, labels = objective.align(result[0], labels)
            value = result[1].item() if isinstance(result[1], Tensor) else float(result[1])
            # Horovod's functions return the loss that they have divided, and others the whole.
            is_whole = bool(losses) and abs(value - losses[0].item()) < abs(value * passes - losses[0].item())
            record(outputs, labels, value if is_whole else value * passes, ())

    def update(self, is_last: bool) -> None:
        if is_last:
            # Horovod's functions apply each update at the start of the next batch.
            if not self._is_applied:
                self._wrapped.step()
            self._copy_attributes(self._wrapped, self.optimizer)
            if size() > 1:
                self._keep_equal(True)

    def _copy_attributes(self, source: Optimizer, target: Optimizer) -> None:
        """The two share their groups and state, but not an attribute such as a count of steps."""
        shared = vars(source).items()
        vars(target).update(
            {k: v for k, v in shared if k not in self._its_own and not hasattr(Distributed, k)}
        )


def _cloned(batch: Tensors) -> Tensors:
    return {key: value.clone() if isinstance(value, Tensor) else value for key, value in batch.items()}
