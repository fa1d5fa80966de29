"""Which rank gets which rows."""

import collections

from hypothesis import given, settings
from hypothesis import strategies as st

from roundel._job.assignment import assign_blocks, assign_rows

layouts = given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from(["a", "b", "c", None])), max_size=8),
    st.lists(st.sampled_from("abd"), min_size=1, max_size=5),
)


def rows_of(hand):
    return [(block, row) for block, start, stop in hand for row in range(start, stop)]


def split(blocks):
    sizes = [size for size, _ in blocks]
    return sizes, [home for _, home in blocks], rows_of((i, 0, size) for i, size in enumerate(sizes))


@settings(derandomize=True, deadline=None)
@layouts
def test_rows_are_dealt_once_and_evenly_and_as_few_as_possible_move(blocks, nodes):
    sizes, homes, every_row = split(blocks)
    hands = [rows_of(hand) for hand in assign_rows(sizes, homes, nodes)]
    assert sorted(row for hand in hands for row in hand) == every_row
    assert max(map(len, hands)) - min(map(len, hands)) <= 1

    held = collections.Counter(homes[block] for block, _ in every_row)
    dealt = [(node, homes[block]) for node, hand in zip(nodes, hands, strict=True) for block, _ in hand]
    wanted = collections.Counter(node for node, _ in dealt)
    assert sum(node == home for node, home in dealt) == (held & wanted).total()

    without_homes = assign_rows(sizes, [None] * len(sizes), nodes)
    assert [row for hand in without_homes for row in rows_of(hand)] == every_row


@settings(derandomize=True, deadline=None)
@layouts
def test_whole_blocks_stay_on_a_node_that_has_a_rank(blocks, nodes):
    sizes, homes, every_row = split(blocks)
    hands = assign_blocks(sizes, homes, nodes)
    assert sorted(row for hand in hands for row in rows_of(hand)) == every_row
    for node, hand in zip(nodes, hands, strict=True):
        for block, start, stop in hand:
            assert (start, stop) == (0, sizes[block])
            assert homes[block] == node or homes[block] not in nodes


def test_whole_blocks_go_to_the_rank_with_the_fewest_rows():
    assert assign_blocks([9, 2, 3, 1], ["a"] * 4, ["a", "a"]) == [
        [(0, 0, 9)],
        [(1, 0, 2), (2, 0, 3), (3, 0, 1)],
    ]
