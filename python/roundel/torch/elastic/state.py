"""Horovod's elastic state for torch, and the handlers that keep each kind of object in it."""

import copy
from collections.abc import Iterable
from typing import Any

import torch

from roundel._comm.objects import broadcast_object
from roundel._comm.place import rank
from roundel.common.elastic import ObjectState
from roundel.torch.elastic.sampler import ElasticSampler
from roundel.torch.functions import broadcast_optimizer_state, broadcast_parameters

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


class StateHandler:
    """Keeps one object in place. Unless a subclass knows better, it goes by the object's `state_dict`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Keep a copy in memory."""
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        """Go back to the last copy."""
        self.value.load_state_dict(copy.deepcopy(self._saved))

    def sync(self) -> None:
        """Give every rank the state of rank 0. Collective."""
        self.value.load_state_dict(broadcast_object(self.value.state_dict()))

    def set_value(self, value: Any) -> None:
        """Keep another object, and save it."""
        self.value = value
        self.save()


class ModelStateHandler(StateHandler):
    """For a module."""

    def sync(self) -> None:
        """Give every rank the state of rank 0. Collective."""
        state = self.value.state_dict()
        broadcast_parameters(
            {name: each for name, each in state.items() if torch.is_tensor(each)}, root_rank=0
        )
        if others := {name: each for name, each in state.items() if not torch.is_tensor(each)}:
            self.value.load_state_dict(state | broadcast_object(others))


class OptimizerStateHandler(StateHandler):
    """For an optimizer. Gradients that a broken step has left are dropped."""

    def restore(self) -> None:
        """Go back to the last copy."""
        super().restore()
        self.value.zero_grad()
        for name in ("grad_scale", "found_inf"):  # a GradScaler sets these for the length of a step
            vars(self.value).pop(name, None)

    def sync(self) -> None:
        """Give every rank the state of rank 0. Collective."""
        broadcast_optimizer_state(self.value, root_rank=0)


class SamplerStateHandler(StateHandler):
    """For an `ElasticSampler`, which divides its indices anew."""


class _ScalerStateHandler(StateHandler):
    def restore(self) -> None:
        super().restore()
        if self.value.is_enabled():  # it would take the broken step for still running
            self.value._per_optimizer_states.clear()


_Registry = list[tuple[type, type[StateHandler]]]

_registry: _Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
    # A copy of one of these would be cut off from its optimizer.
    (torch.optim.lr_scheduler.LRScheduler, StateHandler),
    (torch.amp.GradScaler, _ScalerStateHandler),
]


def get_handler_registry() -> _Registry:
    """Return the pairs of a type and its handler's class. The first that matches is taken."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    """Replace those pairs, for the states that are made from now on."""
    global _registry
    _registry = list(registry)


class TorchState(ObjectState):
    """Keeps each keyword as an attribute: by its handler if its type has one, and otherwise as a copy."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        given = {"model": model, "optimizer": optimizer, **kwargs}
        handlers: dict[str, StateHandler] = {}
        for name, value in given.items():
            if kind := next((kind for handled, kind in _registry if isinstance(value, handled)), None):
                handlers[name] = kind(value)
        vars(self).update(given, _handlers=handlers)
        super().__init__(
            broadcast_object, rank, **{name: given[name] for name in given if name not in handlers}
        )
        self.save()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._handlers:
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        """Keep a copy in memory."""
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        """Go back to the last copy."""
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        """Give every rank the state of rank 0, and save it. Collective."""
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    _handlers: dict[str, StateHandler]
