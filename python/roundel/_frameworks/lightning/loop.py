"""One rank's running `Trainer`, tied to the shared fit procedure."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from roundel._comm.objects import allgather_object
from roundel._comm.state import rank
from roundel._fit import culprits
from roundel._fit.epochs import Passes
from roundel._fit.fit import Fit, Learnt, means
from roundel._fit.scratch import Scratch
from roundel._fit.state import FitState
from roundel._frameworks.lightning import loop_state
from roundel._frameworks.lightning.keeper import Keeper
from roundel._frameworks.lightning.packages import Mixin, find
from roundel._frameworks.torch import agreement, container, metrics, modules, per_rank
from roundel._frameworks.torch.objective import Objective


@dataclasses.dataclass
class Epochs:
    """Passes as a data loader. Lightning may leave an epoch early, so `begin` says where the next starts."""

    passes: Passes
    begin: Callable[[Passes], None] | None
    is_trial: Callable[[], bool]

    @classmethod
    def of(cls, fit: Fit, trainer: Any, loop: "LightningLoop") -> tuple["Epochs", "Epochs | None"]:
        """Return the loaders for training and for validation."""
        plan, is_trial = fit.plan, functools.partial(loop.is_trial, trainer)
        begin = Passes.rewind if trainer.overfit_batches else Passes.skip_rest_of_pass
        training = cls(fit.training, None if plan.train_steps else begin, is_trial)
        if fit.validation is None:
            return training, None
        return training, cls(fit.validation, None if plan.validation_steps else Passes.rewind, is_trial)

    def __len__(self) -> int:
        return self.passes.steps

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _ in self.batches_with_rows())

    def batches_with_rows(self) -> Iterator[tuple[Any, int]]:
        passes = self.passes.trial() if self.is_trial() else self.passes
        if self.begin and not passes.steps_done:
            self.begin(passes)
        for batch, rows, _ in passes.epoch():
            yield batch, rows


class LightningLoop(Mixin):
    """The callback that sends each step through `Fit.step`, and ends each epoch."""

    def __init__(
        self, fit: Fit, scratch: Scratch, keeper: Keeper, objective: Objective | None, wary: bool
    ) -> None:
        self._fit = fit
        self._scratch = scratch
        self._keeper = keeper
        self._tallies = objective.tallies() if objective else []
        self._wary = wary  # whether the weights are checked after every step
        self._redirected: str | None = None
        self._has_own_seed = False
        self._validation_names: set[str] = set()
        self._begin_epoch()

    def is_trial(self, trainer: Any) -> bool:
        """Return whether a tuner is training, which it does without the callbacks."""
        return not any(each is self for each in trainer.callbacks)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        kind = find(self._package, "callbacks.ModelCheckpoint")
        if first := next((each for each in trainer.callbacks if isinstance(each, kind)), None):
            first.dirpath, self._redirected = self._scratch.checkpoints, first.state_key
        self._keeper.blame_checkpoint(trainer)
        self._trainer, fit_loop, loop = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._fit.begin(self)
        # These two make one step, from fetching its batch to any validation that follows it.
        self._halves = loop.advance, loop.on_advance_end
        loop.advance = lambda fetcher: (self.learn if self.is_trial(trainer) else self._fit.step)(fetcher)
        loop.on_advance_end = lambda fetcher: None

        def after(holder: Any, name: str, addition: Callable[[Any], None]) -> None:
            own = getattr(holder, name)

            def both(*args: Any) -> None:
                own(*args)
                if not self.is_trial(trainer):
                    addition(trainer)

            setattr(holder, name, both)

        # Lightning's last hook of an epoch comes before it steps a ReduceLROnPlateau.
        after(fit_loop, "on_advance_end", self._end_epoch)
        # Lightning's own way to resume an epoch differs between its releases, and forgets what was logged.
        after(loop, "reset", self._resume_epoch)
        if self._fit.plan.is_restart:
            after(fit_loop, "setup_data", self._end_if_over)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        trainer._signal_connector.teardown()  # Lightning puts off SIGTERM, with which the driver stops us
        # With max_steps, Lightning takes any checkpoint for one from the middle of an epoch.
        trainer.fit_loop._restarting = trainer.fit_loop.epoch_loop.restarting = False
        if not any(map(torch.nn.parameter.is_lazy, module.parameters())):  # all ranks draw those alike
            self._seed(trainer)
        if self._fit.plan.is_restart or self._fit.saved_step:
            self._validation_names.update(self._keeper.resumed["logged"]["validation_names"])
            loop_state.load_logged(trainer, self._keeper.resumed["logged"])

    def learn(self, fetcher: Any) -> Learnt:
        """The strategy weighs the batch and sums the gradients, as it does for a `Trainer` of the user's."""
        for half in self._halves:
            half(fetcher)
        loop, mean = self._trainer.fit_loop.epoch_loop, self._loss_sum / self._rows if self._rows else None
        may_commit = self._fit.plan.checkpoint_steps is not None or self._fit.plan.is_elastic
        return Learnt(mean, may_commit and not (loop._should_accumulate() or loop.done))

    def digest(self) -> object:
        return agreement.digests(dict(self._trainer.lightning_module.named_parameters()))

    def check_loss(self, loss: torch.Tensor, batch: Any, rows: int) -> None:
        """Called before the backward pass, while each row can still be tried with the step's weights."""
        module = self._trainer.lightning_module

        @torch.no_grad()
        def loss_of(row: dict[str, Any]) -> float:
            takes_index = len(inspect.signature(module.training_step).parameters) > 1
            with modules.evaluating(module):
                output = module.training_step(row, *[self._index][:takes_index])
            return float(output["loss"] if isinstance(output, Mapping) else output)

        blame = functools.partial(culprits.describe, batch, rows, loss_of)
        self._fit.check_loss(_number(loss), self._index + 1, blame)

    def on_before_backward(self, trainer: Any, module: Any, loss: torch.Tensor) -> None:
        is_plain = module.automatic_optimization and getattr(trainer.precision_plugin, "scaler", None) is None
        if (
            is_plain and loss.is_cpu and (rows := trainer.strategy._share.rows)
        ):  # a GPU would have to be waited for
            self.check_loss(loss, self._batch, rows)

    def spoilt_weights(self) -> list[str]:
        return modules.spoilt_parameters(self._trainer.lightning_module)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self._batch, self._index = batch, index
        if self._wary and index:
            self._fit.check_weights()

    def on_train_batch_end(self, trainer: Any, module: Any, output: Any, batch: Any, index: int) -> None:
        self._fit.steps = index  # a step that takes the iterator may have taken several batches
        if not self._has_own_seed:
            self._seed(trainer)
        rows, own = trainer.strategy._share.rows, trainer.strategy._own_output
        if rows and own and (returned := own.get("loss")) is not None:
            loss = _number(returned) * trainer.accumulate_grad_batches
            self._fit.check_loss(loss, index + 1, functools.partial(culprits.describe, batch, rows, None))
            self._loss_sum += loss * rows
            self._rows += rows

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self._validated = True
            for on_step in (False, True):
                self._validation_names.update(trainer._results.metrics(on_step)["log"])

    def _seed(self, trainer: Any) -> None:
        self._has_own_seed = True
        per_rank.start_generators(self._fit, self._keeper.resumed, trainer.strategy.root_device)

    def _end_if_over(self, trainer: Any) -> None:
        """A worker was lost after the last epoch. Lightning would skip the hooks that end training."""
        loop = trainer.fit_loop
        if self._fit.plan.start.finished and not self._has_own_seed:
            self._seed(trainer)
            loop.on_run_start()
            loop.on_run_end()
            loop.max_epochs = trainer.current_epoch

    def _resume_epoch(self, trainer: Any) -> None:
        """The hooks that open an epoch have run again, so what they drew or changed is put back now."""
        if not self._fit.saved_step:
            return
        own = self._keeper.resumed["mid_epoch"][rank()]
        self._loss_sum, self._rows, self._validated = own["loss_sum"], own["rows"], own["validated"]
        loop_state.load_mid_epoch(trainer, own, self._fit.steps)
        metrics.load_tallies(self._tallies, own.get("tallies", []))
        self._keeper.set_attributes()
        self._seed(trainer)

    def _begin_epoch(self) -> None:
        self._loss_sum, self._rows, self._validated = 0.0, 0, False

    def _end_epoch(self, trainer: Any) -> None:
        self._fit.check_weights()
        summary = self._summarize(trainer)
        self._scratch.publish()
        if self._fit.end_epoch(summary, is_over := _is_over(trainer)) and not is_over:
            trainer.fit_loop.max_epochs = trainer.current_epoch
        self._begin_epoch()

    def _summarize(self, trainer: Any) -> dict[str, Any]:
        logged = {name: float(value) for name, value in trainer.logged_metrics.items()}
        held_out = {name: logged.pop(name) for name in list(logged) if name in self._validation_names}
        summary: dict[str, Any] = {"train": {"all_metrics": [logged]}}
        if trainer.strategy.reduce_boolean_decision(self._rows > 0, all=False):
            summary["train"]["loss"] = means([self._loss_sum], self._rows)[0]
        if self._validated:
            summary["validation"] = {"all_metrics": [held_out]}
        return summary

    def dump(self, state: FitState, /) -> bytes | None:
        trainer = self._trainer

        def edit(dumped: dict[str, Any]) -> None:
            dumped["callbacks"].pop(self._redirected, None)  # its paths are this fit's alone
            names = sorted(self._validation_names)
            dumped["logged"] = loop_state.logged(trainer) | {"validation_names": names}
            if state.epoch_step:
                own = {"loss_sum": self._loss_sum, "rows": self._rows, "validated": self._validated}
                own["tallies"] = container.plain(metrics.dump_tallies(self._tallies), "the metrics")
                dumped["mid_epoch"] = allgather_object(own | loop_state.mid_epoch(trainer))
                loop_state.unstart_epoch(dumped)

        return self._keeper.encode(trainer, state, edit)


def _number(loss: torch.Tensor) -> float:
    return (loss.detach().mean() if loss.dim() else loss).item()


def _is_over(trainer: Any) -> bool:
    """After an epoch, the answer of `fit_loop.done`, which would announce it a second time."""
    counts = (trainer.current_epoch, trainer.max_epochs), (trainer.global_step, trainer.max_steps)
    stops = trainer.should_stop and trainer.fit_loop._can_stop_early
    return bool(stops) or any(limit not in (None, -1) and count >= limit for count, limit in counts)
