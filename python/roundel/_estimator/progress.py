"""What rank 0 tells the driver during a fit, and the progress bar that shows it."""

import dataclasses
import sys
from typing import Any

from tqdm.auto import tqdm

from roundel._estimator.logs import scalars_of

_LOG_INTERVAL = 10.0  # seconds between redraws where each one stays in a log


@dataclasses.dataclass(frozen=True)
class Stepped:
    """Training has taken `step` of the `steps` of an epoch."""

    epoch: int
    step: int
    steps: int
    loss: float | None  # the mean over rank 0's rows in this epoch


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


class Progress:
    """One bar for a whole fit, on standard error, and a line for each epoch, on standard output."""

    def __init__(self, epochs: int, enabled: bool) -> None:
        self._epochs = epochs
        self._enabled = enabled
        self._bar: Any = None

    def show(self, event: Stepped | EpochEnded) -> None:
        if not self._enabled:
            return
        if isinstance(event, Stepped):
            self._advance(event.epoch, event.step, event.steps, event.loss)
        else:
            self._advance(event.entry["epoch"], event.steps, event.steps, event.entry["train"].get("loss"))
            self._print(event.entry)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _advance(self, epoch: int, step: int, steps: int, loss: float | None) -> None:
        description = f"Epoch {epoch + 1}/{self._epochs}"
        if self._bar is None:
            live = sys.stderr.isatty() or "ipykernel" in sys.modules
            interval = 0.1 if live else _LOG_INTERVAL
            self._bar = tqdm(desc=description, total=steps * self._epochs, unit="step", mininterval=interval)
        self._bar.set_description_str(description, refresh=False)
        if loss is not None:
            self._bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
        self._bar.update(epoch * steps + step - self._bar.n)

    def _print(self, entry: dict[str, Any]) -> None:
        sides = [_describe(side, entry[side]) for side in ("train", "validation") if side in entry]
        tqdm.write(f"Epoch {entry['epoch'] + 1}/{self._epochs}: {'; '.join(sides)}")


def _describe(side: str, summary: dict[str, Any]) -> str:
    return f"{side} " + ", ".join(f"{name} {value:.4g}" for name, value in scalars_of(summary).items())
