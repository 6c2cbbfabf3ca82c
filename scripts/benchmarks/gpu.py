"""The CUDA tests, then the CUDA benchmark. `--device cpu --scale 0.01` is a dry run."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import interfaces
from benchmarks.measuring import Bench, Rows, Workload, times
from benchmarks.rule import ours, theirs
from perceptron_torch import Perceptron, PerceptronRule


def gpu(bench: Bench) -> Rows:
    on_gpu = bench.device.startswith("cuda")
    if on_gpu and not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA device")
    if on_gpu:
        root = Path(__file__).parents[2]
        tests = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "-n", "4"], cwd=root
        )
        yield "CUDA tests", {"passed": tests.returncode == 0}
        if tests.returncode:
            raise SystemExit("the CUDA tests failed, so timings would mean nothing")
    bench = replace(bench, repeats=min(bench.repeats, 3))
    yield from _epochs(bench, Workload(1_281_167, 768, 1000, 1), on_gpu)
    yield from _epochs(bench, Workload(60_000, 784, 10, 1), on_gpu)
    yield from _crossover(bench)
    yield from interfaces.sgd(bench, torch.device(bench.device).type, sizes=(256,))


def _resident(bench: Bench, workload: Workload) -> tuple[Tensor, Tensor]:
    """As `Workload.make`, but on the device, where it takes a moment."""
    count, classes = max(2 * workload.classes, int(workload.rows * bench.scale)), workload.classes
    torch.manual_seed(0)
    with torch.device(bench.device):
        y = torch.arange(count) % classes
        means = torch.randn(classes, workload.features) * workload.distance / workload.features**0.5
        x = torch.randn(count, workload.features).add_(means[y])
        return x, torch.where(
            torch.rand(count) < workload.wrong, torch.randint(classes, (count,)), y
        )


def _epoch(x: Tensor, y: Tensor, classes: int, multiclass: str) -> None:
    layer = Perceptron(x.shape[1], classes, device=x.device)
    rule = PerceptronRule(layer.parameters(), lr=0.5, margin=0, multiclass=multiclass)
    rule.step(inputs=x, targets=y, order=torch.randperm(len(x), device=x.device))


def _row_loop(x: Tensor, y: Tensor, classes: int) -> None:
    """One-vs-rest as one would write it in torch, with no wait for the device."""
    weight, signs = x.new_zeros(classes, x.shape[1]), 2 * torch.eye(classes, device=x.device)[y] - 1
    bias = x.new_zeros(classes)
    for row, sign in zip(x, signs, strict=True):
        steps = sign * (sign * torch.addmv(bias, weight, row) <= 0)
        weight.addr_(steps, row)
        bias += steps


def _epochs(bench: Bench, workload: Workload, on_gpu: bool) -> Rows:
    (x, y), classes = _resident(bench, workload), workload.classes
    subset = min(len(x), 10_000)
    some_x, some_y = x[:subset], y[:subset]
    peer = partial(theirs(1, n_jobs=-1).fit, some_x.cpu().numpy(), some_y.cpu().numpy())
    scikit, loop = (
        t * len(x) / subset for t in bench.time(peer, partial(_row_loop, some_x, some_y, classes))
    )
    for multiclass in "ovr", "joint":
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() if on_gpu else 0
        (seconds,) = bench.time(partial(_epoch, x, y, classes, multiclass))
        yield (
            f"one epoch on {bench.device}; peers timed on at most 10,000 rows and scaled up",
            {
                "rows × features, classes": f"{len(x):,} × {x.shape[1]}, {classes:,}",
                "rule": multiclass,
                "ours": seconds,
                "against scikit-learn": times(scikit, seconds),
                "against a torch loop": times(loop, seconds),
                "MB added": (torch.cuda.max_memory_allocated() - before) >> 20 if on_gpu else None,
            },
        )


def _crossover(bench: Bench) -> Rows:
    for classes in 2, 10, 100, 1000:
        for rows in 2000, 20_000, 200_000:
            x, y = _resident(bench, Workload(rows, 768, classes, 3))
            model = ours(3, multiclass="joint", keep="average", margin="auto")
            host, device = bench.time(
                partial(model.fit, x.cpu(), y.cpu()), partial(model.fit, x, y)
            )
            row = {"rows": len(x), "classes": classes, "CPU": host, "device": device}
            yield (
                "where the CPU wins: 768 features, 3 epochs",
                row | {"speed-up": times(host, device)},
            )
