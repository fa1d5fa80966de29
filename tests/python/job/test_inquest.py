"""Telling the first failure from those that it caused."""

import itertools

import pytest

from roundel import HorovodInternalError
from roundel._job import failure
from roundel._job.failure import Failure, Inquest


def verdict(*reports, succeeded=()):
    inquest = Inquest()
    for rank, blames in reports:
        inquest.add(Failure(rank, "failed", blames))
    found = inquest.verdict(succeeded)
    return found and found.rank


@pytest.mark.parametrize(
    ("reports", "first"),
    [
        ([], None),
        ([(2, None), (0, None)], 2),
        ([(0, 1)], None),
        ([(0, 1), (2, None)], None),
        ([(0, 1), (1, 2), (2, None)], 2),
        ([(0, 1), (1, 0)], None),
        ([(1, 1)], 1),
        ([(0, 1), (0, None), (1, None)], 1),
    ],
)
def test_blame_is_followed_to_its_end(reports, first):
    assert verdict(*reports) == first


def test_a_silent_peer_is_named_once_its_time_is_up(monkeypatch):
    monkeypatch.setattr(failure, "BLAME_SECONDS", 0)
    assert verdict((0, 1), (1, 2)) == 2


@pytest.mark.parametrize(
    ("blames", "first"), [({0: 1, 1: 0}, 1), ({0: 2, 1: 2, 2: 0}, 2), ({0: 1, 1: 0, 2: 0}, 0)]
)
def test_of_ranks_that_blame_each_other_the_one_that_was_cut_off_is_named(monkeypatch, blames, first):
    monkeypatch.setattr(failure, "BLAME_SECONDS", 0)
    assert {verdict(*reports) for reports in itertools.permutations(blames.items())} == {first}


def test_a_peer_that_succeeded_is_not_to_blame():
    assert verdict((0, 1), succeeded={1}) == 0


def test_blame_is_found_under_the_users_own_exception():
    wrapped = RuntimeError("training failed")
    wrapped.__context__ = HorovodInternalError("rank 3 died", 3)
    assert Failure.from_exception(0, wrapped).blames == 3
