"""A job's actors, from their placement to their end."""

import collections
import itertools
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from roundel._comm import settings
from roundel._comm.launch import Launch, network_id
from roundel._engines.ray.actor import Assignment, Whereabouts, Worker
from roundel._engines.ray.options import RayBackend
from roundel._engines.ray.placement import Demand, Room
from roundel._job import checks
from roundel._job.environment import LOOPBACK, rank_variables
from roundel._job.failure import Failure
from roundel._job.resources import ASSIGNED
from roundel._job.reused_process import project_path

LastRite = Callable[[BaseException | None], None]  # called with the cause as the team ends

_EXIT_SECONDS = 2.0

_Actor: Any = ray.remote(max_restarts=0)(Worker)


class Team:
    """One actor for each rank. Ray ends them, and frees their room, if this process dies."""

    def __init__(self, demand: Demand, options: RayBackend) -> None:
        self.interfaces = checks.interface_names(options.nics)
        self.actors: list[Any] = []
        self.cause: BaseException | None = None  # why the team was ended early
        self.last_rites: list[LastRite] = []
        self._lock = threading.Lock()
        room = Room(demand, options.use_current_placement_group, options._placement_timeout())
        self._connection = _connection()
        self._end: weakref.finalize[..., Team] = weakref.finalize(
            self, _end, self.actors, self.last_rites, room, self._connection
        )
        self._end.atexit = False
        try:
            self.actors += [_Actor.options(**chosen).remote() for chosen in room.actor_options()]
            greetings = [actor.whereabouts.remote() for actor in self.actors]
            room.await_actors(greetings)
            self._assign(_answers(greetings), options)
        except BaseException as error:
            self.abort(error)
            raise

    @property
    def connected(self) -> bool:
        """Whether this process still has the connection to Ray that the actors came from."""
        return _connection() == self._connection

    @property
    def active(self) -> bool:
        return self._end.alive and self.connected

    def abort(self, cause: BaseException | None) -> None:
        """Kill the actors. Only the first cause is kept, since the calls that are cut short fail too."""
        with self._lock:
            if pending := self._end.detach():
                self.cause = cause
                _, end, arguments, _ = pending
                end(*arguments, cause)

    def dismiss(self) -> None:
        """End actors that are idle, letting them run their exit handlers."""
        try:
            if self.active:
                exits = [actor.__ray_terminate__.remote() for actor in self.actors]
                ray.wait(exits, num_returns=len(exits), timeout=_EXIT_SECONDS)
        finally:
            self.abort(None)

    def _assign(self, found: list[Whereabouts], options: RayBackend) -> None:
        # The ranks on a node are consecutive, and rank 0 is beside the driver's files if it can be.
        here = network_id()
        order = sorted(range(len(found)), key=lambda i: (found[i].network != here, found[i].node))
        self.actors[:] = [self.actors[i] for i in order]
        places = [found[i] for i in order]
        self.nodes = [place.node for place in places]
        self.beside_driver = all(place.network == here for place in places)

        one_host = len({place.network for place in places}) == 1
        secret, env, path = secrets.token_hex(32).encode(), options._environment(), project_path()
        timeout = options.start_timeout or settings.start_timeout()
        devices = _visible_devices(places)
        master = LOOPBACK if one_host else places[0].address
        assignments = []
        for rank, variables in enumerate(rank_variables(self.nodes)):
            gpus = {"CUDA_VISIBLE_DEVICES": devices[self.nodes[rank]]}  # newer Ray shows unreserved ones too
            if places[rank].gpus:
                gpus[ASSIGNED] = places[rank].gpus[0]
            launch = Launch(rank, len(places), secret, str, one_host, timeout, self.interfaces, gathers=True)
            assignments.append(Assignment(launch, gpus | env | variables, path, master))
        port = self.actors[0].sit.remote(assignments[0], None)  # Ray hands the others its value
        others = zip(self.actors[1:], assignments[1:], strict=True)
        _answers([port, *(actor.sit.remote(each, port) for actor, each in others)])


def failure_of(rank: int, error: BaseException) -> Failure:
    """Describe an error that Ray gave in place of a rank's answer."""
    verb = "died" if isinstance(error, RayActorError) else "failed"
    return Failure(rank, f"{verb}, and Ray reports:\n{error}")


def _answers(refs: Sequence[Any]) -> list[Any]:
    answers = []
    for rank, ref in enumerate(refs):
        try:
            answers.append(ray.get(ref))
        except RayError as error:
            raise failure_of(rank, error).error() from None
    return answers


def _visible_devices(places: Sequence[Whereabouts]) -> dict[str, str]:
    """List each node's GPUs so that a local rank, as an index, picks one that its worker has reserved."""
    by_node = collections.defaultdict(list)
    for place in places:
        by_node[place.node].append(place.gpus)
    return {
        node: ",".join(dict.fromkeys(itertools.chain(*zip(*lists, strict=True))))
        for node, lists in by_node.items()
    }


def _connection() -> object:
    """Tell this `ray.init()` from any other. Most of Ray's functions would start a cluster if none ran."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _end(
    actors: list[Any],
    rites: list[LastRite],
    room: Room,
    connection: object,
    cause: BaseException | None = None,
) -> None:
    if _connection() == connection:
        for rite in rites:
            rite(cause)
        for actor in actors:
            ray.kill(actor)
        room.release()
    actors.clear()
