"""Timing, memory and synthetic data."""

import ctypes
import io
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse

from perceptron_torch.cli import main

Rows = Iterator[tuple[str, dict[str, Any]]]
_SECONDS_EACH = 20  # A slow peer is not repeated past this.


class Seconds(float):
    """A median, with half the range as a share of it."""

    spread: float | None

    @classmethod
    def of(cls, samples: list[float]) -> "Seconds":
        median = cls(statistics.median(samples))
        median.spread = (max(samples) - min(samples)) / 2 / median if len(samples) > 1 else None
        return median

    def __str__(self) -> str:
        value = f"{self * 1000:.3g} ms" if self < 0.9995 else f"{self:.3g} s"
        return value if self.spread is None else f"{value} ±{self.spread:.0%}"


@dataclass
class Bench:
    repeats: int
    scale: float
    device: str
    fashion: Path | None
    data: Path | None
    cache: Path | None = None
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def time(self, *calls: Callable[[], Any], own_clock: bool = False) -> list[Seconds]:
        """Time the calls in turns, so that a busy spell hits them all. A first run warms up.

        With `own_clock`, each call returns its own seconds.
        """
        samples: list[list[float]] = [[] for _ in calls]
        for _ in range(self.repeats + 1):
            for call, taken in zip(calls, samples, strict=True):
                if sum(taken) < _SECONDS_EACH:
                    time.sleep(0.15)  # Until the last call's threads have stopped spinning.
                    began = time.perf_counter()
                    reported = call()
                    if torch.cuda.is_initialized():
                        torch.cuda.synchronize()
                    taken.append(reported if own_clock else time.perf_counter() - began)
        return [Seconds.of(taken[1:] or taken) for taken in samples]

    def show(self, title: str, row: dict[str, Any]) -> None:
        if title not in self.tables:
            print(f"\n{title}\n\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
        spreads = {f"{k} spread": v.spread for k, v in row.items() if isinstance(v, Seconds)}
        self.tables.setdefault(title, []).append(row | spreads)
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)


def train_quietly(line: str) -> None:
    """The train command, in this process."""
    with redirect_stdout(io.StringIO()):
        if main(["train", *line.split()]):
            raise SystemExit(f"train {line} failed")


def times(slow: float, fast: float) -> str:
    return f"{slow / fast:.3g}x" if slow / fast < 100 else f"{slow / fast:,.0f}x"


def megabytes(status: str, key: str) -> float:
    found = re.search(rf"{key}:\s*(\d+) kB", status)
    return int(found[1]) / 1024 if found else 0


def added_megabytes(call: Callable[[], Any]) -> float:
    """How far the call raises the process's peak memory. Linux only; elsewhere NaN."""
    if sys.platform != "linux":
        return float("nan")
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes(Path("/proc/self/status").read_text(), "VmRSS")
    call()
    return megabytes(Path("/proc/self/status").read_text(), "VmHWM") - before


@dataclass
class Workload:
    """Overlapping Gaussian classes or, with `entries` a row, sparse rows of a linear rule."""

    rows: int
    features: int
    classes: int
    epochs: int
    entries: int = 0
    wrong: float = 0.05
    dtype: str = "float32"
    distance: float = 3.0  # Of each class's mean from the origin, in deviations.

    def __str__(self) -> str:
        kind = f" sparse, {self.entries} a row" if self.entries else ""
        return f"{self.rows:,} × {self.features:,}{kind}, {self.classes:,}, {self.epochs}"

    def make(self, scale: float = 1.0) -> tuple[Any, np.ndarray, Any, np.ndarray]:
        """Training rows and labels, then test rows and labels. Only training labels are wrong."""
        self.rows = max(min(self.rows, 20 * self.classes + 200), int(self.rows * scale))
        random, total = np.random.default_rng(0), self.rows + 2000
        means = random.standard_normal((self.classes, self.features), np.float32)
        if self.entries:
            columns = np.sort(
                random.integers(self.features, size=(total, self.entries), dtype=np.int32)
            )
            starts = np.arange(total + 1, dtype=np.int32) * self.entries
            values = random.standard_normal(columns.size, np.float32)
            x = sparse.csr_matrix((values, columns.ravel(), starts), (total, self.features))
            y = (x @ means.T).argmax(axis=1)
        else:
            y = random.permutation(total) % self.classes
            x = random.standard_normal((total, self.features), np.float32)
            x += (means * np.float32(self.distance / self.features**0.5))[y]
        wrong = np.flatnonzero(random.random(self.rows) < self.wrong)
        y[wrong] = (y[wrong] + random.integers(1, self.classes, len(wrong))) % self.classes
        x = x.astype(self.dtype, copy=False)
        return x[: self.rows], y[: self.rows], x[self.rows :], y[self.rows :]
