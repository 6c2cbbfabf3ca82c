"""Our own threads, and sharing the cores with torch's."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_ROWS_FOR_A_THREAD = 20_000
_reserved: ContextVar[int | None] = ContextVar("reserved", default=None)


def available() -> int:
    """How many threads the user lets torch, and so the CPU kernel, have."""
    return _reserved.get() or torch.get_num_threads()


@contextmanager
def torch_limited_to(count: int | None) -> Iterator[None]:
    """Hold torch to `count` threads, while `available` stays as it was.

    After each operation torch's threads spin for milliseconds, on cores that others may need.
    """
    before = torch.get_num_threads()
    if count is None or count >= before:
        yield
        return
    token = _reserved.set(available())
    torch.set_num_threads(max(1, count))
    try:
        yield
    finally:
        torch.set_num_threads(before)
        _reserved.reset(token)


def in_threads(work: Callable[[int], T], count: int) -> list[T]:
    """[work(0), work(1), ...], with work(0) on the calling thread."""
    if count == 1:
        return [work(0)]
    others = [_pool(os.getpid()).submit(work, index) for index in range(1, count)]
    try:
        first = work(0)
    finally:
        wait(others)  # Even on Ctrl-C: nothing may write once the caller has undone the step.
    return [first, *(other.result() for other in others)]


def for_columns(work: Callable[[Any], T], columns: Sequence[Any], rows: int) -> list[T]:
    """`map`, with long columns sharing the cores. The first with a fault still raises its error."""
    count = min(available(), 1 + rows // _ROWS_FOR_A_THREAD)
    parts = split(len(columns), count)
    done = in_threads(lambda thread: list(map(work, columns[parts[thread]])), count)
    return [result for part in done for result in part]


def split(count: int, parts: int) -> list[slice]:
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made on another thread while the caller works on the one before."""
    coming = _pool(os.getpid()).submit(next, items, None)
    while (item := coming.result()) is not None:
        coming = _pool(os.getpid()).submit(next, items, None)
        yield item


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork.

    Numba's own `parallel=True` would reset torch's thread count and break forked workers.
    """
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="perceptron")
