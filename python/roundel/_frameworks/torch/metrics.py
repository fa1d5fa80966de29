"""torchmetrics objects: those in `metrics`, which Roundel feeds, and those that the user's code feeds."""

import contextlib
import copy
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from roundel._comm.objects import allgather_object
from roundel._comm.state import rank, size
from roundel._frameworks.torch import pickling, stateful_metrics


def is_stateful(metric: Any) -> bool:
    """Return whether it is a torchmetrics object, and not a function of one batch."""
    package = sys.modules.get("torchmetrics")
    return package is not None and isinstance(metric, package.Metric | package.MetricCollection)


def tallies_of(metric: Any, name: str) -> dict[str, "Tally"]:
    """Return a new tally for a metric, or for each in a collection, by the name of its figure."""
    if isinstance(metric, nn.ModuleDict):
        return {f"{name}_{key}": Tally(member) for key, member in copy.deepcopy(metric).items()}
    return {name: Tally(metric)}


class Tally(nn.Module):
    """Gives what one update of a metric with all the rows would.

    One for classification takes scores for logits if any of them is outside [0, 1], and decides that anew
    for each update. So both readings are kept until a score settles it.
    """

    def __init__(self, metric: Any) -> None:
        super().__init__()
        parts = [each for each in metric.modules() if is_stateful(each)]
        kinds = [kind for each in parts for kind in type(each).__mro__]
        classifiers = [kind for kind in kinds if kind.__module__.startswith("torchmetrics.classification.")]
        self._classifies = bool(classifiers)
        tasks = {kind.__name__.startswith("Multiclass") for kind in classifiers if _names_a_task(kind)}
        feeds = {type(each).update.__module__ for each in parts}
        is_plain = all(feed.startswith("torchmetrics.") and "transformations" not in feed for feed in feeds)
        self._is_multiclass = tasks == {True}
        self.as_given = copy.deepcopy(metric)
        self.as_logits: Any = copy.deepcopy(metric) if is_plain and len(tasks) == 1 else None
        self.reset()

    @property
    def saw_logits(self) -> bool:
        return bool(self.logits)

    def update(self, output: Tensor, label: Tensor) -> None:
        if self._classifies and label.is_floating_point() and torch.equal(label, label.round()):
            label = label.long()
        if self.as_logits is not None:
            are_scores = output.is_floating_point() and (output.ndim > label.ndim or not self._is_multiclass)
            if are_scores:
                if not self.logits and ((output < 0) | (output > 1)).any():
                    self.logits.append(True)
                self.as_logits.update(output.softmax(1) if self._is_multiclass else output.sigmoid(), label)
        if not self.saw_logits:
            self.as_given.update(output, label)

    def compute(self) -> Any:
        """Collective."""
        with stateful_metrics.over_all_ranks():
            logits = self.as_logits is not None and any(allgather_object(self.saw_logits))
            return (self.as_logits if logits else self.as_given).compute()

    def reset(self) -> None:
        self.logits: list[bool] = []  # a list, so that any virtual worker can add to it
        for metric in self.children():
            metric.reset()  # type: ignore[operator]


def _names_a_task(kind: type) -> bool:
    return kind.__name__.startswith(("Binary", "Multiclass", "Multilabel"))


def dump_tallies(tallies: Sequence[Tally]) -> list[dict[str, Any]]:
    """Return this rank's part of each, for a checkpoint within an epoch."""
    return [
        {"class": repr(each.as_given), "logits": each.saw_logits, "states": stateful_metrics.states(each)}
        for each in tallies
    ]


def load_tallies(tallies: Sequence[Tally], saved: Sequence[Mapping[str, Any]]) -> bool:
    """Undo `dump_tallies`, and return whether they were the same metrics."""
    if [repr(each.as_given) for each in tallies] != [each["class"] for each in saved]:
        return False
    for tally, own in zip(tallies, saved, strict=True):
        tally.logits = [True] * own["logits"]
        stateful_metrics.load_states(tally, own["states"])
    return True


def figures_in(value: Any, name: str) -> dict[str, float]:
    """Return each number in a metric's value. Its key or its index is added to `name`."""
    if isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        found = (figures_in(item, f"{name}_{key}").items() for key, item in items)
        return dict(itertools.chain.from_iterable(found))
    return {name: float(value)}


def held_by(*holders: Any) -> nn.ModuleList:
    """Return the metrics that these objects hold in any way, such as in a closure."""
    package = sys.modules.get("torchmetrics")
    return nn.ModuleList(pickling.reachable(holders, package.Metric) if package else ())


def count_given_state_once(held: Any) -> None:
    """What a metric had seen before the fit has come to every rank."""
    for metric in held if rank() else ():
        metric.reset()


@contextlib.contextmanager
def merged(held: Any) -> Iterator[None]:
    """Within this context, each metric holds what all ranks have given it. Collective."""
    with contextlib.ExitStack() as stack:
        for metric in held if size() > 1 else ():
            own = metric.metric_state
            with metric.sync_context():
                everyones = metric.metric_state
            stack.callback(vars(metric).update, own)
            for name, value in everyones.items():
                was_joined = isinstance(own[name], list) and not isinstance(value, list)
                vars(metric)[name] = [value] if was_joined else value
        yield


def load_held(held: Any, by_rank: Sequence[Sequence[dict[str, Any]]]) -> None:
    """Share out the states that a checkpoint's ranks had among this fit's ranks."""
    for metric in held:
        metric.reset()
    for i, states in enumerate(by_rank[rank() :: size()]):
        if i == 0:
            stateful_metrics.load_states(held, states)
            continue
        other = copy.deepcopy(held)
        stateful_metrics.load_states(other, states)
        for metric, theirs in zip(held, other, strict=True):
            if theirs.metric_state and theirs.update_called:
                metric.merge_state(theirs)
