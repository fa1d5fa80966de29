"""A fit with virtual workers, on one process.

The framework runs as in a job of one rank, so its checkpoints hold nothing by rank, and any process can lead.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from roundel._comm import member, session, state
from roundel._core import data as core
from roundel._data.holdings import Holdings
from roundel._data.loader import Loader
from roundel._data.shard import Shard
from roundel._fit.epochs import Passes
from roundel._fit.fit import Fit, Framework, Outcome
from roundel._fit.plan import Plan
from roundel._fit.preparing import Prepared
from roundel._fit.reports import timing
from roundel._fit.reports.progress import Regrouped
from roundel._fit.virtual.elastic_team import ElasticTeam
from roundel._fit.virtual.team import Team
from roundel._fit.virtual.turns import Turns
from roundel._job import events
from roundel._job.failure import InputError

T = TypeVar("T")


class _Briefing(NamedTuple):
    prepared: Prepared
    checkpoint: bytes


class VirtualFit(Fit):
    def __init__(
        self, team: Team, prepared: Prepared, plan: Plan, framework: Framework, stopwatch: timing.Stopwatch
    ) -> None:
        self._team, self._prepared = team, prepared
        super().__init__(prepared, range(len(team.holdings.outlines)), plan, framework, stopwatch)

    @property
    def leads(self) -> bool:
        return self._team.leads

    def end_epoch(self, summary: dict[str, Any], stops: bool) -> bool:
        found = self._team.round("the epoch's end", lambda: (self._loop.digest(), stops, self.watch.agree()))
        if any(each[:2] != found[0][:2] for each in found):
            raise InputError(
                "the processes have different weights, or differ on stopping, after "
                f"{self._place(self.steps)}: with virtual_workers, code outside a step must be alike on each"
            )
        self.watch.add_changed(name for each in found for name in each[2])
        return super().end_epoch(summary, stops)

    def announce(self, processes: int) -> None:
        if self.leads:
            events.send(Regrouped(processes, self.outcome.history, self.training.steps))

    def conclude(self) -> Outcome | None:
        """The leader's outcome has the others', since only one process has to outlive the fit."""
        own = dataclasses.replace(self.outcome, result=None, checkpoint=None, fitted_steps=[])
        self.outcome.others = self._team.round("the fit's end", lambda: own)
        return self.outcome if self._team.outlast_leader() else None

    def _passes(
        self, side: Any, make_loader: Callable[[Shard], Loader], /, *args: Any, **kwargs: Any
    ) -> Passes:
        def seed(number: int) -> int:
            base = (
                core.derive_seed(self.plan.start.seed, self.training.position)
                if side
                else self.plan.start.seed
            )
            return core.derive_seed(base, number)

        return Turns(self._team, side, seed, make_loader, *args, **kwargs)

    def _by_leader(self, label: str, work: Callable[[], T]) -> T:
        return self._team.led(label, work)

    def _by_all(self, work: Callable[[], object]) -> None:
        self._team.led("a checkpoint", work)

    def _pause(self) -> None:
        self._team.pause(self._brief)

    def _brief(self) -> _Briefing:
        checkpoint = self._loop.dump(self._reached(False))
        assert checkpoint is not None
        return _Briefing(self._prepared, checkpoint)


@contextlib.contextmanager
def virtual_fit(
    rows: tuple[Prepared, list[Shard]] | None, plan: Plan, framework: Framework, stopwatch: timing.Stopwatch
) -> Iterator[Fit]:
    """A newcomer has no `rows`."""
    count, seat = plan.virtual_workers, member.current() if plan.is_elastic else None
    assert count is not None
    prepared, holdings = (rows[0], Holdings.of(rows[1], count)) if rows else (None, None)
    with contextlib.ExitStack() as stack:
        if seat is None:
            assert holdings is not None
            team = Team(count, holdings, session.current().group)
        else:
            if lost := state.finish():  # the group that has dealt the rows
                raise lost
            stack.enter_context(seat.leaving_on_sigterm())
            with stopwatch.span(timing.HAND_OFF):
                team = ElasticTeam(
                    count, seat, holdings, prepared and prepared.identity, seat.ticket.supplies
                )
            stack.callback(team.close)
            if prepared is None:
                (prepared, checkpoint), team.briefing = team.briefing, None
                plan = plan.restarting(framework.load(checkpoint)[0], checkpoint)
        assert prepared is not None
        stack.enter_context(state.alone(team.shown))
        fit = VirtualFit(team, prepared, plan, framework, stopwatch)
        if isinstance(team, ElasticTeam):
            team.on_change = fit.announce
            fit.announce(team.processes)
        yield fit
