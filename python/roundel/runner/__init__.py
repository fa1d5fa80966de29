"""`run`, under the name that Horovod also gives it."""

from roundel._engines.local.api import run

__all__ = ["run"]
