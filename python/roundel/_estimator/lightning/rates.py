"""Learning rates that are multiplied during a fit, but not where a scheduler or a checkpoint sees them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from roundel._estimator.torch.rates import Rates


class ScaledRates:
    """Multiplies the rates until `close`."""

    def __init__(self, optimizers: Sequence[Any], schedulers: Sequence[Any], scale: int) -> None:
        self._rates = [Rates(optimizer, scale, None, "") for optimizer in optimizers]
        self._schedulers = {id(scheduler): (scheduler, type(scheduler)) for scheduler in schedulers}
        self._scaled = False
        for scheduler, kind in self._schedulers.values():
            # The user's code may step it. A method on the instance would get into its state dict.
            scheduler.__class__ = type(kind.__name__, (kind,), {"step": self.unscaled()(kind.step)})
        self._set_scaled(True)

    @contextlib.contextmanager
    def unscaled(self) -> Iterator[None]:
        before = self._scaled
        self._set_scaled(False)
        try:
            yield
        finally:
            self._set_scaled(before)

    def close(self) -> None:
        self._set_scaled(False)
        for scheduler, kind in self._schedulers.values():
            scheduler.__class__ = kind

    def _set_scaled(self, scaled: bool) -> None:
        if scaled != self._scaled:
            self._scaled = scaled
            for rates in self._rates:
                (rates.multiply if scaled else rates.divide)()
