"""The threads that run the compiled loops."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

T = TypeVar("T")


def in_threads(work: Callable[[int], T], count: int) -> list[T]:
    """[work(0), work(1), ...], with work(0) on the calling thread."""
    if count == 1:
        return [work(0)]
    others = [pool().submit(work, index) for index in range(1, count)]
    try:
        first = work(0)
    finally:
        wait(others)  # Even on Ctrl-C: nothing may write once the caller has undone the step.
    return [first, *(other.result() for other in others)]


def pool() -> ThreadPoolExecutor:
    """Numba's own `parallel=True` would reset torch's thread count and break forked workers."""
    return _pool_of(os.getpid())


@cache
def _pool_of(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="perceptron")
