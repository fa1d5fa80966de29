"""Losses that are a mean over something other than rows: tokens, or the weights of the classes that count."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from roundel._comm.collectives import Sum, allreduce
from roundel._comm.state import size
from roundel._data.profile import Profile
from roundel._fit.tensors import LABELS
from roundel._frameworks.torch import losses, modules
from roundel._frameworks.torch.calling import Arguments
from roundel._job.failure import InputError


class Terms:
    """Counts them for each label. Without any `criteria`, the model computes its own loss."""

    def __init__(self, criteria: Sequence[Any]) -> None:
        self._options = [losses.counting_options(each) for each in criteria]
        self._first_label: int | None = None  # in a sequence, the first that the model's own loss counts

    def are_rows(self, profiles: Sequence[Profile] | None) -> bool:
        """Return whether what the labels hold, if that is known, shows that each row is one term."""
        for i, options in enumerate(self._options):
            may_ignore = options and (
                profiles is None or profiles[i].lowest <= options[1] <= profiles[i].highest
            )
            if options and (may_ignore or options[0] is not None):
                return False
        return bool(self._options)

    def count(
        self, model: nn.Module, arguments: Arguments, labels: Sequence[Tensor], rows: int
    ) -> list[float]:
        if self._options:
            pairs = zip(labels, self._options, strict=True)
            return [losses.terms_in(label, *options) if options else rows for label, options in pairs]
        (label,) = labels
        if label.ndim == 2 and not label.is_floating_point():
            if self._first_label is None:
                self._first_label = int(_skips_first_label(model, arguments))
            label = label[:, self._first_label :]
        return [losses.terms_in(label)]

    def totals(self, counts: Sequence[float] | None) -> list[float]:
        """Return the sums over all ranks. One without rows gives None. Collective."""
        own = np.array(counts or [0] * max(len(self._options), 1), np.float64)
        return list(allreduce(own, name="the loss's terms", op=Sum).tolist())


def common_count(counts: Sequence[float]) -> float:
    """Return how much a virtual worker's gradients count. All its labels share one backward pass."""
    if len(set(counts)) > 1:
        raise InputError("with virtual_workers, several labels cannot have class weights or an ignored class")
    return counts[0]


def weighted(parts: Sequence[Any], counts: Sequence[float], totals: Sequence[float]) -> Any:
    """Return a loss whose average over the ranks is that of the global batch, or 0 if nothing here counts."""
    each = zip(parts, counts, totals, strict=True)
    return sum(part * (count * size() / total) for part, count, total in each if count)


@torch.no_grad()
def _skips_first_label(model: nn.Module, arguments: Arguments) -> bool:
    """A causal language model predicts each token from those before. Given only the first, it has no loss."""
    labels = torch.full_like(arguments.keywords[LABELS], losses.IGNORED)
    labels[:, 0] = 0
    with modules.evaluating(model), torch.random.fork_rng([labels.device] if labels.is_cuda else []):
        try:
            return not abs(float(model(*arguments.args, **arguments.keywords | {LABELS: labels})["loss"])) > 0
        except (RuntimeError, IndexError, ValueError):  # its labels are not tokens
            return False
