"""Environment variables, read so that a bad one is named."""

import os
from collections.abc import Mapping

_OWN_PLACE = "ROUNDEL_LAUNCHER_PLACE"


def integer(name: str, lowest: int, highest: int | None = None) -> int:
    text = os.environ.get(name, "").strip()
    if text.isdecimal() and lowest <= int(text) and (highest is None or int(text) <= highest):
        return int(text)
    wanted = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest}"
    found = f"is {os.environ[name]!r}" if name in os.environ else "is not set"
    raise ValueError(f"the environment variable {name} must be a whole number {wanted}, but {found}")


def rank_and_size(rank_name: str, size_name: str) -> tuple[int, int]:
    size = integer(size_name, 1)
    return integer(rank_name, 0, size - 1), size


def marked_as_own(variables: Mapping[str, str]) -> dict[str, str]:
    """Add to torch's variables what tells that Roundel set them, and that no other launcher did."""
    return {**variables, _OWN_PLACE: _place_in(variables)}


def are_own() -> bool:
    """Whether torch's variables are those of a Roundel worker. A process that it starts is no rank."""
    return os.environ.get(_OWN_PLACE) == _place_in(os.environ) and not is_under_torchrun()


def is_under_torchrun() -> bool:
    """Roundel's launchers remove this variable, so a torchrun that has set it is the inner launcher."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def _place_in(variables: Mapping[str, str]) -> str:
    return " ".join(variables.get(name, "") for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))


def first_set(*names: str) -> str | None:
    """Return the first of `names` that has a value."""
    return next((name for name in names if os.environ.get(name)), None)
