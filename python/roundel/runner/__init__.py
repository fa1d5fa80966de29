"""`run`, under the name that Horovod also gives it."""

from roundel._engine.api import run

__all__ = ["run"]
