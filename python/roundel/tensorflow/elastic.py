"""Horovod's elastic training for TensorFlow."""

from collections.abc import Iterable
from typing import Any

from roundel._comm.objects import broadcast_object
from roundel._comm.place import rank
from roundel.common.elastic import ObjectState, run
from roundel.keras.elastic import KerasState
from roundel.tensorflow._collectives import broadcast_variables

__all__ = ["TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowState(ObjectState):
    """Keeps a list of variables, and each keyword. `session` has no effect."""

    def __init__(self, variables: Iterable[Any] | None = None, session: None = None, **kwargs: Any) -> None:
        self.variables = list(variables or ())
        super().__init__(broadcast_object, rank, **kwargs)
        self.save()

    def save(self) -> None:
        """Keep a copy in memory."""
        self._saved_variables = [each.numpy() for each in self.variables]
        super().save()

    def restore(self) -> None:
        """Go back to the last copy."""
        for variable, value in zip(self.variables, self._saved_variables, strict=True):
            variable.assign(value)
        super().restore()

    def sync(self) -> None:
        """Give every rank the state of rank 0, and save it. Collective."""
        broadcast_variables(self.variables, 0)
        super().sync()


class TensorFlowKerasState(KerasState):
    """As `roundel.keras.elastic.KerasState`. `backend` has no effect."""

    def __init__(self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)
