"""Sharing the cores between torch and the CPU kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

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
