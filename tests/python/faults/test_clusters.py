"""The harness's faults on Spark and on Ray, whose workers are the engine's to start and to end."""

import os
import signal

import pytest

import roundel
from faults.harness import fit
from faults.scenario import Scenario
from faults.trap import Trap
from support.engines import ENGINES
from support.estimators import make_rows
from support.watching import announce, announced, wait_for_end

pytestmark = pytest.mark.exhaustive


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("spark", "ray")])
def engine(request):
    if request.param == "spark":  # after a frozen task, Spark 3.5 may keep a closed worker for the next job
        request.addfinalizer(request.getfixturevalue("spark_sessions").stop)
    return ENGINES[request.param](request)


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario("fit", "kill", "checkpoint", 0, size=2, restarts=1),
        Scenario("fit", "freeze", "checkpoint", 0, "tcp", size=2, restarts=1),
        Scenario("fit", "freeze", "collective", 1, size=2, restarts=1),
        Scenario("fit", "freeze", "collective", 0, size=1, restarts=1),
    ],
    ids=str,
)
def test_a_fit_names_the_lost_rank_and_recovers(engine, scenario, tmp_path, monkeypatch, capsys):
    def to_frame(rows):
        return engine.frame([rows])

    monkeypatch.setenv("ROUNDEL_TRANSPORT", scenario.transport)
    undisturbed = fit(scenario, None, tmp_path / "undisturbed", to_frame)
    monkeypatch.setenv("ROUNDEL_TIMEOUT", str(scenario.timeout))
    trap = Trap(scenario, tmp_path, [])

    assert fit(scenario, trap, tmp_path / "store", to_frame) == undisturbed

    assert trap.fired_at()
    (restart,) = (line for line in capsys.readouterr().err.splitlines() if "Restart" in line)
    assert restart.startswith(f"roundel: rank {scenario.victim} ")
    assert "after 0 epoch(s)" not in restart
    wait_for_end([trap.pid("struck")])
    assert not [*(tmp_path / "store").rglob(".*")]


def test_a_job_whose_ranks_all_freeze_ends(engine, tmp_path, monkeypatch):
    def work(shard):
        announce(tmp_path)
        announced(tmp_path, 2)
        os.kill(os.getpid(), signal.SIGSTOP)

    monkeypatch.setenv("ROUNDEL_TIMEOUT", "3")
    with pytest.raises(roundel.WorkerError, match=r"^rank [01] stopped responding to the driver"):
        roundel.run_on_dataframe(work, engine.frame([make_rows(4).assign(held=False)]), num_proc=2)
    wait_for_end(announced(tmp_path, 2))
