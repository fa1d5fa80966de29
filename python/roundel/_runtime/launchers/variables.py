"""Environment variables, read so that a bad one is named."""

import os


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


def first_set(*names: str) -> str | None:
    """Return the first of `names` that has a value."""
    return next((name for name in names if os.environ.get(name)), None)
