"""What torchrun, mpirun, Slurm and hand-written scripts say about a rank's place in its job."""

import dataclasses
import hashlib
import os
import re
import socket

from roundel._comm.launchers.variables import are_own, first_set, integer, is_under_torchrun, rank_and_size

_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # from here up: the batch script, salloc's shell and the like


@dataclasses.dataclass(frozen=True)
class Place:
    launcher: str
    rank: int
    size: int
    job: str  # the same on all ranks, and different in any other job that runs at the same time
    one_host: bool = False  # known to be so
    first_host: str | None = None  # rank 0's, if the launcher tells
    port_taken: bool = False  # the launcher itself listens on MASTER_PORT

    @property
    def identity(self) -> bytes:
        return hashlib.sha256(os.fsencode(f"{self.launcher}\n{self.size}\n{self.job}")).digest()


def find_place() -> Place | None:
    """Ask the innermost kind of launcher first: torchrun may run under mpirun, and either under Slurm."""
    place = _torch() or _open_mpi() or _hydra() or _slurm()
    if place is None and (os.environ.get("RANK", "0") != "0" or os.environ.get("WORLD_SIZE", "1") != "1"):
        rank_and_size("RANK", "WORLD_SIZE")  # names the one that is missing
    return place


def _values(*names: str) -> str:
    return "\n".join(os.environ.get(name, "") for name in names)


def _all_here(local_size_name: str, size: int) -> bool:
    return local_size_name in os.environ and integer(local_size_name, 1) == size


def _torch() -> Place | None:
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ or are_own():
        return None
    rank, size = rank_and_size("RANK", "WORLD_SIZE")
    if size > 1 and not first_set("MASTER_ADDR"):
        raise ValueError("RANK and WORLD_SIZE are set, so MASTER_ADDR must be too: it names rank 0's host")
    port = integer("MASTER_PORT", 1, 65535) if size > 1 else 0
    torchrun = is_under_torchrun()
    # Each host counts only its own restarts. Ranks meet over live connections, so no address is left over.
    job = f"{port}\n{_values('TORCHELASTIC_RUN_ID')}"
    launcher = "torchrun" if torchrun else "RANK and WORLD_SIZE"
    return Place(launcher, rank, size, job, _all_here("LOCAL_WORLD_SIZE", size), port_taken=torchrun)


def _open_mpi() -> Place | None:
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return None
    rank, size = rank_and_size("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    # Version 5's namespace is unique. Version 4's is a 16-bit hash, so its random transport key is added.
    job = _values("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports")
    return Place("mpirun", rank, size, job, _all_here("OMPI_COMM_WORLD_LOCAL_SIZE", size))


def _hydra() -> Place | None:
    """The mpirun of MPICH and Intel MPI."""
    if "MPI_LOCALNRANKS" not in os.environ or "PMI_SIZE" not in os.environ:
        return None
    rank, size = rank_and_size("PMI_RANK", "PMI_SIZE")
    one_host = _all_here("MPI_LOCALNRANKS", size)
    return Place("mpirun", rank, size, _hydra_proxy() if one_host else "", one_host)


def _hydra_proxy() -> str:
    """No variable names the job, but its ranks on one host have sockets to the same process."""
    try:
        with socket.socket(fileno=os.dup(integer("PMI_FD", 0))) as to_proxy:
            return to_proxy.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12).hex()
    except (OSError, ValueError) as error:
        raise ValueError(f"mpirun's PMI_FD is not usable here, so its ranks cannot meet: {error}") from None


def _slurm() -> Place | None:
    # A batch script also has SLURM_PROCID and SLURM_NTASKS, yet only srun starts that many tasks.
    step = first_set("SLURM_STEP_ID", "SLURM_STEPID")
    if "SLURM_PROCID" not in os.environ or not (step or first_set("SLURM_STEP_NUM_TASKS")):
        return None
    if step and integer(step, 0) >= _SLURM_SPECIAL_STEPS:
        return None
    rank, size = rank_and_size("SLURM_PROCID", first_set("SLURM_STEP_NUM_TASKS") or "SLURM_NTASKS")
    job = _values("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEPID")
    count = first_set("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
    nodes = first_set("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    one_host = count is not None and integer(count, 1) == 1
    return Place("srun", rank, size, job, one_host, first_node(os.environ[nodes]) if nodes else None)


def first_node(nodes: str) -> str:
    """Return `gpu07` for Slurm's `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]
