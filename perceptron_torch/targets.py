"""The forms that targets may take, checked and brought to one form."""

from collections.abc import Sequence

import torch
from torch import Tensor


def checked_targets(targets: Tensor, shape: Sequence[int]) -> Tensor:
    """Check `targets` for outputs of `shape` (..., units).

    Returns int8 signs (..., units), or int32 class indices (...) where several units got indices.
    """
    *rows, units = shape
    targets = torch.as_tensor(targets).detach()
    given = list(targets.shape)
    is_one_a_row = given == rows or given == [*rows, 1]  # torch 2.11 cannot compile an `in` here.
    if units == 1 and is_one_a_row:
        return _signs(targets, allow_zero=True).reshape(*rows, 1)
    if given == [*rows, units]:
        return _signs(targets, allow_zero=False)
    if is_one_a_row:
        return _class_indices(targets.reshape(rows), units)
    raise ValueError(
        f"targets of shape {tuple(given)} do not fit {units} unit(s) on rows of shape "
        f"{tuple(rows)}: expected {tuple(rows)} or {(*rows, units)}"
    )


def as_signs(targets: Tensor, shape: Sequence[int]) -> Tensor:
    """Checked targets as a ±1 matrix of `shape`."""
    return expand_to_signs(checked_targets(targets, shape), shape[-1])


def expand_to_signs(checked: Tensor, units: int) -> Tensor:
    """What `checked_targets` returned, as a ±1 matrix."""
    if checked.dtype == torch.int8:
        return checked
    is_true_class = checked[..., None] == torch.arange(units, device=checked.device)
    return is_true_class.to(torch.int8) * 2 - 1


def unit_count(classes: int) -> int:
    """Two classes share one unit; more have a unit each."""
    return 1 if classes == 2 else classes


def _signs(targets: Tensor, allow_zero: bool) -> Tensor:
    positive = targets == 1
    if targets.dtype != torch.bool:
        # An unsigned 255 would compare equal to -1.
        minus_one = targets == -1 if targets.is_signed() else torch.zeros_like(positive)
        valid = positive | minus_one
        if allow_zero:
            # 0 stands for -1 only where there is no -1: all three together are three classes.
            valid |= (targets == 0) & ~minus_one.any()
        forms = "one unit must be all ±1, all 0/1 or bool" if allow_zero else "a matrix must be ±1"
        _require(valid, targets, f"targets for {forms}")
    return positive.to(torch.int8) * 2 - 1


def _class_indices(targets: Tensor, units: int) -> Tensor:
    indices = targets.to(torch.int32)
    valid = (indices >= 0) & (indices < units)
    if targets.is_floating_point() or targets.element_size() > 4:
        valid &= indices == targets
    _require(valid, targets, f"targets for {units} units must be class indices 0 to {units - 1}")
    return indices


def _require(valid: Tensor, targets: Tensor, rule: str) -> None:
    if torch.compiler.is_compiling():
        torch._assert_async(valid.all(), rule)
    elif not valid.all():
        valid, targets = torch.atleast_1d(valid, targets)
        place = tuple(valid.logical_not().nonzero()[0].tolist())
        raise ValueError(f"{rule}, but row {place[0]} has {targets[place].item()}")
