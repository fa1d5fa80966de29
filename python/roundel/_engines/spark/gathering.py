"""How the ranks find each other through Spark alone.

Spark's allGather takes a second, so each init() makes just one. If the driver has sent no secret, rank 0
draws one and passes it along with its address. It is then in no plan that a server could log or show.
"""

import dataclasses
import json
import queue
import secrets
import threading
from collections.abc import Callable
from typing import Any

from pyspark import BarrierTaskContext

from roundel._comm.launch import Launch
from roundel._errors import HorovodInternalError


@dataclasses.dataclass(frozen=True)
class LateLaunch(Launch):
    """A launch whose secret is looked for when init() reads it, since a function need never call that."""

    find_secret: Callable[[], bytes] = bytes

    def __getattribute__(self, name: str) -> Any:
        return self.find_secret() if name == "secret" else super().__getattribute__(name)


class Gathering:
    def __init__(self, context: BarrierTaskContext, rank: int, secret: str | None, timeout: float) -> None:
        self._context = context
        self._rank = rank
        self._timeout = timeout
        self._drawn = secrets.token_hex(32) if secret is None and rank == 0 else None
        self._secret = secret or self._drawn
        self._address: str | None = None  # one that came with the secret, and has not been asked for
        self._has_met = False

    def secret(self) -> bytes:
        if self._secret is None:
            self._address = self._meet_in_init("")
        assert self._secret is not None
        return self._secret.encode()

    def share_address(self, address: str) -> str:
        early, self._address = self._address, None
        return early or self._meet_in_init(address)

    def share_port(self, port: str, timeout: float) -> str:
        """Pass on rank 0's port. All ranks do so before the function starts, so it counts as no init()."""
        return self._meet(port, timeout)

    def leave(self) -> None:
        """Tell the ranks that wait in init(), if this one never called it. The others may take any time."""
        if not self._has_met:
            self._all_gather({"rank": self._rank, "ended": True}, None)

    def _meet_in_init(self, address: str) -> str:
        self._has_met = True
        return self._meet(address, self._timeout)

    def _meet(self, address: str, timeout: float) -> str:
        said = self._all_gather({"rank": self._rank, "address": address, "drawn": self._drawn}, timeout)
        if ended := [message["rank"] for message in said if message.get("ended")]:
            reason = f"init() waits for every rank, but rank {min(ended)} has ended without calling it"
            raise HorovodInternalError(reason, min(ended))
        leader = next(message for message in said if message["rank"] == 0)
        self._secret = self._secret or leader["drawn"]
        return str(leader["address"])

    def _all_gather(self, message: dict[str, Any], timeout: float | None) -> list[dict[str, Any]]:
        """Spark's own has no deadline."""
        outcome: queue.SimpleQueue[list[str] | Exception] = queue.SimpleQueue()

        def gather() -> None:
            try:
                outcome.put(self._context.allGather(json.dumps(message)))
            except Exception as error:
                outcome.put(error)

        threading.Thread(target=gather, name="roundel-gather", daemon=True).start()
        try:
            messages = outcome.get(timeout=timeout)
        except queue.Empty:
            waited = f"{timeout:g} s (the start timeout)"
            raise HorovodInternalError(f"not every rank called init() within {waited}") from None
        if isinstance(messages, Exception):
            raise messages
        return [json.loads(text) for text in messages]
