"""Iterative parameter mixing (McDonald, Hall and Mann 2010) on torch.distributed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from perceptron_torch.kernels import Weights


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
    """Give every rank the mean of the ranks' weights, and the average over all their rows."""
    if not is_distributed():
        return
    seen, failures = _totals(weights, failed=False)
    if failures:
        raise ValueError("the perceptron rule failed on another rank; see that rank's error")
    ranks, last = dist.get_world_size(), weights.last()
    averaging = weights.weight_lag is not None
    shares = (
        [mean * (weights.seen / max(seen, 1)) for mean in weights.averaged()] if averaging else []
    )
    sums = torch.cat([tensor.flatten() for tensor in last + shares])
    sums = _summed(sums)

    parts = sums.split([tensor.numel() for tensor in last + shares])
    weights.seen = -(-seen // ranks)  # One count for all, so that their averages have one rounding.
    for tensor, part in zip(last, parts, strict=False):
        tensor.copy_(part.view_as(tensor) / ranks)
    for tensor, lag, mean in zip(last, weights.lags(), parts[len(last) :], strict=False):
        lag.copy_((tensor - mean.view_as(tensor)) * weights.seen)


@contextmanager
def failing_together(weights: Weights, enabled: bool) -> Iterator[Callable[[], None]]:
    """Yields a function that mixes. If the block fails before calling it, the other ranks fail
    too, where they would otherwise wait for this one."""
    others_wait = enabled

    def finish() -> None:
        nonlocal others_wait
        if others_wait:
            others_wait = False
            mix(weights)

    try:
        yield finish
    except ValueError:
        if others_wait:
            _totals(weights, failed=True)
        raise


def _totals(weights: Weights, failed: bool) -> list[int]:
    return _summed(torch.tensor([weights.seen, failed], device=weights.weight.device)).tolist()


def _summed(tensor: Tensor) -> Tensor:
    total = tensor.to(collective_device(tensor.device))
    dist.all_reduce(total)
    return total.to(tensor.device)
