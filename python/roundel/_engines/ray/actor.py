"""One rank, as a Ray actor."""

import contextlib
import dataclasses
import faulthandler
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import ray

from roundel._comm import settings, state
from roundel._comm.launch import Launch, network_id
from roundel._comm.launchers.board import ask_board
from roundel._comm.launchers.own import DIAL_SECONDS
from roundel._comm.process_sets import Refusal, natives, publish
from roundel._errors import HorovodInternalError
from roundel._job import worker
from roundel._job.environment import with_master
from roundel._job.failure import Failure
from roundel._job.link import Link
from roundel._job.ports import reserved_port
from roundel._job.reused_process import output_sent_to, process_state
from roundel._job.task import Task
from roundel._pickling import Pickled

T = TypeVar("T")


class BaseHorovodWorker:
    """What each of a `RayExecutor`'s actors is: a process that keeps one object between calls."""

    __module__ = "roundel.ray"

    executable: Any = None
    """The object that `start_executable` built, or None."""

    def __init__(self, world_rank: int = 0, world_size: int = 1) -> None:
        self.update_env_vars(
            {"HOROVOD_HOSTNAME": self.node_id(), "HOROVOD_RANK": world_rank, "HOROVOD_SIZE": world_size}
        )

    def node_id(self) -> str:
        """Return the id of the Ray node that this worker is on."""
        return str(ray.get_runtime_context().get_node_id())

    def hostname(self) -> str:
        """Return the name of this worker's machine."""
        return socket.gethostname()

    def get_gpu_ids(self) -> list[Any]:
        """Return the GPUs that Ray has reserved for this worker."""
        return list(ray.get_gpu_ids())

    def update_env_vars(self, env_vars: Mapping[str, object]) -> None:
        """Set environment variables in this process."""
        os.environ.update({name: str(value) for name, value in env_vars.items()})

    def env_vars(self) -> dict[str, str]:
        """Return this process's environment."""
        return dict(os.environ)

    def start_executable(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Iterable[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Build the object that `execute` passes on."""
        if executable_cls is not None:
            self.executable = executable_cls(*(executable_args or ()), **(executable_kwargs or {}))

    def execute(self, func: Callable[[Any], T]) -> T:
        """Return `func(executable)`."""
        return func(self.executable)


class Whereabouts(NamedTuple):
    node: str
    network: str
    address: str
    gpus: list[str]


@dataclasses.dataclass(frozen=True)
class Assignment:
    """A worker's place in its job."""

    launch: Launch
    env: Mapping[str, str] = dataclasses.field(repr=False)
    path: Sequence[str]
    master_address: str


@dataclasses.dataclass(frozen=True)
class Order:
    """One call. Each has its own connection to the driver, while the group lasts from call to call."""

    task: Task
    relay: str
    secret: str = dataclasses.field(repr=False)
    on_worker: bool  # whether the function's first argument is the worker
    alone: bool  # whether the other ranks are left out


class Worker(BaseHorovodWorker):
    """The actor."""

    _assignment: Assignment

    def __init__(self) -> None:
        self._lifetime = contextlib.ExitStack()
        # A crash leaves no time to send output on, so its traceback goes to Ray's log, which Ray shows.
        faulthandler.enable(os.dup(2))

    def whereabouts(self) -> Whereabouts:
        gpus = [str(gpu) for gpu in self.get_gpu_ids()]
        return Whereabouts(self.node_id(), network_id(), ray.util.get_node_ip_address(), gpus)

    def sit(self, assignment: Assignment, port: int | None) -> int:
        """Take a place in the job. Rank 0, which is given no `port`, finds one for the others."""
        self._assignment = assignment
        state.set_launch(dataclasses.replace(assignment.launch, share_address=_refuse_to_meet))
        self._lifetime.enter_context(process_state(assignment.env, assignment.path))
        port = port or self._lifetime.enter_context(reserved_port(settings.port_range()))
        os.environ.update(with_master(assignment.env, assignment.master_address, port, assignment.env))
        return port

    def perform(self, order: Order, part: Any) -> Pickled | Failure:
        """Make the call. A failure is returned as well as reported, in case the link has been lost."""
        rank = self._assignment.launch.rank
        try:
            link = Link(order.relay, order.secret, rank=rank)
        except HorovodInternalError as error:
            advice = "The driver must run where the cluster can connect to it, as a Ray job's does."
            return Failure(rank, f"cannot reach the driver: {error}\n{advice}")
        link.watch()
        try:
            return worker.work(order.task, _Seat(self, order, link, part))
        except BaseException as error:
            return Failure.from_exception(rank, error)


class _Seat(worker.Seat):
    link: Link
    sends_result = False

    def __init__(self, actor: Worker, order: Order, link: Link, part: Any) -> None:
        self._actor, self._order, self.link, self._part = actor, order, link, part
        self.launch = dataclasses.replace(actor._assignment.launch, share_address=self._share_address)

    def surroundings(self) -> contextlib.AbstractContextManager[None]:
        self.link.start_pulse()
        return output_sent_to(self.link)

    def rows(self) -> Any:
        return self._part

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _collectives_refused() if self._order.alone else contextlib.nullcontext():
            return fn(self._actor, *args, **kwargs) if self._order.on_worker else fn(*args, **kwargs)

    def finish(self) -> None:
        """An executor's group lasts from call to call."""
        if not self._order.alone and (lost := state.finish(leave=self._order.task.shard is not None)):
            raise lost

    def _share_address(self, address: str) -> str:
        order, rank, timeout = self._order, self.launch.rank, self.launch.start_timeout
        assert timeout is not None
        shared = ask_board(order.relay, order.secret.encode(), rank, address, DIAL_SECONDS, timeout)
        if shared is None:
            raise HorovodInternalError("the connection to the driver was lost during init()")
        return shared


@contextlib.contextmanager
def _collectives_refused() -> Iterator[None]:
    """Idle ranks look merely slow to the core, which would wait for them without end."""
    shared = {number: native for number, native in natives.items() if len(native.ranks) > 1}
    idle: Any = Refusal(
        RuntimeError,
        "execute_single runs on rank 0 alone, so a collective in it would wait for ever: "
        "use execute or run, which call every rank",
    )
    natives.update(dict.fromkeys(shared, idle))
    publish()
    try:
        yield
    finally:  # shutdown() may have forgotten them
        natives.update({number: native for number, native in shared.items() if natives.get(number) is idle})
        publish()


def _refuse_to_meet(address: str) -> str:
    """Without a launch, each worker would silently train alone."""
    raise HorovodInternalError(
        "call init() through the executor's run or execute, not on its workers directly"
    )
