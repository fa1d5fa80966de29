"""What is known of particular losses: which need class numbers, and how many terms their mean is over."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

IGNORED = -100  # the label that torch's and Hugging Face's losses leave out

_OF_CLASSES = {
    nn.CrossEntropyLoss.forward: nn.functional.cross_entropy,
    nn.NLLLoss.forward: nn.functional.nll_loss,
    nn.MultiMarginLoss.forward: nn.functional.multi_margin_loss,
    nn.MultiLabelMarginLoss.forward: nn.functional.multilabel_margin_loss,
}
_COUNTING = (nn.functional.cross_entropy, nn.functional.nll_loss)


def function_of(loss: Any) -> Any:
    """Return which of torch's losses for class numbers this is, if any."""
    if isinstance(loss, functools.partial):
        return function_of(loss.func)
    if isinstance(loss, nn.Module):
        return _OF_CLASSES.get(type(loss).forward)
    return loss if any(loss is each for each in _OF_CLASSES.values()) else None


def is_binary(loss: Any) -> bool:
    name = getattr(loss, "__name__", "")
    return isinstance(loss, nn.BCELoss | nn.BCEWithLogitsLoss) or name.startswith("binary_cross_entropy")


def as_classes(function: Any, output: Tensor, label: Tensor, column: str) -> Tensor:
    """Return a label as such a `function` takes it. For cross entropy, the output's shape means chances."""
    if function is nn.functional.cross_entropy and label.shape == output.shape:
        return label if label.is_floating_point() else label.to(output.dtype)
    classes = label.long()
    if label.is_floating_point() and not label.is_meta and not torch.equal(classes, label):
        odd = label[classes != label][0].item()
        raise ValueError(f"the loss needs class numbers, but the label {column!r} has the value {odd:g}")
    is_column = classes.shape[1:] == (1,) and output.ndim == 2 and output.shape != classes.shape
    return classes[:, 0] if is_column else classes


def counting_options(loss: Any) -> tuple[Tensor | None, int] | None:
    """Return the classes' weights and the ignored class, if the loss is a mean that goes by those."""
    if function_of(loss) not in _COUNTING:
        return None
    keywords = getattr(loss, "keywords", {})

    def option(name: str, default: Any) -> Any:
        return getattr(loss, name, keywords.get(name, default))

    is_mean = option("reduction", "mean") == "mean"
    return (option("weight", None), option("ignore_index", IGNORED)) if is_mean else None


def terms_in(label: Tensor, weights: Tensor | None = None, ignored: int = IGNORED) -> float:
    """Return what such a mean divides by."""
    if label.is_floating_point():
        return len(label)
    counts = label != ignored
    return float(counts.sum() if weights is None else weights[label[counts]].sum())
