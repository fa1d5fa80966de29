"""The loss curves of a fit."""

import math
from collections.abc import Mapping
from typing import Any

from roundel._fit.reports.logs import scalars_of

Curves = dict[str, dict[int, float]]  # by label, then by epoch


def losses_in(history: Any) -> Curves:
    """Take a list of epochs, or Keras's dict of lists."""
    if isinstance(history, Mapping):
        names = {"train": "loss", "validation": "val_loss"}
        return {side: dict(enumerate(history[name], 1)) for side, name in names.items() if name in history}
    curves: Curves = {}
    for entry in history or ():
        for side in (side for side in ("train", "validation") if side in entry):
            figures = scalars_of(entry[side])
            if "loss" in figures:
                losses = {side: figures["loss"]}
            else:  # a Lightning module chooses the names
                losses = {name: value for name, value in figures.items() if "loss" in name.lower()}
            for label, value in losses.items():
                if math.isfinite(value) and not label.endswith("_step"):
                    curves.setdefault(label, {})[entry["epoch"] + 1] = value
    return curves


def draw(curves: Curves, ax: Any) -> Any:
    if not curves:
        raise ValueError("history has no loss to plot")
    try:
        from matplotlib import pyplot, ticker
    except ImportError as error:
        raise ImportError("plot_loss needs Matplotlib: pip install matplotlib") from error
    if ax is None:
        _, ax = pyplot.subplots()
    for label, losses in curves.items():
        ax.plot(list(losses), list(losses.values()), marker=".", label=label.replace("$", r"\$"))
    ax.set(xlabel="epoch", ylabel="loss")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.legend()
    return ax
