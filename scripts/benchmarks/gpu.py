"""The CUDA tests, then the GPU benchmark. `--device cpu --scale 0.01` is a dry run."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import interfaces, linear_peers
from benchmarks.linear_peers import Task
from benchmarks.measuring import Bench, Rows, Workload, times
from perceptron_torch import Perceptron, PerceptronClassifier, PerceptronRule
from perceptron_torch.kernels.triton import requirements

WORKLOADS = Workload(1_281_167, 768, 1000, 1), Workload(60_000, 784, 10, 1)
TEST_ROWS = 20_000
SAME_ACCURACY = 0.002  # A peer may fall this far short.


def gpu(bench: Bench) -> Rows:
    device = torch.device(bench.device)
    if device.type == "cuda":
        yield from _tests()
    bench = replace(bench, repeats=min(bench.repeats, 3))
    backends = ["torch"]
    if obstacle := requirements.obstacle(device):
        print(f"Triton is left out: it {obstacle}")
    else:
        backends.append("triton")

    for workload in WORKLOADS:
        yield from _epochs(bench, _resident(bench, workload), backends)
    for workload in WORKLOADS:
        yield from _whole_fits(bench, _resident(bench, workload))
    yield from _crossover(bench, backends)
    yield from interfaces.sgd(bench, device.type, sizes=(256,))


def _tests() -> Rows:
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA device")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "-n", "4"]
    passed = subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 0
    yield "CUDA tests", {"passed": passed}
    if not passed:
        raise SystemExit("the CUDA tests failed, so timings would mean nothing")


def _resident(bench: Bench, workload: Workload) -> Task:
    """As `Workload.make`, but on the device, where it takes a moment."""
    classes, features = workload.classes, workload.features
    count = max(2 * classes, int(workload.rows * bench.scale))
    total = count + max(classes, int(TEST_ROWS * bench.scale))
    torch.manual_seed(0)
    with torch.device(bench.device):
        y = torch.arange(total) % classes
        means = torch.randn(classes, features) * workload.distance / features**0.5
        x = torch.randn(total, features).add_(means[y])
        is_wrong = torch.rand(count) < workload.wrong
        noisy = torch.where(is_wrong, torch.randint(classes, (count,)), y[:count])
    return Task(x[:count], noisy, x[count:], y[count:], classes)


def _shape(task: Task) -> dict[str, str]:
    return {"rows × features, classes": f"{len(task.x):,} × {task.x.shape[1]}, {task.classes:,}"}


def _train(task: Task, multiclass: str, backend: str, epochs: int = 1) -> None:
    x = task.x
    layer = Perceptron(x.shape[1], task.classes, device=x.device)
    rule = PerceptronRule(
        layer.parameters(), lr=0.5, margin=0, multiclass=multiclass, backend=backend
    )
    for _ in range(epochs):
        rule.step(inputs=x, targets=task.y, order=torch.randperm(len(x), device=x.device))


def _epochs(bench: Bench, task: Task, backends: list[str]) -> Rows:
    device = task.x.device
    for multiclass in "ovr", "joint":
        for backend in backends:
            if task.x.is_cuda:
                torch.cuda.reset_peak_memory_stats(device)
                before = torch.cuda.memory_allocated(device)
            (seconds,) = bench.time(partial(_train, task, multiclass, backend))
            added = None
            if task.x.is_cuda:
                added = (torch.cuda.max_memory_allocated(device) - before) >> 20
            row = {"rule": multiclass, "back end": backend, "time": seconds, "MB added": added}
            yield f"one epoch from zero weights on {device}", _shape(task) | row


def _whole_fits(bench: Bench, task: Task) -> Rows:
    """A peer's time is that of one fit. The search for its settings is not counted."""
    model = PerceptronClassifier(device=bench.device).fit(task.x, task.y)
    fits: dict[str, Callable[[], object]] = {"ours": partial(model.fit, task.x, task.y)}
    accuracies = {"ours": task.accuracy(torch.as_tensor(model.predict(task.x_test)))}
    wanted = accuracies["ours"] - SAME_ACCURACY
    for peer in linear_peers.PEERS:
        fit, accuracy = linear_peers.cheapest(peer, task, wanted)
        name = ", ".join([peer, *(f"{key} {value}" for key, value in fit.keywords.items())])
        fits[name], accuracies[name] = partial(fit, task), accuracy

    durations = bench.time(*fits.values())
    for name, seconds in zip(fits, durations, strict=True):
        row = {
            "model": name,
            "test accuracy": f"{accuracies[name]:.4f}",
            "as accurate": accuracies[name] >= wanted,
            "time": seconds,
            "time against ours": times(seconds, durations[0]),
        }
        yield f"the default fit and its peers on {task.x.device}", _shape(task) | row


def _crossover(bench: Bench, backends: list[str]) -> Rows:
    """Whole default fits, from narrow tables to embeddings with many classes."""
    for features, classes in (17, 2), (100, 10), (768, 2), (768, 10), (768, 100), (768, 1000):
        for rows in 2000, 20_000, 200_000:
            task = _resident(bench, Workload(rows, features, classes, 1))
            fits = {"CPU kernel": partial(PerceptronClassifier().fit, task.x.cpu(), task.y.cpu())}
            for backend in backends:
                model = PerceptronClassifier(backend=backend)  # type: ignore[arg-type]
                fits[backend] = partial(model.fit, task.x, task.y)
            row = dict(zip(fits, bench.time(*fits.values()), strict=True))
            fastest = min(row, key=row.__getitem__)
            yield "where the CPU wins: the default fit", _shape(task) | row | {"fastest": fastest}
