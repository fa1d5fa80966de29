"""A team whose processes come and go.

A round ends with a barrier. So if any process has finished one, all have its result, and otherwise none has
acted on it. After a loss the survivors form a new group, learn which is the case, and go on from within the
round: the framework's loop never notices.
"""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from roundel._comm import state
from roundel._comm.calls import Call, Kind
from roundel._comm.member import Dismissed, Member
from roundel._comm.objects import broadcast_over
from roundel._data.dealing import shares
from roundel._data.holdings import Holdings
from roundel._errors import HorovodInternalError
from roundel._fit.virtual.division import Pace
from roundel._fit.virtual.team import Team
from roundel._job.failure import InputError

T = TypeVar("T")

_BARRIER = Call(Kind.BARRIER, name="the end of a round")


class _Standing(NamedTuple):
    rounds: int | None  # those finished, or None without the fit's state
    held: list[int]
    rows: object  # which ones the frame gave, if this process has read it
    stays: bool
    local_rank: int | None


class ElasticTeam(Team):
    """One that `supplies` has read the frame again, for rows of which no copy was left, and then leaves."""

    _keeps_second_copies = True

    def __init__(
        self,
        count: int,
        member: Member,
        holdings: Holdings | None,
        rows: object = None,
        supplies: bool = False,
    ) -> None:
        super().__init__(count, holdings or Holdings([]), None)
        self.briefing: Any = None  # what a newcomer was given to start from
        self.on_change: Callable[[int], object] = lambda size: None
        self._member, self._rows, self._supplies = member, rows, supplies
        self._rounds = None if holdings is None or supplies else 0
        self._has_group = self._has_local_rank = False
        self._regroup(None, None if self._rounds == 0 else lambda: self.briefing)

    def round(self, label: Hashable, work: Callable[[], T], is_paced: bool = False) -> list[T]:
        assert self._rounds is not None
        while True:
            results = None
            try:
                results = self._finish(label, *self._work(work, is_paced), self._member.wants_change)
                self._world.run(_BARRIER, [], [], None)
            except HorovodInternalError as error:
                if error.rank is None:
                    raise
                if self._regroup(error, None) == self._rounds:
                    continue
            assert results is not None
            self._rounds += 1
            return results

    def pause(self, brief: Callable[[], Any]) -> None:
        if self.wants_change:
            self._regroup(None, brief)

    def outlast_leader(self) -> bool:
        while not self.leads:
            self._regroup(None, None)
        return True

    def close(self) -> None:
        if self._has_group:
            self._group.shutdown()

    def _regroup(self, error: HorovodInternalError | None, brief: Callable[[], Any] | None) -> int:
        """Return the most rounds that any process has finished. Newcomers are let in only with `brief`."""
        lacks_rows = False
        while True:
            try:
                # The old group stays until all have asked, or a slower process would take this one for lost.
                launch = self._member.meet(
                    error,
                    admits=brief is not None,
                    has_state=self._rounds is not None,
                    lacks_rows=lacks_rows,
                )
                lacks_rows = False
                self.close()
                self._take_group(state.form_group(launch))
                self._has_group, error = True, None
                standings = self._everyones(self._standing())
                if lacks_rows := len({worker for each in standings for worker in each.held}) < self.count:
                    continue
                self._settle(standings, brief)
            except HorovodInternalError as failure:
                if failure.rank is None and not isinstance(failure, ValueError):
                    raise
                error = failure
                continue
            if not standings[self._world.index].stays:
                raise Dismissed
            if all(each.stays for each in standings):
                self.wants_change = False
                self._member.settle()
                self.on_change(len(standings))
                return max(each.rounds or 0 for each in standings)

    def _standing(self) -> _Standing:
        stays = not (self._supplies or self._member.is_leaving)
        local_rank = self.shown.local_rank if self._has_local_rank else None
        return _Standing(self._rounds, [*self.holdings.pieces], self._rows, stays, local_rank)

    def _settle(self, standings: list[_Standing], brief: Callable[[], Any] | None) -> None:
        index, hosts = self._world.index, self._group.hosts
        if len({repr(each.rows) for each in standings if each.rows is not None}) > 1:
            raise InputError(
                "the frame was read again after a loss of workers, and gave other rows than before"
            )
        if not (staying := [rank for rank, each in enumerate(standings) if each.stays]):
            raise Dismissed
        if any(standings[rank].rounds is None for rank in staying):
            giver = next(rank for rank, each in enumerate(standings) if each.rounds is not None)
            given = (self._rows, self.holdings.outlines, brief()) if brief and index == giver else None
            rows, outlines, briefing = broadcast_over(self._world, given, giver, index == giver)  # type: ignore[misc]
            if self._rounds is None and not self._supplies:
                self._rows, self.holdings.outlines, self.briefing = rows, outlines, briefing
                self._rounds = standings[giver].rounds

        # A process keeps its local rank, which chooses its GPU. A new one takes the lowest that is free.
        beside = [rank for rank in staying if hosts[rank] == hosts[index]]
        taken = {standings[rank].local_rank for rank in beside}
        free = (number for number in itertools.count() if number not in taken)
        for rank, number in zip(
            (rank for rank in beside if standings[rank].local_rank is None), free, strict=False
        ):
            if rank == index:
                self.shown.local_rank, self._has_local_rank = number, True

        counts = dict(zip(staying, shares(self.count, len(staying)), strict=True))
        pace = Pace([counts.get(rank, 0) for rank in range(len(standings))])
        self._share_out(pace, [each.held for each in standings])
