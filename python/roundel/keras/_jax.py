"""The bridge to Keras's JAX backend."""

from typing import Any

import jax

from roundel._comm.calls import Call
from roundel._graphs.jax import collective
from roundel.keras._bridge import Bridge


class JaxBridge(Bridge):
    def run(self, call: Call, is_weighted: bool = False) -> list[Any]:
        return collective(call, is_weighted)

    def settle(self, present: list[bool], counts: Any) -> list[bool]:
        """A jitted step cannot know, so it applies the sum, as it does the zeros that `jax.grad` gives."""
        return (
            [True] * len(present) if isinstance(counts, jax.core.Tracer) else super().settle(present, counts)
        )
