"""A Spark job goes on when its workers cannot reach the driver."""

import io

import pytest
from pyspark import BarrierTaskContext

import roundel
import roundel.spark
from roundel._comm import state
from roundel._job import events, relay
from support.engine_contract import fail_on_rank_1, kill_self, raise_after_leaving, sum_ranks
from support.jobs import run_job
from support.watching import wait_until


@pytest.fixture
def relays(monkeypatch):
    """The relays that jobs have opened."""
    opened = []

    class Recorded(relay.Relay):
        def __init__(self, *args):
            super().__init__(*args)
            opened.append(self)

    monkeypatch.setattr("roundel._job.supervisor.Relay", Recorded)
    return opened


@pytest.fixture
def no_relay(monkeypatch):
    """The relay's port stays ours, and lets no worker in."""

    class Unreachable(relay.Relay):
        def __init__(self, *args):
            super().__init__(*args)
            self.secret = "not the gate's"

    monkeypatch.setattr("roundel._job.supervisor.Relay", Unreachable)


def test_the_driver_listens_only_on_the_chosen_interface(monkeypatch):
    monkeypatch.setenv("ROUNDEL_INTERFACE", "nowhere0")
    with pytest.raises(ValueError, match="nowhere0"):
        relay.Relay(relay.Inbox(), False, (), None)


def test_closing_the_log_stream_gives_one_warning(spark, tmp_path):
    class ClosesAfterOneLine(io.StringIO):
        def flush(self):
            self.close()
            (tmp_path / "closed").touch()

    def work():
        print("before")
        wait_until((tmp_path / "closed").exists)
        print("after")
        return sum_ranks()

    with pytest.warns(RuntimeWarning, match="the job goes on") as warned:
        assert roundel.spark.run(work, num_proc=2, stdout=ClosesAfterOneLine()) == [3, 3]
    assert sum(warning.category is RuntimeWarning for warning in warned) == 1


@pytest.mark.parametrize("dropped", ["all", "one"])
def test_training_goes_on_when_the_relay_is_dropped(spark, relays, dropped):
    def work(shard):
        if state.rank() == 1 and dropped == "one":
            events._link.channel.close()
        if state.rank() == 1 or dropped == "all":
            wait_until(lambda: not events.send("drop it"))
        print("into the void")
        state.shutdown()
        return sum_ranks()  # a second init() has only Spark to go through

    with pytest.warns(RuntimeWarning, match="cut off from the driver") as warned:
        assert run_job(work, spark.range(4), num_proc=2, on_event=lambda *_: relays[0].close()) == [3, 3]
    assert sum(warning.category is RuntimeWarning for warning in warned) == 1


def test_results_and_output_travel_by_spark_alone(spark, no_relay, capsys):
    def work(shard):
        print("late")
        return shard.num_rows, events.send(0), sum_ranks()

    with pytest.warns(RuntimeWarning, match=r"ranks \[0, 1\] were cut off"):
        assert roundel.run_on_dataframe(work, spark.range(4), num_proc=2) == [(2, False, 3)] * 2
    assert capsys.readouterr().out == "[0]<stdout>:late\n[1]<stdout>:late\n"


@pytest.mark.oldest
@pytest.mark.parametrize(("how", "message"), [(raise_after_leaving, "failed: KeyError"), (kill_self, "died")])
def test_failures_travel_by_spark_alone_which_tries_no_more(spark, no_relay, tmp_path, how, message):
    """With no link the driver cannot cancel the job, so a second attempt would be Spark's own."""

    def work():
        context = BarrierTaskContext.get()
        (tmp_path / f"{context.partitionId()}-{context.taskAttemptId()}.attempt").touch()
        fail_on_rank_1(how, tmp_path)

    with pytest.raises(roundel.WorkerError, match=f"^rank 1 {message}") as raised:
        roundel.spark.run(work, num_proc=2)
    assert raised.value._was_lost == (how is kill_self)
    assert sorted(path.name[0] for path in tmp_path.glob("*.attempt")) == ["0", "1"]
