"""Features kept for a fit: in memory or, past a share of it, in temporary files."""

import io
import os
import tempfile
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
from torch import Tensor

_HALF_RANGE = 1e-3, 65504  # Where a batch's largest value must lie for float16 to hold the batch.
_KEPT_SHARE = 1 / 4  # Of the memory allowed. The rest is for the layer being fitted, and its fit.
_COPY_BYTES = 1 << 20


@dataclass
class _Matrix:
    width: int
    dtype: Any = np.float32
    content: IO[bytes] = field(default_factory=io.BytesIO)

    def move_to_file(self, dtype: Any) -> None:
        with self.content as earlier:
            # It has no name, so it is removed even if the process is killed.
            self.content = tempfile.TemporaryFile()  # noqa: SIM115
            earlier.seek(0)
            while piece := earlier.read(_COPY_BYTES):
                self.content.write(np.frombuffer(piece, self.dtype).astype(dtype).data)
        self.dtype = dtype


class FeatureStore:
    """Matrices by key, which grow batch by batch within `memory_share` of the machine's memory."""

    def __init__(self, memory_share: float) -> None:
        if not 0 <= memory_share <= 1:
            raise ValueError(f"memory_share must be from 0 to 1, not {memory_share!r}")
        self._room = memory_share * machine_bytes() * _KEPT_SHARE
        self._matrices: dict[Hashable, _Matrix] = {}
        self._unfit_for_half: set[Hashable] = set()

    def append(self, key: Hashable, features: Tensor) -> None:
        values = features.cpu().float().contiguous().numpy()
        matrix = self._matrices.setdefault(key, _Matrix(values.shape[1]))
        if values.shape[1] != matrix.width:
            raise ValueError(f"{key} gave {matrix.width} features, and then {values.shape[1]}")
        largest = np.abs(values).max(initial=0)
        if largest and not _HALF_RANGE[0] <= largest <= _HALF_RANGE[1]:
            self._unfit_for_half.add(key)
        self._room -= values.nbytes
        if self._room < 0:
            for name, each in self._matrices.items():
                dtype = np.float32 if name in self._unfit_for_half else np.float16
                if isinstance(each.content, io.BytesIO) or each.dtype != dtype:
                    each.move_to_file(dtype)
        matrix.content.write(values.astype(matrix.dtype, copy=False).data)

    def read(self, key: Hashable) -> np.ndarray:
        """(rows, features). A file's pages stay in memory only until this array is dropped."""
        matrix = self._matrices[key]
        if isinstance(matrix.content, io.BytesIO):
            return np.frombuffer(matrix.content.getvalue(), matrix.dtype).reshape(-1, matrix.width)
        matrix.content.flush()
        return np.memmap(matrix.content, matrix.dtype, "r").reshape(-1, matrix.width)

    def close(self) -> None:
        for matrix in self._matrices.values():
            matrix.content.close()


def machine_bytes() -> int:
    if not hasattr(os, "sysconf"):  # Windows
        return 16 << 30
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
