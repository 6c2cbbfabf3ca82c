"""Copying shuffled rows together on other threads, ahead of the scan.

A scan of one thread spends most of its time on short rows waiting for memory. Other cores can do
that waiting: they copy the coming rows into small buffers, which the scan then reads in order.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
import torch

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels.cpu.pool import pool
from perceptron_torch.kernels.threads import available

UNCACHED_BYTES = 24 << 20
BUFFER_BYTES = 1 << 20
_LONGEST_ROW_BYTES = 112  # Longer rows cost more to copy than to wait for.


def pays_for(batch: Batch, units: int) -> bool:
    size, order = rows.row_bytes(batch.x), batch.order
    longest = _LONGEST_ROW_BYTES * min(units, 2)  # More units leave more time for copying.
    if size > longest or size * min(len(batch), batch.x.shape[0]) < UNCACHED_BYTES:
        return False
    assert order is not None
    is_plain = (
        not batch.x.is_sparse_csr and batch.x.is_contiguous() and batch.x.dtype != torch.bfloat16
    )
    is_shuffled = (np.diff(order[:16].numpy()) < 0).any()
    return bool(is_shuffled) and available() > 1 and is_plain


def gathered_ahead(batch: Batch) -> Iterator[Batch]:
    """The batch's visits in order, as batches of rows that lie together."""
    coming: deque[Future[Batch]] = deque()
    try:
        for part in rows.slabs(len(batch), rows.row_bytes(batch.x), BUFFER_BYTES):
            coming.append(pool().submit(_gather, batch, part))
            if len(coming) > min(available(), 4):
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        wait(coming)


def _gather(batch: Batch, part: slice) -> Batch:
    """As `Batch.gathered`, by calls that hold no lock and start no threads of their own."""
    assert batch.order is not None
    index = batch.order.numpy()[part]

    def taken(tensor: Any) -> Any:
        return (
            None if tensor is None else torch.from_numpy(tensor.numpy().take(index, 0, mode="clip"))
        )

    x, targets, row_weights = map(taken, (batch.x, batch.targets, batch.row_weights))
    return Batch(x, targets, batch.kind, row_weights, rows.numbered(0, len(index), x.device))
