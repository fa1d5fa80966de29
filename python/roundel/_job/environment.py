"""The environment variables that workers are given."""

import collections
import os
import re
from collections.abc import Mapping, Sequence

from roundel._comm.launchers.variables import marked_as_own

LOOPBACK = "127.0.0.1"

_SETTING = re.compile(
    "(ROUNDEL|HOROVOD)_.*|CUDA_LAUNCH_BLOCKING|CUDA_MODULE_LOADING|"
    # Folders describe this machine, TF_CONFIG an outer job, and the other three are Terraform's.
    "(?!.*_(HOME|DIR)$|TF_CONFIG|TF_VAR_|TF_CLI_|TF_ENCRYPTION)"
    "(NCCL|GLOO|TORCH|PYTORCH|TORCHDYNAMO|TORCHINDUCTOR|PL|KERAS|TF|XLA|JAX|CUBLAS|CUDNN)_.*"
)
_CREDENTIAL = re.compile(
    "(?<!IB_P)KEY|TOKEN(?!IZER|S)|SECRET|PASS(WORD|WD|PHRASE)?(_|$)|CREDENTIAL|AUTH|COOKIE|^KRB5|"
    "_PWD$|_SAS(_|$)|CONNECTION_STRING",
    re.IGNORECASE,
)
_HOLDS_CREDENTIAL = re.compile(r"://[^/\s]*@|(token|secret\w*|password|[?&](sig\w*|\w*key))=", re.IGNORECASE)
# Half of one identity and half of another is none.
_IDENTITIES = (
    re.compile(
        "AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|(SESSION|SECURITY)_TOKEN|PROFILE|ROLE_ARN|WEB_IDENTITY_.*)"
    ),
    re.compile("AZURE_(CLIENT_.*|TENANT_ID|FEDERATED_TOKEN_FILE)"),
    re.compile("AZURE_STORAGE_.*"),
)
_OVER_SSH = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
_OF_OTHER_LAUNCHERS = ("NODE_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE")


def stale_names() -> list[str]:
    """Return the variables here that describe a place in an outer job, and would contradict a worker's."""
    return [name for name in os.environ if name in _OF_OTHER_LAUNCHERS or name.startswith("TORCHELASTIC_")]


def spoiling_credentials(given: Mapping[str, str]) -> list[str]:
    """Return the names of those variables that would replace this process's credentials, or mix with them."""
    own = [name for name in os.environ if _CREDENTIAL.search(name)]
    held = [identity for identity in _IDENTITIES if any(map(identity.fullmatch, own))]
    return [
        name
        for name, value in given.items()
        if os.environ.get(name) != value and (name in own or any(each.fullmatch(name) for each in held))
    ]


def job_settings() -> dict[str, str]:
    """Return the driver's settings, which other machines' processes lack. None is a key or a token."""
    return {
        name: value
        for name, value in os.environ.items()
        if _SETTING.fullmatch(name) and not (_CREDENTIAL.search(name) or _HOLDS_CREDENTIAL.search(value))
    }


def remote_environment() -> dict[str, str]:
    """Return what a process that is started over ssh needs of this one's environment."""
    return job_settings() | {name: os.environ[name] for name in _OVER_SSH if name in os.environ}


def named_variables(words: Sequence[str]) -> dict[str, str]:
    """Return what `-x NAME` and `-x NAME=VALUE` ask for."""
    found = {}
    for name, has_value, value in (word.partition("=") for word in words):
        if not name or not (has_value or name in os.environ):
            raise ValueError(f"-x names the variable {name!r}, which is not set")
        found[name] = value if has_value else os.environ[name]
    return found


def interface_variables(interfaces: Sequence[str]) -> dict[str, str]:
    names = ("ROUNDEL_INTERFACE", "HOROVOD_GLOO_IFACE", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    return dict.fromkeys(names, ",".join(interfaces)) if interfaces else {}


def rank_variables(hosts: Sequence[str]) -> list[dict[str, str]]:
    """Return, for each rank, the variables that say its place to Horovod and to torch. `hosts` is by rank."""
    local_sizes = collections.Counter[str]()
    cross_sizes = collections.Counter[int]()
    places = []
    for host in hosts:
        local_rank = local_sizes[host]
        places.append((host, local_rank, cross_sizes[local_rank]))
        local_sizes[host] += 1
        cross_sizes[local_rank] += 1
    numbers = {host: number for number, host in enumerate(local_sizes)}
    return [
        {
            "HOROVOD_HOSTNAME": host,
            "HOROVOD_RANK": str(rank),
            "HOROVOD_SIZE": str(len(hosts)),
            "HOROVOD_LOCAL_RANK": str(local_rank),
            "HOROVOD_LOCAL_SIZE": str(local_sizes[host]),
            "HOROVOD_CROSS_RANK": str(cross_rank),
            "HOROVOD_CROSS_SIZE": str(cross_sizes[local_rank]),
            "RANK": str(rank),
            "WORLD_SIZE": str(len(hosts)),
            "LOCAL_RANK": str(local_rank),
            "LOCAL_WORLD_SIZE": str(local_sizes[host]),
            "GROUP_RANK": str(numbers[host]),
        }
        for rank, (host, local_rank, cross_rank) in enumerate(places)
    ]


def with_master(
    variables: Mapping[str, str], address: str, port: int, asked: Mapping[str, object] | None = None
) -> dict[str, str]:
    """Add where torch's ranks meet to a rank's `variables`. What the job's own `env` has `asked` stands."""
    master = {"MASTER_ADDR": address, "MASTER_PORT": port}
    return marked_as_own(
        {**variables, **{name: str((asked or {}).get(name, master[name])) for name in master}}
    )
