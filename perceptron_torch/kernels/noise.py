"""The rule's noise: a draw is a function of the seed, the visit's number and the unit.

The draws come from a table, in which visit `v` of a layer with `k` units reads the `k` entries from
`(seed + v · k) mod PERIOD` on. So every back end adds the same numbers, whatever the batch size.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

PERIOD = 16_381  # A prime, so that it falls in step with no usual number of rows or units.
_RESOLUTION = 16  # Sums of sixteenths and small integers are exact in float32.


@lru_cache(maxsize=16)
def table(is_joint: bool, units: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gumbel draws for units that compete, and logistic draws for units that learn alone.

    It goes on past `PERIOD`, so that no visit has to wrap around.
    """
    # NumPy promises that this generator's numbers never change.
    quantiles = (np.random.RandomState(0).permutation(PERIOD) + 0.5) / PERIOD
    values = -np.log(-np.log(quantiles)) if is_joint else np.log(quantiles / (1 - quantiles))
    values = np.resize(np.round(values * _RESOLUTION) / _RESOLUTION, PERIOD + units)
    with torch.inference_mode(False):
        return torch.from_numpy(values).to(dtype).to(device)


def first_entry(seed: int, visit: int, units: int) -> int:
    return (seed + visit * units) % PERIOD


def draws(is_joint: bool, seed: int, visit: int, count: int, weight: Tensor) -> Tensor:
    """The draws (count, units) of `count` visits from number `visit` on."""
    units, device = len(weight), weight.device
    first = first_entry(seed, visit, units)
    entries = torch.arange(first, first + count * units, device=device) % PERIOD
    return table(is_joint, units, weight.dtype, device)[entries].view(count, units)
