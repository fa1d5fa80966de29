"""Deciding which rank reads which rows of which block."""

import collections
from collections.abc import Sequence

# For each rank, its (block, start, stop) ranges in the order of the blocks.
Ranges = list[list[tuple[int, int, int]]]


def assign(
    sizes: Sequence[int], homes: Sequence[str | None] | None, nodes: Sequence[str], balance: bool | None
) -> Ranges:
    """Follow a task's `balance`. Without `homes`, a rank's rows depend only on the frame's order."""
    is_even = homes is None if balance is None else balance
    return (assign_rows if is_even else assign_blocks)(sizes, homes or [None] * len(sizes), nodes)


def assign_rows(sizes: Sequence[int], homes: Sequence[str | None], nodes: Sequence[str]) -> Ranges:
    """Give the ranks even shares, each from its own node as far as that goes.

    `homes` has each block's node, or None, and `nodes` each rank's. Nothing as even moves fewer rows.
    """
    share, spare = divmod(sum(sizes), len(nodes))
    wanted = [share + (rank < spare) for rank in range(len(nodes))]
    ranges: Ranges = [[] for _ in nodes]
    given = [0] * len(sizes)

    def give(block: int, ranks: collections.deque[int]) -> None:
        while ranks and given[block] < sizes[block]:
            rank, start = ranks[0], given[block]
            if rows := min(wanted[rank], sizes[block] - start):
                ranges[rank].append((block, start, start + rows))
                wanted[rank] -= rows
                given[block] += rows
            if wanted[rank] == 0:
                ranks.popleft()

    neighbours = {node: collections.deque(ranks) for node, ranks in _ranks_by_node(nodes).items()}
    for block, home in enumerate(homes):
        if home in neighbours:
            give(block, neighbours[home])
    everyone = collections.deque(range(len(nodes)))
    for block in range(len(sizes)):
        give(block, everyone)
    return [sorted(own) for own in ranges]


def assign_blocks(sizes: Sequence[int], homes: Sequence[str | None], nodes: Sequence[str]) -> Ranges:
    """Give each block whole to the rank with the fewest rows: on its own node, if that has a rank."""
    neighbours = _ranks_by_node(nodes)
    ranges: Ranges = [[] for _ in nodes]
    loads = [0] * len(nodes)
    for block in sorted(range(len(sizes)), key=lambda block: homes[block] not in neighbours):
        if sizes[block]:
            rank = min(neighbours.get(homes[block], range(len(nodes))), key=loads.__getitem__)
            ranges[rank].append((block, 0, sizes[block]))
            loads[rank] += sizes[block]
    return [sorted(own) for own in ranges]


def _ranks_by_node(nodes: Sequence[str]) -> dict[str | None, list[int]]:
    ranks: dict[str | None, list[int]] = {}
    for rank, node in enumerate(nodes):
        ranks.setdefault(node, []).append(rank)
    return ranks
