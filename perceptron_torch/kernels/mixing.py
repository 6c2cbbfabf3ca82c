"""Training together in a distributed job, on torch.distributed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from perceptron_torch.kernels.contract import Weights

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


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def collective_device(device: torch.device) -> torch.device:
    """Where a tensor of this device has to be for a collective. NCCL takes only CUDA tensors."""
    return torch.device("cuda") if device.type == "cpu" and dist.get_backend() == "nccl" else device


def is_due(steps: int, mix_every: int | None) -> bool:
    return mix_every is not None and steps % mix_every == 0 and is_distributed()


def require_interval(mix_every: int | None) -> None:
    if mix_every is not None and mix_every < 1:
        raise ValueError(f"mix_every must be 1 or more, or None, not {mix_every}")


def mix(weights: Weights) -> None:
    """Give every rank the mean of the ranks' weights, and the average over all their rows.

    This is iterative parameter mixing (McDonald, Hall and Mann 2010).
    """
    if not is_distributed():
        return
    seen, failures = _totals(weights, failed=False)
    if failures:
        raise ValueError("the perceptron rule failed on another rank; see that rank's error")
    ranks, last = dist.get_world_size(), weights.last()
    means = weights.averaged() if weights.lags() else []
    shares = [mean * (weights.seen / max(seen, 1)) for mean in means]
    sums = _summed(torch.cat([tensor.flatten() for tensor in last + shares]))
    parts = sums.split([tensor.numel() for tensor in last + shares])
    weights.seen = -(-seen // ranks)  # One count for all, so that their averages have one rounding.
    for tensor, part in zip(last, parts, strict=False):
        tensor.copy_(part.view_as(tensor) / ranks)
    for tensor, lag, mean in zip(last, weights.lags(), parts[len(last) :], strict=False):
        lag.copy_((tensor - mean.view_as(tensor)) * weights.seen)


@contextmanager
def mixed_afterwards(weights: Weights, enabled: bool) -> Iterator[None]:
    """If the block fails, the other ranks fail too, or they would wait for this one."""
    try:
        yield
    except ValueError:
        if enabled:
            _totals(weights, failed=True)
        raise
    if enabled:
        mix(weights)


def _totals(weights: Weights, failed: bool) -> list[int]:
    return _summed(torch.tensor([weights.seen, failed], device=weights.weight.device)).tolist()


def _summed(tensor: Tensor) -> Tensor:
    total = tensor.to(collective_device(tensor.device))
    dist.all_reduce(total)
    return total.to(tensor.device)
