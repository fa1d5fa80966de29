"""The sum over virtual workers, beside the same tree in NumPy."""

import numpy as np
import pytest
import torch

from roundel import _core
from roundel._comm import session
from support.ranks import on_ranks


def tree(terms):
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    left, right = tree(terms[:half]), tree(terms[half:])
    return right if left is None else left if right is None else left + right


def terms_of(leaf, length):
    draw = np.random.default_rng([leaf, length])
    wide = draw.normal(size=length) * 10.0 ** draw.integers(-4, 4, length)
    return [wide.astype(np.float32), wide[:5] if leaf % 3 == 1 else None, None, wide[:7].astype(np.float16)]


@on_ranks(1, 2, 3, 5)
def test_the_bits_do_not_depend_on_the_ranks_or_on_their_shares(rank, size):
    sums, world = _core.TreeSum(), session.current().group.world()
    for leaves, length in [(5, 8), (8, 100), (13, 300_001), (16, 9), (6, 9001), (2, 9001)]:
        cuts = [0, *sorted(np.random.default_rng(leaves).integers(0, leaves + 1, size - 1)), leaves]
        if size == 2 and length == 9001:  # each has one whole subtree
            cuts[1] = 4 if leaves == 6 else 1
        sums.clear()
        for leaf in range(cuts[rank], cuts[rank + 1]):
            assert sums.add(leaf, terms_of(leaf, length), leaf + 1)
        assert sums.finish(world, b"x" * rank) == [b"x" * other for other in range(size)]
        assert sums.present() == [True, True, False, True]

        found = [np.empty(length, np.float32), np.empty(5), None, np.empty(7, np.float16)]
        assert sums.read(found, 1 / 1024)
        for i, kind in [(0, np.float32), (1, np.float64), (3, np.float32)]:
            own = (terms_of(leaf, length)[i] for leaf in range(leaves))
            expected = tree(
                [each if each is None else each.astype(kind) * kind(n) for n, each in enumerate(own, 1)]
            )
            np.testing.assert_array_equal(found[i], (expected / 1024).astype(found[i].dtype))


@on_ranks(1)
def test_what_does_not_fit_is_refused(rank, size):
    sums, one = _core.TreeSum(), torch.ones(2, 3)
    assert not sums.add(0, [one.T], 1)
    sums.add(0, [one], 1)
    with pytest.raises(ValueError, match="leaf 2 does not follow"):
        sums.add(2, [one], 1)
    sums.finish(session.current().group.world(), b"")
    with pytest.raises(ValueError, match="sum 0 does not fit"):
        sums.read([torch.ones(5)], 1)
    with pytest.raises(ValueError, match="terms of sum 0 differ"):
        sums.add(1, [one.double()], 1)
