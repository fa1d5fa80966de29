"""The driver's side of a job, on messages in a chosen order."""

import pickle
import time

import pytest

import roundel
from roundel._comm.channel import Message
from roundel._job import failure
from roundel._job.failure import Failure
from roundel._job.output import Output
from roundel._job.supervisor import Supervisor


def test_an_event_that_a_failure_overtook_is_still_delivered():
    events = []
    supervisor = Supervisor(2, Output(2), loopback_only=True)
    supervisor.on_event = lambda *event: events.append(event)
    supervisor.inbox.put(Failure(1, "failed").message())
    supervisor.inbox.put(Message("event", [pickle.dumps("checkpoint")], rank=0))
    with pytest.raises(roundel.WorkerError):
        supervisor.wait(lambda: False)
    supervisor.drain(lambda: True, 60)
    supervisor.close()
    assert events == [(0, "checkpoint")]


def test_a_slow_callback_does_not_make_an_exception_look_like_a_lost_worker(monkeypatch):
    def on_event(rank, event):
        supervisor.inbox.put(Failure(1, "failed: KeyError", raised=True).message())
        time.sleep(0.3)

    monkeypatch.setattr(failure, "BLAME_SECONDS", 0.2)
    supervisor = Supervisor(2, Output(2), loopback_only=True)
    supervisor.on_event = on_event
    supervisor.inbox.put(Failure(0, "failed: rank 1 has shut down", blames=1).message())
    supervisor.inbox.put(Message("event", [pickle.dumps("checkpoint")], rank=0))
    with pytest.raises(roundel.WorkerError, match=r"^rank 1 failed: KeyError") as raised:
        supervisor.wait(lambda: False)
    supervisor.close()
    assert not raised.value._was_lost
