"""From a batch to its loss and metrics."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from roundel._fit.parameters import checks
from roundel._fit.plan import Plan
from roundel._frameworks.torch import metrics

Criterion = Callable[..., Any]


def outputs_of(result: Any, count: int) -> list[Tensor]:
    """Return the first `count` outputs in what a model returned."""
    if count == 1 and isinstance(result, Tensor):
        return [result]
    outputs = result if isinstance(result, tuple | list) else (result,)
    if len(outputs) < count or not all(isinstance(output, Tensor) for output in outputs[:count]):
        kinds = ", ".join(type(output).__name__ for output in outputs)
        raise ValueError(
            f"the model must return a tensor for each of {count} label(s), but returned ({kinds})"
        )
    return list(outputs[:count])


def check_losses(name: str, value: Any, labels: Sequence[str], weighted: bool) -> list[Criterion]:
    """Check one loss for all labels, or one for each. Return one for each."""
    losses = checks.functions(name, value, labels)
    if weighted and any(isinstance(loss, nn.modules.loss._Loss) for loss in losses):
        raise ValueError(
            f"with sample_weight_col, {name} must take reduction='none', as those in torch.nn.functional do"
        )
    return losses


@dataclasses.dataclass
class Objective:
    """The losses and metrics of a model. Each list has an entry for each label."""

    labels: Sequence[str]
    fixed_shapes: Sequence[bool]  # whether `label_shapes` gave the label's shape
    losses: Sequence[Criterion]  # empty until `construct`, if there are constructors
    constructors: Sequence[Callable[..., Any]]
    loss_weights: Sequence[float]
    metric_groups: Sequence[Sequence[Criterion]]
    features: int
    weighted: bool  # whether a batch ends with sample weights
    output_sizes: list[int] | None = None  # values per row, once a batch has been seen
    _tallies: dict[tuple[str, int, int], dict[str, metrics.Tally]] = dataclasses.field(default_factory=dict)

    def construct(self, device: torch.device, model: nn.Module, optimizer: Any, plan: Plan) -> None:
        """Make the losses from `loss_constructors`. Each gets those of the keywords that it takes."""
        offered = {"model": model, "optimizer": optimizer, "label_columns": self.labels}
        offered |= {"batch_size": plan.batch_size, "epochs": plan.epochs}
        made = []
        for constructor in self.constructors:
            takes = inspect.signature(constructor).parameters
            takes_all = any(each.kind is each.VAR_KEYWORD for each in takes.values())
            loss = constructor(**{key: value for key, value in offered.items() if takes_all or key in takes})
            made += list(loss) if isinstance(loss, list | tuple) else [loss]
        if self.constructors:
            self.losses = check_losses("what loss_constructors return", made, self.labels, self.weighted)
        for criterion in itertools.chain(self.losses, *self.metric_groups):
            if isinstance(criterion, nn.Module):  # it may hold tensors, such as the weights of classes
                criterion.to(device)
        for side, (g, group) in itertools.product(("train", "validation"), enumerate(self.metric_groups)):
            for i, metric in enumerate(group):
                if metrics.is_stateful(metric):
                    self._tallies[side, g, i] = metrics.tallies_of(metric, self._name(g, i))

    def unpack(self, batch: dict[str, Tensor]) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
        """Return a batch's inputs, labels and sample weights."""
        tensors = list(batch.values())
        weights = tensors.pop() if self.weighted else None
        return tensors[: self.features], tensors[self.features :], weights

    def align(self, result: Any, labels: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the outputs in what a model returned, and the labels in the shapes that suit them."""
        outputs, aligned = outputs_of(result, len(self.labels)), list(labels)
        for i, output in enumerate(outputs):
            label = aligned[i]
            if not self.fixed_shapes[i] and label.shape != output.shape and label.numel() == output.numel():
                aligned[i] = label.reshape(output.shape)
        return outputs, aligned

    def loss(self, outputs: Sequence[Tensor], labels: Sequence[Tensor], weights: Tensor | None = None) -> Any:
        """Return the total loss."""
        total = None
        for criterion, factor, output, label in zip(
            self.losses, self.loss_weights, outputs, labels, strict=True
        ):
            if weights is None:
                loss = criterion(output, label)
            else:
                each = criterion(output, label, reduction="none")
                loss = (each.reshape(len(weights), -1) * weights.unsqueeze(1)).mean()
            if factor != 1:
                loss = loss * factor
            total = loss if total is None else total + loss
        return total

    def new_sums(self) -> list[float]:
        """Return zeros for `record` to add to: the loss, then each group's metrics."""
        return [0.0] * (1 + len(self.metric_groups) * len(self.labels))

    def record(
        self,
        outputs: Sequence[Tensor],
        labels: Sequence[Tensor],
        loss: float,
        rows: int,
        sums: list[float],
        side: str = "train",
    ) -> None:
        """Add a batch's loss and metrics to `sums`, each times `rows`, or to the tallies of its `side`."""
        if self.output_sizes is None:
            self.output_sizes = [output.numel() // rows for output in outputs]
        sums[0] += rows * loss
        for g, group in enumerate(self.metric_groups):
            with torch.no_grad():
                for i, metric in enumerate(group):
                    if (tallies := self._tallies.get((side, g, i))) is None:
                        sums[1 + g * len(group) + i] += rows * float(metric(outputs[i].detach(), labels[i]))
                    else:
                        for tally in tallies.values():
                            tally.update(outputs[i].detach(), labels[i])

    def summarize(self, means: Sequence[float], side: str) -> dict[str, Any]:
        """Return one side of a history entry, given the means of what `record` summed. Collective."""
        pairs = zip(self.averaged(means), self.computed(side), strict=True)
        return {"loss": means[0], "all_metrics": [averaged | computed for averaged, computed in pairs]}

    def averaged(self, means: Sequence[float]) -> list[dict[str, float]]:
        """Return the figures of each group's functions."""
        return [
            {
                self._name(g, i): means[1 + g * len(group) + i]
                for i, metric in enumerate(group)
                if not metrics.is_stateful(metric)
            }
            for g, group in enumerate(self.metric_groups)
        ]

    def computed(self, side: str) -> list[dict[str, float]]:
        """Return the figures of each group's torchmetrics objects, and empty those. Collective."""
        groups: list[dict[str, float]] = [{} for _ in self.metric_groups]
        for (its_side, g, _), tallies in self._tallies.items():
            for name, tally in tallies.items() if its_side == side else ():
                groups[g] |= metrics.figures_in(tally.compute(), name)
                tally.reset()
        return groups

    def tallies(self, side: str = "train") -> list[metrics.Tally]:
        """Return what `record` has fed for one side."""
        return [tally for key, each in self._tallies.items() if key[0] == side for tally in each.values()]

    def figure_names(self, wanted: Any = None) -> list[str]:
        """Return the names in a summary. A torchmetrics object's may go on, as `wanted` does."""
        names = ["loss"]
        for g, group in enumerate(self.metric_groups):
            for i, metric in enumerate(group):
                own = [self._name(g, i)]
                if metrics.is_stateful(metric):
                    own = list(metrics.tallies_of(metric, own[0]))
                    own += [wanted] if str(wanted).startswith(tuple(f"{name}_" for name in own)) else []
                names += own
        return names

    def _name(self, group: int, label: int) -> str:
        return f"group_{group}_{self.labels[label]}"
