"""The actor that takes blocks from Spark's tasks, and owns them in its node's object store."""

import secrets
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray

from roundel import _core
from roundel._comm.channel import Channel, Message


class Keeper:
    """It takes no CPU, since Spark may hold them all, and does not belong to Spark, which may be stopped."""

    def __init__(self, loopback_only: bool, ports: Sequence[int]) -> None:
        self._secret = secrets.token_hex(32)
        self._gate = _core.Gate(self._secret.encode(), loopback_only, ports=ports)
        self._blocks: dict[str, Any] = {}
        threading.Thread(target=self._accept, name="roundel-keeper", daemon=True).start()

    def door(self) -> tuple[str, str]:
        """Return the address and the secret with which to send blocks."""
        return self._gate.address, self._secret

    def finish(self, names: Sequence[str]) -> list[Any]:
        """Stop listening, and return references to these blocks. Others are from attempts that failed."""
        self._gate.close()
        blocks, self._blocks = self._blocks, {}
        return [blocks[name] for name in names]

    def _accept(self) -> None:
        while (line := self._gate.accept()) is not None:
            threading.Thread(
                target=self._serve, args=[Channel(*line)], name="roundel-keeper", daemon=True
            ).start()

    def _serve(self, channel: Channel) -> None:
        try:
            while (message := channel.receive()) is not None:
                # Ray hands an array back without a copy.
                self._blocks[message["name"]] = ray.put(np.frombuffer(message.blobs[0], np.uint8))
                channel.send(Message("kept"))
        except Exception as error:
            channel.send(Message("refused", reason=f"{type(error).__name__}: {error}"))
        finally:
            channel.close()
