"""A list of optimizers, or of schedulers, as one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from roundel._frameworks.torch.rates import takes_figure


class Optimizers(Optimizer):
    """A function that makes the scheduler gets this, to use as one optimizer or as the list."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(self.optimizers)

    def __getitem__(self, index: int) -> Optimizer:
        return self.optimizers[index]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self for group in each.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return {weight: own for each in self for weight, own in each.state.items()}

    @property
    def defaults(self) -> Any:  # type: ignore[override]
        return {
            key: value
            for key, value in self[0].defaults.items()
            if all(key in each.defaults for each in self)
        }

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [each.state_dict() for each in self]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for each, own in zip(self, state_dict["optimizers"], strict=True):
            each.load_state_dict(own)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self:
            each.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure and closure()
        for each in self:
            each.step()
        return loss


class Schedulers(LRScheduler):
    def __init__(self, schedulers: Sequence[LRScheduler]) -> None:
        self._schedulers = list(schedulers)

    def step(self, *figure: Any) -> None:
        for each in self._schedulers:
            each.step(*(figure if takes_figure(each) else ()))

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [each.state_dict() for each in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for each, own in zip(self._schedulers, state_dict["schedulers"], strict=True):
            each.load_state_dict(own)
