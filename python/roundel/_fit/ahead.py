"""Running a function on threads, ahead of whoever takes its results."""

import collections
import concurrent.futures
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from roundel._comm import state
from roundel._job.resources import usable_cores

T = TypeVar("T")
R = TypeVar("R")

_FEWEST_THREADS, _MOST_THREADS = 2, 8


def ahead(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """As `map`. The first call runs alone, since a tokenizer, say, sets itself up in it."""
    items = iter(items)
    first = [function(item) for item in itertools.islice(items, 1)]
    if not (following := list(itertools.islice(items, 1))):
        yield from first
        return
    cores = usable_cores() // (state.local_size() if state.is_initialized() else 1)
    threads, items = min(max(cores, _FEWEST_THREADS), _MOST_THREADS), itertools.chain(following, items)
    pool = concurrent.futures.ThreadPoolExecutor(threads, "roundel-preprocess")
    try:
        running = collections.deque(pool.submit(function, item) for item in itertools.islice(items, threads))
        yield first.pop()
        while running:
            running.extend(pool.submit(function, item) for item in itertools.islice(items, 1))
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
