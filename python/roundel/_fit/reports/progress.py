"""What rank 0 tells the driver during a fit, and the progress bar that shows it."""

import dataclasses
import sys
from typing import Any

from tqdm.auto import tqdm

from roundel._fit.reports.history import scalars_of

_LAYOUT = "{l_bar}{bar}| {n_fmt}/{total_fmt} steps [{elapsed}<{remaining}{postfix}]"
_OPEN_LAYOUT = "{desc}: {n_fmt} steps [{elapsed}{postfix}]"
_LOG_INTERVAL = 10.0  # seconds between redraws where each one stays in a log


@dataclasses.dataclass(frozen=True)
class Stepped:
    """Training has taken `step` of the `steps` of an epoch."""

    epoch: int
    step: int
    steps: int
    loss: float | None  # the mean over rank 0's rows in this epoch
    rate: float | None  # all ranks' rows in a second, since the first step


@dataclasses.dataclass(frozen=True)
class Checkpointed:
    """A checkpoint was taken in the middle of an epoch."""

    checkpoint: bytes | None  # unless rank 0 wrote it to the store


@dataclasses.dataclass(frozen=True)
class EpochEnded:
    """An epoch is over."""

    entry: dict[str, Any]  # of the history
    steps: int
    checkpoint: bytes | None  # unless rank 0 wrote it to the store


@dataclasses.dataclass(frozen=True)
class FileChanged:
    """A file that belongs in the run's folder, which rank 0 cannot reach."""

    name: str
    contents: bytes | None  # None once it is gone


@dataclasses.dataclass(frozen=True)
class Regrouped:
    """An elastic fit goes on with so many processes. A lost leader's last reports may be missing."""

    processes: int
    history: list[dict[str, Any]]
    steps: int


class Stops:
    """Asks whether the fit is to end with the epoch just reported."""


class Progress:
    """One bar for a whole fit, on standard error, and a line for each epoch, on standard output."""

    def __init__(self, epochs: int | None, enabled: bool) -> None:
        self._epochs = epochs
        self._enabled = enabled
        self._bar: Any = None
        self._rate: float | None = None
        self.processes: list[int] = []  # that an elastic fit has had

    def show(self, event: Stepped | EpochEnded) -> None:
        if not self._enabled:
            return
        if isinstance(event, Stepped):
            self._rate = event.rate or self._rate
            self._advance(event.epoch, event.step, event.steps, event.loss)
        else:
            self._advance(event.entry["epoch"], event.steps, event.steps, event.entry["train"].get("loss"))
            self._print(event.entry)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _advance(self, epoch: int, step: int, steps: int, loss: float | None) -> None:
        description = self._name(epoch)
        if self._bar is None:
            live = sys.stderr.isatty() or "ipykernel" in sys.modules
            interval = 0.1 if live else _LOG_INTERVAL
            total, layout = (steps * self._epochs, _LAYOUT) if self._epochs else (None, _OPEN_LAYOUT)
            self._bar = tqdm(desc=description, total=total, mininterval=interval, bar_format=layout)
        self._bar.set_description_str(description, refresh=False)
        figures = [] if loss is None else [f"loss {loss:.4g}"]
        figures += [] if self._rate is None else [f"{self._rate:,.0f} rows/s"]
        if figures := figures + [f"{count} worker(s)" for count in self.processes[-1:]]:
            self._bar.set_postfix_str(", ".join(figures), refresh=False)
        self._bar.update(epoch * steps + step - self._bar.n)

    def _print(self, entry: dict[str, Any]) -> None:
        sides = [_describe(side, entry[side]) for side in ("train", "validation") if side in entry]
        tqdm.write(f"{self._name(entry['epoch'])}: {'; '.join(sides)}")

    def _name(self, epoch: int) -> str:
        return f"Epoch {epoch + 1}/{self._epochs}" if self._epochs else f"Epoch {epoch + 1}"


def _describe(side: str, summary: dict[str, Any]) -> str:
    return f"{side} " + ", ".join(f"{name} {value:.4g}" for name, value in scalars_of(summary).items())
