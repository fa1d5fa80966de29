"""The trace of collectives."""

import itertools
import json

import numpy as np
import pytest

import roundel.numpy as hvd
from support.ranks import on_ranks, run_ranks


def lanes_of(path):
    events = json.loads(path.read_text())
    names = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    spans = {
        name: [each for each in events if each["ph"] == "X" and each["tid"] == tid]
        for tid, name in names.items()
    }
    for lane in spans.values():
        for before, after in itertools.pairwise(lane):
            assert 0 <= before["ts"] <= before["ts"] + before["dur"] <= after["ts"] + 0.002
    return {name: [span["name"] for span in lane] for name, lane in spans.items()}


def test_the_variable_traces_from_init_with_a_lane_for_each_name(tmp_path):
    def work(rank, size):
        for handle in [hvd.allgather_async(np.ones(1)) for _ in range(2)]:
            hvd.synchronize(handle)
        hvd.allreduce(np.ones(1), name='a "b"\n\\ é')

    path = tmp_path / "trace %s.json"
    run_ranks(work, 2, env={"HOROVOD_TIMELINE": str(path), "HOROVOD_TIMELINE_MARK_CYCLES": "1"})
    assert lanes_of(path) == {
        "allgather.noname": ["NEGOTIATE_ALLGATHER", "ALLGATHER"] * 2,
        'allreduce.a "b"\n\\ é': ["NEGOTIATE_ALLREDUCE", "ALLREDUCE"],
    }
    assert path.read_text().count("CYCLE_START") == 3


@on_ranks(2, env={"HOROVOD_TIMELINE": "DYNAMIC"})
def test_rank_0_writes_between_start_and_stop(rank, size, tmp_path):
    path = tmp_path / f"{rank}.json"
    hvd.allreduce(np.ones(1), name="before")
    for name in ("first", "second"):
        hvd.start_timeline(path)
        hvd.broadcast(np.ones(1), 0, name=name)
        assert rank or f"broadcast.{name}" in lanes_of(path), "the file is whole while it is being written"
    hvd.stop_timeline()
    hvd.stop_timeline()
    hvd.allreduce(np.ones(1), name="after")
    assert [each.name for each in tmp_path.iterdir()] == ["0.json"]
    if rank == 0:
        assert list(lanes_of(path)) == ["broadcast.first", "broadcast.second"]
        assert "CYCLE_START" not in path.read_text()
        with pytest.raises(ValueError, match=r"cannot write the timeline to .*missing.*No such file"):
            hvd.start_timeline(tmp_path / "missing" / "trace.json")


@on_ranks(1)
def test_starting_needs_the_variable(rank, size, tmp_path):
    with pytest.raises(ValueError, match="HOROVOD_TIMELINE=DYNAMIC"):
        hvd.start_timeline(tmp_path / "trace.json")
