"""Sums over the processes of a distributed job, for learners that train together."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """By default a learner is alone, even inside a distributed job."""

    count: int = 1

    def gather(self, value: T) -> list[T]:
        """Each rank's `value`, which should be on the CPU. Every rank must call it."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        with torch.inference_mode(False):  # Some back ends cannot write into inference tensors.
            dist.all_gather_object(values, value)
        return values

    def sum(self, value: Any) -> Any:
        return sum(self.gather(value))
