"""Runs a scenario, and checks every promise that is not a deadline."""

import ctypes
import dataclasses
import functools
import gc
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
import zipfile
from pathlib import Path

import roundel
from faults import programs
from faults.scenario import DRIVER_FAULTS
from faults.trap import Trap
from roundel._comm import state
from support.ranks import Died, run_ranks
from support.watching import listening_addresses

_CLONE_NEWNS = 0x20000
_BATCH, _STEPS = 4, 5
_WORDS = {
    "kill": ("died",),
    "freeze": ("frozen or cut off", "out of reach"),
    "cut": ("frozen or cut off", "out of reach", "was cut off"),
    "interrupt": ("gave up", "has shut down"),
    "fill-disk": ("No space left on device",),
}

_run = functools.partial(run_ranks, init=False, preload=("faults.harness", "pandas", "roundel._data.shard"))


@dataclasses.dataclass
class Ending:
    """How a rank's program or a driver's call ended."""

    error: type | None
    rank: int | None
    message: str
    at: float = dataclasses.field(default_factory=time.monotonic)
    result: object = None

    @staticmethod
    def of(call):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
        try:
            result = call()
        except (roundel.HorovodInternalError, roundel.WorkerError) as error:
            return Ending(type(error), error.rank, str(error))
        except BaseException as error:
            return Ending(type(error), None, traceback.format_exc())
        return Ending(None, None, "", result=result)


def strike(scenario, cluster, folder):
    """Return the seconds from the fault until the last survivor had raised, or the fit had recovered.

    For a killed driver it is until nothing of the job is left.
    """
    cut_host = cluster.hosts[_host_numbers(scenario)[scenario.victim]]
    trap = Trap(scenario, folder, cut_host.cut_command())
    (spills := folder / "spills").mkdir()
    env = {
        "ROUNDEL_TRANSPORT": scenario.transport,
        "ROUNDEL_TIMEOUT": str(scenario.timeout),
        "ROUNDEL_SPILL_DIR": str(spills),
    }
    with cluster.left_clean():
        endings = (_strike_ranks if scenario.job == "bare" else _strike_job)(trap, cluster, env)
    ended = max((ending.at for ending in endings), default=time.monotonic())
    assert not (folder / "wrong").exists(), (folder / "wrong").read_text()
    assert not os.listdir(spills), "spill files are left"
    return ended - trap.fired_at()


def _host_numbers(scenario):
    if scenario.fault != "cut":
        return [0] * scenario.size
    return ([0, 1, 2] if scenario.job == "bare" else [1, 2, 0])[: scenario.size]


def _check_named(ending, kind, scenario):
    assert ending.error and issubclass(ending.error, kind), ending
    assert ending.rank == scenario.victim, ending
    assert ending.message.startswith(f"rank {scenario.victim} "), ending
    words = _WORDS[scenario.fault]
    if (scenario.fault, scenario.phase) == ("kill", "rendezvous"):
        words += _WORDS["freeze"]  # it had no connection to close
    assert any(word in ending.message for word in words), ending


def _strike_ranks(trap, cluster, env):
    scenario = trap.scenario
    hosts = [cluster.hosts[number] for number in _host_numbers(scenario)]
    env |= {
        "WORLD_SIZE": str(scenario.size),
        "MASTER_ADDR": hosts[0].address if scenario.fault == "cut" else "127.0.0.1",
        "MASTER_PORT": "29500",
        "ROUNDEL_SECRET": "of this test",
    }
    dies = scenario.fault in ("kill", "freeze")
    may_die = [scenario.victim] if dies else []
    endings = _run(_be_rank, len(hosts), trap, env=env, hosts=hosts, may_die=may_die)
    assert trap.fired_at(), f"the fault never fired: {endings}"
    victim = endings.pop(scenario.victim)
    if dies:
        assert victim is Died, victim
    else:
        expected = roundel.HorovodInternalError if scenario.fault == "cut" else KeyboardInterrupt
        assert issubclass(victim.error, expected), victim
    for ending in endings:
        _check_named(ending, roundel.HorovodInternalError, scenario)
    return endings


def _be_rank(rank, size, trap):
    os.environ["RANK"] = str(rank)
    state.set_launch(None)
    ending = Ending.of(lambda: programs.balance_and_reduce(trap))
    state.shutdown()
    gc.collect()
    # This process could go on to other work, so it must hold nothing of the job's.
    held = [*programs.open_files(), *Path("/proc/self/maps").read_text().splitlines()]
    assert not [name for name in held if "memfd:roundel" in name or str(trap.folder / "spills") in name]
    assert not listening_addresses(os.getpid())
    return ending


def _strike_job(trap, cluster, env):
    scenario = trap.scenario
    (ending,) = _run(_watch_driver, 1, trap, cluster, env=env, hosts=cluster.hosts, timeout=240)
    assert trap.fired_at(), f"the fault never fired: {ending}"
    if scenario.fault == "kill-driver":
        assert ending is Died, ending
        return []
    if scenario.fault in DRIVER_FAULTS:
        assert ending.error is KeyboardInterrupt, ending
    elif (scenario.job, scenario.fault, ending.error) == ("fit", "fill-disk", OSError):
        assert "No space left on device" in ending.message, ending  # the driver's own log came first
    elif scenario.restarts:
        assert ending.error is None, ending
        (undisturbed,) = _run(_fit_undisturbed, 1, trap, env=env, hosts=cluster.hosts)
        assert ending.result == undisturbed, "the recovered fit has other weights or losses"
    else:
        _check_named(ending, roundel.WorkerError, scenario)
    return [ending]


def _watch_driver(rank, size, trap, cluster):
    state.set_launch(None)
    report = trap.folder / "ending"
    if (driver := os.fork()) == 0:
        try:
            report.write_bytes(pickle.dumps(_be_driver(trap, cluster)))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    killed = os.waitstatus_to_exitcode(os.waitpid(driver, 0)[1]) == -signal.SIGKILL
    return Died if killed else pickle.loads(report.read_bytes())


def _be_driver(trap, cluster):
    scenario = trap.scenario
    trap.announce("driver")
    trap.small_disk.mkdir()
    if scenario.fault == "fill-disk":
        assert ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", trap.small_disk], check=True)
    if scenario.fault == "cut":
        cluster.spread_jobs(_host_numbers(scenario))
    if scenario.job == "function":
        sys.executable = os.path.join(sys.prefix, "bin", "python")  # a warm one's children have another group
        return Ending.of(lambda: roundel.run(programs.balance_and_reduce, (trap,), num_proc=scenario.size))
    if scenario.phase in ("rendezvous", "balancing"):
        programs.arm_before_init(trap)
    ending = Ending.of(lambda: fit(scenario, trap, trap.small_disk))
    if scenario.phase in ("collective", "checkpoint") and trap.fired_at():
        (checkpoint,) = trap.small_disk.rglob("checkpoint")
        assert zipfile.ZipFile(checkpoint).testzip() is None, "the last checkpoint is damaged"
    return ending


def _fit_undisturbed(rank, size, trap):
    state.set_launch(None)
    return fit(trap.scenario, None, trap.folder / "undisturbed")


def fit(scenario, trap, store, to_frame=lambda rows: rows):
    """Return the weights and the losses. Without a trap the fit is undisturbed."""
    from support.estimators import make_rows, settings

    held_out = 2 * scenario.size  # all on rank 0 at first, so that rows have to move
    rows = make_rows(_BATCH * _STEPS * scenario.size + held_out)
    rows["held"] = rows["id"] < held_out
    options = settings(
        loss=programs.TrappedLoss(trap, _STEPS),
        num_proc=scenario.size,
        batch_size=_BATCH,
        epochs=5,
        validation="held",
        random_seed=scenario.seed,
        store=str(store),
        max_restarts=scenario.restarts,
    )
    fitted = roundel.TorchEstimator(**options).fit(to_frame(rows))
    losses = [(epoch["train"]["loss"], epoch["validation"]["loss"]) for epoch in fitted.getHistory()]
    return [parameter.tolist() for parameter in fitted.getModel().parameters()], losses
