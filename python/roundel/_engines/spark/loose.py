"""Ranks as ordinary tasks, where a barrier stage is refused or would end them all when one is lost.

Each is a job of its own, so that Spark neither speculates on it nor fails the others for it. The tasks learn
of each other through the driver, which sends away one that Spark has started again.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

from roundel._comm.channel import Channel, Message
from roundel._comm.launch import network_id
from roundel._comm.launchers.own import DIAL_SECONDS
from roundel._errors import HorovodInternalError
from roundel._job.environment import LOOPBACK
from roundel._job.failure import Failure
from roundel._job.relay import Inbox


def arrive(relay: str, secret: str, partition: int) -> Message | None:
    """In a task: wait for the others. The answer has `hosts` by partition, and `one_host`."""
    with contextlib.closing(Channel.dial(relay, secret.encode(), DIAL_SECONDS)) as channel:
        host = channel.socket.getsockname()[0].removeprefix("::ffff:")
        channel.send(Message("arrival", partition=partition, host=host, network=network_id()))
        return channel.receive()


class NoBarrier:
    """Stands in for the context through which ranks would meet without their driver."""

    def allGather(self, message: str) -> NoReturn:
        raise HorovodInternalError("outside a barrier stage, every rank must be able to reach the driver")


class Arrivals:
    """The driver's side."""

    def __init__(
        self, size: int, driver_host: str, inbox: Inbox, ranks: Callable[[], dict[int, int]]
    ) -> None:
        """`ranks` gives them by partition."""
        self.waiting: dict[int, Message] = {}
        self.are_complete = False
        self._ranks = ranks
        self._size, self._driver_host, self._inbox = size, driver_host, inbox

    def take(self, arrival: Message) -> None:
        partition = arrival["partition"]
        if self.are_complete:
            self._inbox.put(
                Failure(self._ranks().get(partition, partition), "died, or its executor was lost").message()
            )
            arrival["channel"].close()
            return
        self.waiting[partition] = arrival
        if len(self.waiting) == self._size:
            self.are_complete = True
            tasks: list[Any] = [self.waiting[partition] for partition in range(self._size)]
            one_host, here = len({task["network"] for task in tasks}) == 1, network_id()
            hosts = [
                LOOPBACK if one_host else self._driver_host if task["network"] == here else task["host"]
                for task in tasks
            ]
            for task in tasks:
                task["channel"].send(Message("arrivals", hosts=hosts, one_host=one_host))
