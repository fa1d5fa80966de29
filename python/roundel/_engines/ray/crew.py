"""One call of a function on a team's ranks, from the driver."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import ray

from roundel._comm import settings
from roundel._comm.channel import Message
from roundel._engines.ray import placement
from roundel._engines.ray.actor import Order
from roundel._engines.ray.options import RayBackend
from roundel._engines.ray.team import Team, failure_of
from roundel._job import checks
from roundel._job.engine import Crew, Offer
from roundel._job.failure import Failure
from roundel._job.output import Output
from roundel._job.supervisor import Supervisor
from roundel._job.task import Task
from roundel._pickling import Pickled

_LAST_OUTPUT_SECONDS = 0.3
_HIRING_SECONDS = 20.0  # for room that was free a moment ago
_OBITUARY_SECONDS = 1.0  # for Ray to say how an actor died


class RayCrew(Crew):
    """It starts at once. `attend` must follow, on any thread, since that is what answers the ranks."""

    def __init__(
        self,
        team: Team,
        task: Task,
        parts: Sequence[object] = (),
        *,
        on_worker: bool = False,
        rank_0_only: bool = False,
    ) -> None:
        """A team that is given `parts` serves only this task."""
        self._dismisses = bool(parts)
        self.team = team
        size = len(team.actors)
        actors = team.actors[: 1 if rank_0_only else size]
        self._answers: dict[int, Pickled] = {}
        self.supervisor = supervisor = Supervisor(
            size, Output(size), loopback_only=team.beside_driver, interfaces=team.interfaces
        )
        for rank in range(len(actors), size):
            supervisor.board.withdraw(rank)
        try:
            relay = supervisor.relay
            order = ray.put(Order(task, relay.address, relay.secret, on_worker, rank_0_only))
            self.refs = [
                actor.perform.remote(order, parts[rank] if parts else None)
                for rank, actor in enumerate(actors)
            ]
            for rank, ref in enumerate(self.refs):
                ref.future().add_done_callback(functools.partial(self._hear, rank))
        except BaseException as error:
            team.abort(error)
            supervisor.close()
            raise

    def wait(self) -> None:
        self.supervisor.wait(self._is_over)
        if not self._has_all():
            raise RuntimeError("the workers were shut down before the call had ended")

    def stop(self, cause: BaseException | None) -> None:
        """Any failure ends the team. One that had ended it already is raised in this one's place."""
        supervisor, team = self.supervisor, self.team
        try:
            if cause is not None:
                team.abort(cause)
                supervisor.drain(lambda: not supervisor.links, _LAST_OUTPUT_SECONDS)
                if team.cause is not None and team.cause is not cause:
                    raise team.cause from None
        finally:
            supervisor.close()
            if self._dismisses:
                team.dismiss()

    def recalled(self) -> list[int]:
        draining = placement.draining_nodes()
        return [rank for rank, node in enumerate(self.team.nodes) if node in draining]

    def results(self) -> list[Any]:
        return [self._answers.pop(rank, Pickled(None)).open() for rank in range(len(self.refs))]

    def _has_all(self) -> bool:
        return len(self.supervisor.results if self.supervisor.tolerates_losses else self._answers) == len(
            self.refs
        )

    def _is_over(self) -> bool:
        # Ray does not notice a death while a forked child, such as a DataLoader's, has the actor's sockets.
        return not self.supervisor.mourn(_OBITUARY_SECONDS) and (self._has_all() or not self.team.active)

    def _hear(self, rank: int, future: concurrent.futures.Future[Pickled | Failure]) -> None:
        """On one of Ray's threads."""
        error = future.exception()
        answer = future.result() if error is None else failure_of(rank, error)
        if isinstance(answer, Failure):
            self.supervisor.inbox.put(answer.message())
        else:
            self._answers[rank] = answer
            self.supervisor.inbox.put(Message("answered"))


def hire(task: Task, options: RayBackend, node: str | None = None) -> Crew:
    """Start one worker of an elastic job, on the node with this address if one is given."""
    resources = options._resources() | ({} if node is None else {f"node:{node}": 0.001})
    in_group = options.use_current_placement_group and node is None  # whose bundles name no node
    options = dataclasses.replace(
        options, placement_group_timeout_s=_HIRING_SECONDS, use_current_placement_group=in_group
    )
    return RayCrew(Team(placement.Demand(resources, 1), options), task, [None])


def offer_of(options: RayBackend) -> Offer:
    return Offer(
        room=functools.partial(placement.free, options._resources(), options.use_current_placement_group),
        hire=functools.partial(hire, options=options),
        timeout=options.start_timeout or settings.start_timeout(),
        interfaces=checks.interface_names(options.nics),
    )
