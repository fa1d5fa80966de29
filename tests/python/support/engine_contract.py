"""What every engine promises. Each engine's tests inherit these, and supply the `engine` fixture."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import roundel
from roundel._comm import collectives, state
from roundel._job import events
from support.jobs import run_job, schema_of
from support.watching import announce, announced, listening_addresses, wait_for_end

SKEWED = [list(range(37)), [], [37], [], list(range(38, 43))]


def read_epoch(shard):
    batches = [
        batch["id"].tolist() for batch in shard.loader(4, ["id"], shuffle=True, seed=3, format="numpy")
    ]
    peers = {state.transport(peer) for peer in range(state.size())} - {"self"}
    return state.rank(), batches, peers


def sum_ranks():
    state.init()
    return int(collectives.allreduce(np.array([state.rank() + 1]), op=collectives.Sum)[0])


def fail_on_rank_1(how, folder):
    state.init()
    announce(folder)
    collectives.barrier()
    if state.rank() == 1:
        how()
    while True:
        collectives.barrier()


def raise_error():
    raise KeyError("the cause")


def raise_after_leaving():
    try:
        raise KeyError("the cause")
    finally:
        state.shutdown()
        time.sleep(0.2)  # so that the peer's complaint comes first


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


class EngineContract:
    """`engine` has `run` and `frame(partitions of ids)`, and can run `slots` ranks."""

    slots = 3

    def pytest_generate_tests(self, metafunc):
        if "transport" in metafunc.fixturenames:
            quick = [(2, "tcp"), (self.slots, "shm")]
            groups = [(size, kind) for size in range(2, self.slots + 1) for kind in ("shm", "tcp")]
            further = [each for each in [(1, "shm"), *groups] if each not in quick]
            exhaustive = [pytest.param(*each, marks=pytest.mark.exhaustive) for each in further]
            metafunc.parametrize(("size", "transport"), [*quick, *exhaustive])

    def test_every_row_is_seen_once_in_equal_steps(self, engine, monkeypatch, size, transport):
        if transport == "tcp":
            monkeypatch.setenv("ROUNDEL_TRANSPORT", "tcp")
        results = roundel.run_on_dataframe(read_epoch, engine.frame(SKEWED), num_proc=size)
        ranks, batches, peers = zip(*results, strict=True)
        assert ranks == tuple(range(size))
        assert sorted(row for rank in batches for batch in rank for row in batch) == list(range(43))
        assert {len(rank) for rank in batches} == {{1: 11, 2: 6, 3: 4}[size]}
        assert set().union(*peers) == ({transport} if size > 1 else set())

    def test_output_and_events_arrive_while_the_workers_run(self, engine, tmp_path, capsys):
        def work(shard):
            print(f"hello from {state.rank()} \N{SNOWMAN} 100%s")
            os.write(2, b"native \xff\n")
            assert all(map(events.send, range(50)))
            while not (tmp_path / "seen").exists():
                events.send(None)
                time.sleep(0.02)
            events.send("last")
            sys.stdout.write("no line end")

        received, shown = {0: [], 1: []}, []

        def on_event(rank, event):
            assert threading.current_thread() is threading.main_thread()
            if event is not None:
                received[rank].append(event)
            shown.extend(capsys.readouterr())
            if "".join(shown).count("hello from") == 2:
                (tmp_path / "seen").touch()

        run_job(work, engine.frame([[1, 2]]), num_proc=2, on_event=on_event)
        lines = "".join([*shown, *capsys.readouterr()]).splitlines()
        for rank in (0, 1):
            assert received[rank] == [*range(50), "last"]
            assert f"[{rank}]<stdout>:hello from {rank} \N{SNOWMAN} 100%s" in lines
            assert f"[{rank}]<stderr>:native \N{REPLACEMENT CHARACTER}" in lines
            assert f"[{rank}]<stdout>:no line end" in lines

    @pytest.mark.parametrize(
        ("how", "message"),
        [
            (raise_error, r"failed: KeyError: 'the cause'\n\nTraceback(?s:.*)in raise_error"),
            (raise_after_leaving, r"failed: KeyError: 'the cause'"),
            (kill_self, r"died"),
            (freeze, r"stopped responding, so rank 0 failed: \S*HorovodInternalError"),
        ],
        ids=lambda value: getattr(value, "__name__", ""),
    )
    def test_the_first_failure_is_raised_and_the_next_job_runs(
        self, engine, tmp_path, monkeypatch, how, message
    ):
        if how is freeze:
            monkeypatch.setenv("ROUNDEL_TIMEOUT", "2")
        with pytest.raises(roundel.WorkerError, match=f"^rank 1 {message}") as raised:
            engine.run(fail_on_rank_1, (how, tmp_path), num_proc=2)
        assert raised.value.rank == 1
        wait_for_end(announced(tmp_path, 2))
        monkeypatch.undo()
        assert engine.run(sum_ranks, num_proc=2) == [3, 3]


class EdgeContract:
    """The corners, which do not depend on where an engine puts its workers."""

    def test_one_row_leaves_a_rank_empty_with_the_same_schema(self, engine):
        def describe(shard, prefix, suffix):
            return shard.num_rows, shard.total_rows, shard.schema, prefix + suffix

        df = engine.frame([[], [7]])
        results = roundel.run_on_dataframe(describe, df, ("a",), {"suffix": "b"}, num_proc=2, columns=["id"])
        assert sorted(rows for rows, *_ in results) == [0, 1]
        for _, total, schema, text in results:
            assert (total, schema.names, text) == (1, ["id"], "ab")
            assert schema.field("id").type == schema_of(df).field("id").type

    def test_bad_input_is_named_on_the_driver(self, engine):
        df = engine.frame([[1, 2]])
        with pytest.raises(ValueError, match="zero rows"):
            roundel.run_on_dataframe(read_epoch, engine.frame([[], [], []]), num_proc=2)
        with pytest.raises(ValueError, match=r"'idd'.*'id'"):
            roundel.run_on_dataframe(read_epoch, df, num_proc=2, columns=["idd"])
        with pytest.raises(ValueError, match="num_proc"):
            roundel.run_on_dataframe(read_epoch, df, num_proc=0)
        with pytest.raises(ValueError, match="memory_limit"):
            roundel.run_on_dataframe(read_epoch, df, num_proc=1, memory_limit="plenty")
        with pytest.raises(TypeError, match=r"cannot be pickled.*lock"):
            roundel.run_on_dataframe(read_epoch, df, args=[threading.Lock()], num_proc=1)

    def test_ranks_know_their_place_and_may_init_again(self, engine):
        def work():
            before = [os.environ[f"HOROVOD_{name}"] for name in ("RANK", "SIZE", "LOCAL_RANK", "CROSS_SIZE")]
            first = sum_ranks()
            listening = listening_addresses(os.getpid())
            state.shutdown()
            return before, first, sum_ranks(), listening - {"127.0.0.1", "::1"}

        assert engine.run(work, num_proc=2) == [([r, "2", r, "1"], 3, 3, set()) for r in "01"]

    def test_a_rank_that_has_returned_counts_as_joined(self, engine):
        def work():
            state.init()
            return [
                collectives.allreduce(np.ones(1), op=collectives.Sum)[0] for _ in range(1 + 2 * state.rank())
            ]

        assert engine.run(work, num_proc=2) == [[2], [2, 1, 1]]

    @pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
    def test_an_exception_on_the_driver_stops_the_workers(self, engine, tmp_path, error):
        def work(shard):
            announce(tmp_path)
            collectives.barrier()
            events.send(None)
            time.sleep(600)

        def on_event(rank, event):
            raise error

        with pytest.raises(error):
            run_job(work, engine.frame([[1, 2]]), num_proc=2, on_event=on_event)
        wait_for_end(announced(tmp_path, 2))

    def test_a_rank_that_freezes_after_the_last_collective_is_noticed(self, engine, monkeypatch):
        def work():
            if sum_ranks() and state.rank() == 1:
                freeze()

        monkeypatch.setenv("ROUNDEL_TIMEOUT", "2")
        with pytest.raises(roundel.WorkerError, match=r"^rank 1 stopped responding"):
            engine.run(work, num_proc=2)

    def test_a_rank_that_never_calls_init_is_named(self, engine):
        def work(wait):
            return sum_ranks() if os.environ["HOROVOD_RANK"] == "0" else time.sleep(wait)

        with pytest.raises(roundel.WorkerError, match="rank 1 has ended without calling it"):
            engine.run(work, (0,), num_proc=2)
        with pytest.raises(roundel.WorkerError, match=r"^rank 1 .* did not call init\(\) within 4 s"):
            engine.run(work, (600,), num_proc=2, start_timeout=4)
