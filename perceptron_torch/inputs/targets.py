"""The forms that targets may take, checked and brought to one form."""

from collections.abc import Sequence

import torch
from torch import Tensor

IGNORED = -100
"""The target of a row to skip, as in torch's cross-entropy."""


def unit_count(classes: int) -> int:
    """Two classes share one unit; more have a unit each."""
    return 1 if classes == 2 else classes


def checked_targets(targets: Tensor, shape: Sequence[int]) -> Tensor:
    """For outputs of `shape` (..., units): int8 signs of that shape, or int32 classes (...)."""
    *rows, units = shape
    given = list(targets.shape)
    if given == [*rows, units] or (units == 1 and given == rows):
        return _checked_signs(targets).reshape(*shape)
    if given == rows or given == [*rows, 1]:  # torch 2.11 cannot compile an `in` here.
        return _checked_classes(targets.reshape(rows), units)
    raise ValueError(
        f"targets of shape {tuple(given)} do not fit {units} unit(s) on rows of shape "
        f"{tuple(rows)}: expected {tuple(rows)} or {(*rows, units)}"
    )


def as_signs(targets: Tensor, shape: Sequence[int]) -> Tensor:
    """Targets in any form as a ±1 matrix of `shape`."""
    checked = checked_targets(torch.as_tensor(targets).detach(), shape)
    return checked if checked.dim() == len(shape) else signs_of_classes(checked, shape[-1])


def signs_of_classes(classes: Tensor, units: int) -> Tensor:
    """+1 for the unit of each row's class, and -1 for the others."""
    is_true_class = classes[..., None] == torch.arange(units, device=classes.device)
    return is_true_class.to(torch.int8) * 2 - 1


def _checked_signs(targets: Tensor) -> Tensor:
    positive = targets == 1
    if targets.dtype != torch.bool:
        # An unsigned 255 would compare equal to -1.
        minus_one = targets == -1 if targets.is_signed() else torch.zeros_like(positive)
        # 0 stands for -1 only where there is no -1: all three together are three classes.
        valid = positive | minus_one | ((targets == 0) & ~minus_one.any())
        _require(valid, targets, "targets for each unit must be all ±1, all 0/1 or bool")
    return positive.to(torch.int8) * 2 - 1


def _checked_classes(targets: Tensor, units: int) -> Tensor:
    indices = targets.to(torch.int32)
    valid = (indices >= 0) & (indices < units)
    if targets.is_floating_point() or targets.element_size() > 4:
        valid &= indices == targets
    _require(valid, targets, f"targets for {units} units must be class indices 0 to {units - 1}")
    return indices


def _require(valid: Tensor, targets: Tensor, rule: str) -> None:
    if torch.compiler.is_compiling():
        torch._assert_async(valid.all(), rule)  # No public call checks a tensor inside a graph.
    elif not valid.all():
        valid, targets = torch.atleast_1d(valid, targets)
        place = tuple(valid.logical_not().nonzero()[0].tolist())
        raise ValueError(f"{rule}, but row {place[0]} has {targets[place].item()}")
