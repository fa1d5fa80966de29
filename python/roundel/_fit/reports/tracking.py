"""Logging a fit to the MLflow run that is active, if there is one."""

import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from roundel._fit.reports.history import scalars_of

_PRIVATE = ("store", "backend", "storage_options", "backend_env")  # they may hold credentials
_LONGEST = 500


@contextlib.contextmanager
def tracked(parameters: Mapping[str, Any]) -> Iterator[Callable[[dict[str, Any]], None] | None]:
    """Yield what logs an entry of the history. A run that has a fit already gets a child run."""
    mlflow = sys.modules.get("mlflow")
    if mlflow is None or (run := mlflow.active_run()) is None:
        yield None
        return
    shown = {name: _shown(value) for name, value in parameters.items() if name not in _PRIVATE}
    with contextlib.ExitStack() as stack:
        with _forgiven():
            logged = mlflow.get_run(run.info.run_id).data
            if "roundel.fit" in logged.tags:
                stack.enter_context(mlflow.start_run(nested=True))
            elif logged.params:  # the user's own stay, since MLflow cannot change one
                shown = {name: value for name, value in shown.items() if name not in logged.params}
            mlflow.set_tag("roundel.fit", parameters["run_id"])
            mlflow.log_params({name: value for name, value in shown.items() if value is not None})
        yield functools.partial(_log, mlflow)


def _log(mlflow: Any, entry: dict[str, Any]) -> None:
    sides = [
        (prefix, entry[side]) for side, prefix in (("train", "train"), ("validation", "val")) if side in entry
    ]
    figures = {f"{prefix}_{name}": value for prefix, own in sides for name, value in scalars_of(own).items()}
    with _forgiven():
        mlflow.log_metrics(
            {re.sub(r"[^\w./ -]", "_", name): value for name, value in figures.items()}, entry["epoch"]
        )


def _shown(value: Any) -> str | None:
    """Only plain values are spelt out. An object's own text may be long, or hold rows."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(str(_shown(item)) for item in value)}]"[:_LONGEST] if value else None
    if isinstance(value, Mapping):
        return str({key: _shown(item) for key, item in value.items()})[:_LONGEST]
    if value is None or isinstance(value, str | int | float) or type(value).__module__ == "roundel":
        return None if value is None else str(value)[:_LONGEST]
    return str(getattr(value, "__name__", type(value).__name__))


@contextlib.contextmanager
def _forgiven() -> Iterator[None]:
    """A tracking server that is down must not cost the fit."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"the fit goes on, but MLflow has not logged all of it: {error}", stacklevel=1)
