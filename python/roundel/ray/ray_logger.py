"""Reports from the workers of an elastic executor to its driver."""

from typing import Any

from roundel._job import events

__all__ = ["log"]


def log(info_dict: dict[str, Any]) -> None:
    """Give a dict to each of the `callbacks` of the executor's `run`."""
    events.send(info_dict)
