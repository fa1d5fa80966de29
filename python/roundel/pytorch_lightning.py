"""Roundel as a strategy for a `Trainer` of the `pytorch_lightning` package."""

from roundel._frameworks.lightning.strategy import publish as _publish

__all__ = ["RoundelStrategy"]

RoundelStrategy = _publish("pytorch_lightning", __name__)
