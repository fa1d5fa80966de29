"""Training a plain `torch.nn.Module` with Lightning."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._frameworks.lightning.packages import Mixin
from roundel._frameworks.torch.objective import Objective, total_of
from roundel._frameworks.torch.terms import common_count, weighted


class PlainModule(Mixin):
    """The module with its optimizer and losses. Its state dict is the module's own."""

    def __init__(
        self, module: nn.Module, optimizer: Optimizer, objective: Objective, is_virtual: bool
    ) -> None:
        super().__init__()
        self.terms = 0.0  # that the latest loss is a mean over, for a strategy with virtual workers
        self._is_virtual = is_virtual
        self.module = module
        self._optimizer = optimizer
        self._objective = objective

    def forward(self, *args: Any, **keywords: Any) -> Any:
        return self.module(*args, **keywords)

    def configure_optimizers(self) -> Optimizer:
        return self._optimizer

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Any:
        return self._step(batch, "train", "train")

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> Any:
        return self._step(batch, "val", "validation")

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def on_train_epoch_end(self) -> None:
        self._log("train", self._objective.computed("train"))

    def on_validation_epoch_end(self) -> None:
        self._log("val", self._objective.computed("validation"))

    def tallies(self) -> list[Any]:
        return [*self._objective.tallies(), *self._objective.tallies("validation")]

    def _step(self, batch: dict[str, Tensor], prefix: str, side: str) -> Any:
        objective = self._objective
        inputs, labels, sample_weights = objective.unpack(batch)
        result = self.module(*inputs.args, **inputs.keywords)
        outputs, labels, parts = objective.judge(result, labels, sample_weights)
        rows, sums, loss = len(labels[0]), objective.new_sums(), total_of(parts)
        if self._is_virtual:
            terms = objective.terms
            self.terms = common_count(terms.count(self.module, inputs, labels, rows)) if terms else rows
            loss = loss if self.terms else outputs[0].sum() * 0
        elif terms := objective.terms:  # the strategy multiplies by this rank's weight
            weight = self.trainer.strategy._share.weight
            counts = terms.count(self.module, inputs, labels, rows) if weight else []
            totals = terms.totals(counts)
            loss = weighted(parts, counts, totals) / weight if any(counts) else outputs[0].sum() * 0
        objective.record(outputs, labels, loss.item(), rows, sums, side)
        means = [total / rows for total in sums]
        self._log(prefix, [{"loss": means[0]}, *objective.averaged(means)], rows)
        return loss

    def _log(self, prefix: str, groups: Sequence[Mapping[str, float]], rows: int | None = None) -> None:
        for group in groups:
            for name, value in group.items():
                self.log(f"{prefix}_{name}", value, on_step=False, on_epoch=True, batch_size=rows)
