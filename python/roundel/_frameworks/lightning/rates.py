"""Learning rates that are multiplied within a training step, and are the user's own everywhere else.

Callbacks, schedulers and checkpoints work out rates from one another's, so any of them that saw a multiplied
rate would hand it on, to be multiplied again.
"""

import contextlib
import enum
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

# A scalar of NumPy 1 leaves arithmetic only to a subclass of its own.
_Float: Any = np.float64 if np.__version__.startswith("1.") else float


class View(enum.Enum):
    """What the parameter groups hold."""

    OWN = enum.auto()
    SHOWN = enum.auto()  # multiplied, while the user's code may read or replace them
    USED = enum.auto()  # multiplied, in plain types, for the optimizer


class ScaledRates:
    def __init__(self, optimizers: Callable[[], Iterable[Any]], scale: int) -> None:
        self._optimizers = optimizers  # they, and their groups, may change during a fit
        self._scale = scale
        self._view = View.OWN
        self._set: dict[int, tuple[Any, Any]] = {}  # by group: the user's rate, and what stands for it
        self._shows = True  # until the user's code sets a rate of its own
        self._shielded: dict[int, tuple[Any, type]] = {}

    @contextlib.contextmanager
    def seen_as(self, view: View) -> Iterator[None]:
        before = self._view
        self._change_to(view)
        try:
            yield
        finally:
            self._change_to(before)

    def shield(self, scheduler: Any) -> None:
        """Until `close`, let a scheduler see the user's rates even if a training step calls it."""
        if id(scheduler) not in self._shielded and hasattr(kind := type(scheduler), "step"):
            self._shielded[id(scheduler)] = (scheduler, kind)
            # A method on the instance would get into its state dict.
            step = self.seen_as(View.OWN)(kind.step)
            scheduler.__class__ = type(kind.__name__, (kind,), {"step": step})

    def close(self) -> None:
        for scheduler, kind in self._shielded.values():
            scheduler.__class__ = kind

    def _change_to(self, view: View) -> None:
        if view is self._view:
            return
        groups = {id(group): group for each in self._optimizers() for group in each.param_groups}
        own = {key: self._own(group) for key, group in groups.items() if group.get("lr") is not None}
        self._view, self._set = view, {}
        for key, rate in own.items():
            if view is View.USED:
                groups[key]["lr"] = rate * self._scale
            elif view is View.SHOWN and self._shows and isinstance(rate, int | float):
                groups[key]["lr"] = _Shown(rate * self._scale, rate)
            else:  # a tensor may be changed in place
                groups[key]["lr"] = rate
            self._set[key] = (rate, groups[key]["lr"])

    def _own(self, group: dict[str, Any]) -> Any:
        rate, (own, standing) = group["lr"], self._set.get(id(group), (None, None))
        if rate is standing:
            return own
        if isinstance(rate, _Shown):
            return rate.own
        if self._view is View.USED:  # an optimizer may adapt its rate
            return rate / self._scale
        if isinstance(standing, _Shown):
            self._shows = False
            if standing.was_converted():
                group["lr"] = own
                raise ValueError(
                    "a training step took float() of a learning rate and then set one, so it is unclear "
                    "whether scale_lr has multiplied that; leave out float(), or give scale_lr=False"
                )
        return rate


def _apply(operation: Callable[..., Any], *operands: Any) -> Any:
    result = operation(*(each.real if isinstance(each, _Shown) else each for each in operands))
    if not isinstance(result, float):
        return result
    origin = next(each for each in operands if isinstance(each, _Shown))
    return _Shown(result, operation(*(getattr(each, "own", each) for each in operands)), origin)


def _on_both(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return lambda left, right: _apply(operation, left, right), lambda right, left: _apply(
        operation, left, right
    )


def _on_own(comparison: Callable[[Any, Any], Any]) -> Any:
    """A floor or a ceiling is in the user's own terms."""
    return lambda left, right: comparison(left.own, getattr(right, "own", right))


class _Shown(_Float):
    """A multiplied rate that carries the user's own through arithmetic.

    That tells `group["lr"] *= 0.9`, which has been multiplied, from `group["lr"] = 0.1`, which has not.
    """

    own: float
    _conversions: list[None]  # shared with all that are computed from it

    def __new__(cls, scaled: float, own: float, origin: "_Shown | None" = None) -> "_Shown":
        shown: _Shown = super().__new__(cls, scaled)
        shown.own, shown._conversions = float(own), [] if origin is None else origin._conversions
        return shown

    @property
    def real(self) -> float:
        return float.__float__(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return float, (self.real,)

    def __float__(self) -> float:
        self._conversions.append(None)
        return self.real

    def was_converted(self) -> bool:
        return bool(self._conversions)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return _apply(functools.partial(getattr(ufunc, method), **options), *operands)

    def item(self) -> "_Shown":
        """As the NumPy scalar has for which it may stand."""
        return self

    def __round__(self, digits: Any = None) -> Any:
        return _apply(round, self, digits)

    __add__, __radd__ = _on_both(operator.add)
    __sub__, __rsub__ = _on_both(operator.sub)
    __mul__, __rmul__ = _on_both(operator.mul)
    __truediv__, __rtruediv__ = _on_both(operator.truediv)
    __pow__, __rpow__ = _on_both(operator.pow)
    __lt__, __le__, __gt__, __ge__ = map(_on_own, (operator.lt, operator.le, operator.gt, operator.ge))
