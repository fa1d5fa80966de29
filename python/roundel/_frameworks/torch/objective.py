"""From a batch to its loss and metrics."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from roundel._data.profile import Profile
from roundel._fit.parameters import checks
from roundel._fit.plan import Plan
from roundel._fit.tensors import LABELS, TensorSpec
from roundel._frameworks.torch import losses, metrics
from roundel._frameworks.torch.calling import Arguments, Call
from roundel._frameworks.torch.terms import Terms

Criterion = Callable[..., Any]
Counted = Sequence[tuple[Any, float]]  # each label's part of a batch's loss, and its terms

MODELS_OWN = "model"  # as `loss`


def is_models_own(loss: Any) -> bool:
    return isinstance(loss, str) and loss == MODELS_OWN


def outputs_of(result: Any, count: int) -> list[Tensor]:
    """Return the first `count` outputs in what a model returned."""
    if count == 1 and isinstance(result, Tensor):
        return [result]
    outputs = result if isinstance(result, tuple | list) else (result,)
    if isinstance(result, Mapping) and "logits" in result:
        outputs = (result["logits"],)
    if len(outputs) < count or not all(isinstance(output, Tensor) for output in outputs[:count]):
        kinds = ", ".join(type(output).__name__ for output in outputs)
        raise ValueError(
            f"the model must return a tensor for each of {count} label(s), but returned ({kinds})"
        )
    return list(outputs[:count])


def total_of(parts: Sequence[Any]) -> Any:
    return sum(parts[1:], parts[0])


def plan_for(plan: Plan, loss: Any) -> Plan:
    """A model's own loss takes integer labels as they are, and leaves out their padding."""
    if not is_models_own(loss):
        return plan
    labels = [spec if spec.is_typed else dataclasses.replace(spec, dtype="") for spec in plan.labels]
    return dataclasses.replace(plan, labels=labels, label_pad=losses.IGNORED)


def make_objective(plan: Plan, given: Any, prefers_names: bool = False) -> "Objective":
    """Check the `loss`, `loss_weights`, `loss_constructors` and `metrics` of an estimator or a model."""
    labels, weighted = [label.column for label in plan.labels] or [LABELS], plan.sample_weight is not None
    weights = [1 / len(labels)] * len(labels) if given.loss_weights is None else given.loss_weights
    if not all(isinstance(weight, Real) for weight in checks.one_each("loss_weights", weights, labels)):
        raise ValueError(f"loss_weights must be numbers, not {weights!r}")
    constructors = checks.function_list("loss_constructors", given.loss_constructors or [])
    if constructors and given.loss is not None:
        raise ValueError("give loss or loss_constructors, not both")
    if (is_models := is_models_own(given.loss)) and (weighted or len(labels) > 1):
        raise ValueError("with loss='model' there is one label, and no sample_weight_col")
    criteria = [] if constructors or is_models else check_losses("loss", given.loss, labels, weighted)
    for label, loss in zip(labels, criteria, strict=False):
        if label in plan.preprocess.coded and losses.is_binary(loss):
            raise ValueError(
                f"the loss needs 0 and 1, but a Vocabulary's codes for {label!r} begin at 1: use booleans"
            )
    groups = given.metrics or []
    if isinstance(groups, Mapping):
        if odd := [name for name in groups if not isinstance(name, str) or name in ("loss", "all_metrics")]:
            raise ValueError(f"metrics cannot have the name {odd[0]!r}")
        names = [[name if len(labels) == 1 else f"{name}_{label}" for label in labels] for name in groups]
    elif isinstance(groups, list | tuple):
        groups = dict(enumerate(groups))
        names = [[f"group_{g}_{label}" for label in labels] for g in groups]
    else:
        raise ValueError(f"metrics must be a dict by name, or a list of groups of functions, not {groups!r}")
    return Objective(
        labels=labels,
        specs=plan.labels,
        losses=criteria,
        constructors=constructors,
        is_models=is_models,
        loss_weights=[float(weight) for weight in weights],
        metric_groups=[checks.functions(f"metrics[{key!r}]", each, labels) for key, each in groups.items()],
        metric_names=names,
        has_named_metrics=isinstance(given.metrics, Mapping),
        weight_key=plan.sample_weight.key if plan.sample_weight else None,
        prefers_names=prefers_names,
    )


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
    specs: Sequence[TensorSpec]  # empty if a function makes the labels for the model's own loss
    losses: Sequence[Criterion]  # empty until `construct`, if there are constructors
    constructors: Sequence[Callable[..., Any]]
    is_models: bool  # whether the model computes the loss
    loss_weights: Sequence[float]
    metric_groups: Sequence[Sequence[Criterion]]
    metric_names: Sequence[Sequence[str]]
    has_named_metrics: bool
    weight_key: str | None
    prefers_names: bool  # see `Call`
    terms: Terms | None = None  # unless each loss is a mean over rows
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
            self.losses = check_losses(
                "what loss_constructors return", made, self.labels, bool(self.weight_key)
            )
        self.attach(model, plan)
        for criterion in itertools.chain(self.losses, *self.metric_groups):
            if isinstance(criterion, nn.Module):  # it may hold tensors, such as the weights of classes
                criterion.to(device)
        for side, (g, group) in itertools.product(("train", "validation"), enumerate(self.metric_groups)):
            for i, metric in enumerate(group):
                if metrics.is_stateful(metric):
                    self._tallies[side, g, i] = metrics.tallies_of(metric, self._name(g, i))

    def attach(self, model: nn.Module, plan: Plan) -> None:
        """Find out how the model and the losses are called."""
        self._call = Call(model, plan.features, bool(plan.preprocess.rest), self.prefers_names)
        self._of_classes = [losses.function_of(loss) for loss in self.losses] or [None]

    def count_terms(self, profiles: Sequence[Profile] | None) -> None:
        """Weigh batches by their terms, unless what the labels hold shows that those are the rows."""
        terms = Terms(self.losses)
        self.terms = None if self.weight_key or terms.are_rows(profiles) else terms

    def unpack(self, batch: Mapping[str, Any]) -> tuple[Arguments, list[Tensor], Tensor | None]:
        """Return a batch's inputs, labels and sample weights."""
        inputs = dict(batch)
        labels = [inputs.pop(spec.key) for spec in self.specs]
        weights = inputs.pop(self.weight_key) if self.weight_key else None
        if not self.is_models:
            return self._call.bind(inputs), labels, weights
        if (label := inputs.pop(LABELS, *labels or [None])) is None or not isinstance(label, Tensor):
            raise ValueError("loss='model' needs numbers in label_cols, or a function that returns 'labels'")
        if not any(spec.is_typed for spec in self.specs):
            label = label.float() if label.is_floating_point() else label.long()
        arguments = self._call.bind(inputs)
        arguments.keywords[LABELS] = label
        return arguments, [label], None

    def align(self, result: Any, labels: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the outputs in what a model returned, and the labels in shapes and types to suit."""
        outputs, aligned = outputs_of(result, len(self.labels)), list(labels)
        for i, spec in enumerate(() if self.is_models else self.specs):
            output, label = outputs[i], aligned[i]
            if spec.shape is None and label.shape != output.shape and label.numel() == output.numel():
                aligned[i] = label.reshape(output.shape)
            if (function := self._of_classes[i]) and not spec.is_typed:
                aligned[i] = losses.as_classes(function, output, aligned[i], spec.column)
        return outputs, aligned

    def judge(
        self, result: Any, labels: Sequence[Tensor], weights: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor], list[Any]]:
        """As `align`, with each label's part of the loss."""
        if self.is_models and not (isinstance(result, Mapping) and "loss" in result and "logits" in result):
            found = list(result) if isinstance(result, Mapping) else type(result).__name__
            raise ValueError(
                f"with loss='model', the model must return 'loss' and 'logits' by name, not {found}"
            )
        outputs, labels = self.align(result, labels)
        if self.is_models:
            return outputs, labels, [result["loss"] * self.loss_weights[0]]
        return outputs, labels, self._parts(outputs, labels, weights)

    def loss(self, outputs: Sequence[Tensor], labels: Sequence[Tensor], weights: Tensor | None = None) -> Any:
        """Return the total loss."""
        return total_of(self._parts(outputs, labels, weights))

    def _parts(
        self, outputs: Sequence[Tensor], labels: Sequence[Tensor], weights: Tensor | None
    ) -> list[Any]:
        parts = []
        for criterion, factor, output, label in zip(
            self.losses, self.loss_weights, outputs, labels, strict=True
        ):
            if weights is None:
                loss = criterion(output, label)
            else:
                each = criterion(output, label, reduction="none")
                loss = (each.reshape(len(weights), -1) * weights.unsqueeze(1)).mean()
            parts.append(loss if factor == 1 else loss * factor)
        return parts

    def new_sums(self) -> list[float]:
        """Return zeros for `record` to add to: the loss, each group's metrics, and any labels' terms."""
        return [0.0] * (1 + (len(self.metric_groups) + 2 * bool(self.terms)) * len(self.labels))

    def mean_loss(self, sums: Sequence[float], rows: float, side: str = "train") -> float | None:
        """While classes are trained on, each batch counts as its rows do, as in a plain loop's log."""
        if self.terms is None or (side == "train" and not self.is_models):
            return sums[0] / rows if rows else None
        tail = sums[-2 * len(self.labels) :]
        return (
            sum(total / terms for total, terms in zip(tail[::2], tail[1::2], strict=True))
            if all(tail[1::2])
            else None
        )

    def record(
        self,
        outputs: Sequence[Tensor],
        labels: Sequence[Tensor],
        loss: float,
        rows: int,
        sums: list[float],
        side: str = "train",
        counted: Counted = (),
    ) -> None:
        """Add a batch's loss and metrics to `sums`, each times `rows`, or to the tallies of its `side`."""
        if self.output_sizes is None:
            self.output_sizes = [output.numel() // rows for output in outputs]
        sums[0] += rows * loss
        for i, (part, terms) in enumerate(counted, -len(counted)):
            sums[2 * i] += part.item() * terms if terms else 0
            sums[2 * i + 1] += terms
        if self.metric_groups:  # after autocast
            outputs = [
                each.float() if each.dtype in (torch.bfloat16, torch.float16) else each for each in outputs
            ]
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
        groups = [averaged | computed for averaged, computed in pairs]
        named = {name: value for group in groups if self.has_named_metrics for name, value in group.items()}
        loss = self.mean_loss(means, 1, side)
        return {"loss": math.nan if loss is None else loss, **named, "all_metrics": groups}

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
        return self.metric_names[group][label]
