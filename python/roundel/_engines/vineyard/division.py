"""Deciding which rank reads which rows. This is arithmetic, and comes out the same on every rank."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from roundel._engines.vineyard.catalog import Chunk


class Span(NamedTuple):
    chunk: int  # its place in the list
    start: int
    stop: int


class Readers(NamedTuple):
    """The ranks that can read one instance's chunks."""

    ranks: Sequence[int]
    are_its_own: bool
    endpoint: str | None = None  # where they must download from, if they cannot map its memory


def _level(loads: Mapping[int, int], rows: int) -> dict[int, int]:
    """How many of `rows` each rank should take, so that the least loaded ones end level."""
    ranks = sorted(loads, key=loads.__getitem__)
    total = rows + sum(loads.values())
    while total // len(ranks) < loads[ranks[-1]]:
        total -= loads[ranks.pop()]
    share, spare = divmod(total, len(ranks))
    return {rank: share + (place < spare) - loads[rank] for place, rank in enumerate(sorted(ranks))}


def plan(chunks: Sequence[Chunk], readers: Mapping[int, Readers], size: int, whole: bool) -> list[list[Span]]:
    """Each rank's spans, in the chunks' order.

    Instances with ranks of their own come first, so that the rest can fill the ranks that have least and
    need not move again. A mapped chunk is free to cut, unless `whole` forbids it. A downloaded one is not.
    """
    spans: list[list[Span]] = [[] for _ in range(size)]
    loads = [0] * size

    def give(rank: int, span: Span) -> None:
        spans[rank].append(span)
        loads[rank] += span.stop - span.start

    places: dict[int, list[int]] = {instance: [] for instance in readers}
    for place, chunk in enumerate(chunks):
        if chunk.rows:
            places[chunk.instance].append(place)

    for instance in sorted(readers, key=lambda key: (not readers[key].are_its_own, len(readers[key].ranks))):
        ranks = readers[instance].ranks
        if whole or readers[instance].endpoint:
            for place in sorted(places[instance], key=lambda place: -chunks[place].rows):
                give(min(ranks, key=loads.__getitem__), Span(place, 0, chunks[place].rows))
            continue
        waiting = [Span(place, 0, chunks[place].rows) for place in reversed(places[instance])]
        quotas = _level({rank: loads[rank] for rank in ranks}, sum(span.stop for span in waiting))
        for rank, quota in quotas.items():
            while quota:
                span = waiting.pop()
                if span.stop - span.start > quota:
                    waiting.append(span._replace(start=span.start + quota))
                    span = span._replace(stop=span.start + quota)
                give(rank, span)
                quota -= span.stop - span.start
    return [sorted(own) for own in spans]
