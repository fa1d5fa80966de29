"""Roundel as a strategy for a `Trainer` of the `lightning` package."""

from roundel._frameworks.lightning.strategy import publish as _publish

__all__ = ["RoundelStrategy"]

RoundelStrategy = _publish("lightning.pytorch", __name__)
