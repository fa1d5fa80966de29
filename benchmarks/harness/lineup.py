"""Starting Roundel and its peers as teams, and saying which peers are absent, and why."""

import contextlib
import itertools
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import BENCHMARKS, RANKS, ROOT
from harness.program import log
from harness.teams import Team
from harness.turns import Turn

Teams = dict[str, Team]  # one library, by its setting; empty if it is absent

PEERS_FOLDER = Path(os.environ.get("BENCH_PEERS") or ROOT / "build" / "peers").resolve()
HOROVOD_CYCLES = ("1", "0.1", "0")  # in ms; the first is its default
_NAMES = {"roundel": "Roundel", "gloo": "Gloo", "horovod": "Horovod", "openmpi": "Open MPI"}
_NAMES |= {"mpich": "MPICH", "deepspeed": "DeepSpeed"}
_NAMES |= {"roundel_alone": "Roundel", "tensorflow_own": "TensorFlow", "jax_own": "JAX"}
_MPICH = ["mpirun", "-launcher", "fork", "-hosts", "127.0.0.1", "-np", str(RANKS)]
_OPEN_MPI = ["mpirun", "--allow-run-as-root", "--host", f"localhost:{RANKS}", "-np", str(RANKS)]
_TUNED = {"OMPI_MCA_coll_tuned_use_dynamic_rules": "1"}
_OPEN_MPI_ALGORITHMS = {
    "its own choice": {},
    "recursive doubling": _TUNED | {"OMPI_MCA_coll_tuned_allreduce_algorithm": "3"},
    "segmented ring": _TUNED
    | {
        "OMPI_MCA_coll_tuned_allreduce_algorithm": "5",
        "OMPI_MCA_coll_tuned_allreduce_algorithm_segmentsize": str(256 << 10),
    },
}
_ports = itertools.count(29500)  # all free, in a network namespace of our own


class Lineup(contextlib.ExitStack):
    """The teams that do one job, which names a module in `ranks`. They end with the `with` block."""

    def __init__(self, job: str, without: Sequence[str] = ()) -> None:
        super().__init__()
        self._job, self._without = job, without
        self._notes: dict[str, str] = {}

    def roundel(self, size: int = RANKS, hosts: Sequence[Any] = (), **env: str) -> Teams:
        return self._by_hand("roundel", size, hosts, env | {"ROUNDEL_SECRET": secrets.token_hex()})

    def of_framework(self, library: str, **env: str) -> Team:
        return self._by_hand(library, RANKS, (), env | {"ROUNDEL_SECRET": secrets.token_hex()})["default"]

    def gloo(self, size: int = RANKS, hosts: Sequence[Any] = ()) -> Teams:
        if self._is_absent("gloo"):
            return {}
        return self._by_hand("gloo", size, hosts, {"GLOO_SOCKET_IFNAME": "eth0" if hosts else "lo"})

    def horovod(self, cycles: Sequence[str] = HOROVOD_CYCLES) -> Teams:
        settings = {f"cycle of {ms} ms": {"HOROVOD_CYCLE_TIME": ms} for ms in cycles}
        return self._installed("horovod", "horovod", _MPICH, RANKS, settings)

    def horovod_alone(self) -> Teams:
        """Ranks in Horovod's environment that do not start it."""
        return self._installed("horovod", "nothing", _MPICH, RANKS, {"default": {}})

    def horovod_driver(self) -> Teams:
        """One process in Horovod's environment, which starts ranks with the command in MPIRUN."""
        return self._installed("horovod", "nothing", [], 1, {"default": {"MPIRUN": " ".join(_MPICH)}})

    def openmpi(self, algorithms: int = len(_OPEN_MPI_ALGORITHMS)) -> Teams:
        settings = dict(itertools.islice(_OPEN_MPI_ALGORITHMS.items(), algorithms))
        return self._installed("openmpi", "mpi", _OPEN_MPI, RANKS, settings)

    def mpich(self) -> Teams:
        return self._installed("mpich", "mpi", _MPICH, RANKS, {"default": {}})

    def deepspeed(self) -> Teams:
        if self._is_absent("deepspeed"):
            return {}
        home = PEERS_FOLDER / "deepspeed"
        env = {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": str(RANKS), "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"TORCH_EXTENSIONS_DIR": str(home / "extensions"), "PATH": f"{home}/bin:{os.environ['PATH']}"}
        return self._by_hand("deepspeed", RANKS, (), env, str(home / "bin" / "python"))

    def print_notes(self) -> None:
        """Print the peers' versions, and the reason for each that is absent."""
        print(*self._notes.values(), sep="\n")

    def _is_absent(self, peer: str) -> bool:
        if peer in self._without:
            reason = "it was left out of this run"
        elif peer == "gloo" or (PEERS_FOLDER / peer / ".installed").exists():
            return False
        elif (failure := PEERS_FOLDER / f"{peer}.absent").exists():
            reason = failure.read_text().strip()
        else:
            reason = "`scripts/install-peers` has not installed it"
        self._notes[peer] = f"{_NAMES[peer]} is absent: {reason}."
        return True

    def _by_hand(
        self,
        library: str,
        size: int,
        hosts: Sequence[Any],
        env: Mapping[str, str],
        python: str = sys.executable,
    ) -> Teams:
        address = hosts[0].address if hosts else "127.0.0.1"
        meeting = {"WORLD_SIZE": str(size), "MASTER_ADDR": address, "MASTER_PORT": str(next(_ports))}
        commands = [
            [*(hosts[rank].command() if hosts else []), "env", f"RANK={rank}", python] for rank in range(size)
        ]
        return {"default": self._start(library, library, commands, size, {**env, **meeting}, polls=False)}

    def _installed(
        self, peer: str, library: str, launcher: list[str], size: int, settings: Mapping[str, dict[str, str]]
    ) -> Teams:
        if self._is_absent(peer):
            return {}
        python = PEERS_FOLDER / peer / "bin" / "python"
        common = {"PATH": f"{python.parent}:{os.environ['PATH']}", "PYTHONNOUSERSITE": "1"}
        common["PYTHONWARNINGS"] = "ignore"
        polls = library != "nothing"
        return {
            setting: self._start(peer, library, [[*launcher, str(python)]], size, common | env, polls)
            for setting, env in settings.items()
        }

    def _start(
        self, peer: str, library: str, commands: list[list[str]], size: int, env: dict[str, str], polls: bool
    ) -> Team:
        log(f"Starting {_NAMES[peer]}")
        folder = self.enter_context(tempfile.TemporaryDirectory())
        listener = self.enter_context(socket.create_server(f"{folder}/socket", family=socket.AF_UNIX))
        path = os.pathsep.join(filter(None, [str(BENCHMARKS), os.environ.get("PYTHONPATH")]))
        env = os.environ | env | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path, "TEAM_FOLDER": folder}
        serve = ["-m", "ranks.serve", library, self._job]
        launchers = [
            subprocess.Popen([*command, *serve], env=env, stdin=subprocess.DEVNULL, stdout=sys.stderr)
            for command in commands
        ]
        team = Team(_NAMES[peer], listener, launchers, polls)
        self.callback(team.close)
        team.gather(size)
        if team.version:
            self._notes[peer] = f"{team.name} is {team.version}."
        return team


def entries(teams: Teams, works: Sequence[str], seconds: float) -> dict[str, Turn]:
    """Return a turn for every way to do one thing: each team, with each of `works`, free and bound."""
    return {
        ", ".join([*[setting] * (len(teams) > 1), *[work] * (len(works) > 1), placement]): turn
        for (setting, team), work in itertools.product(teams.items(), works)
        for placement, turn in team.placements(work, seconds).items()
    }
