"""What `backend="torch"` asks of a device. These are counts, so any machine can take them."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.measuring import Bench, Rows, Workload
from perceptron_torch import kernels
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Rule, Standardizer, Weights

EMBEDDINGS = "banking77-minilm.npz"
EPOCHS = 8
LR = 0.01

_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CallCounter(TorchDispatchMode):
    """Counts torch's operations, views included, and those whose result the host must wait for."""

    def __init__(self) -> None:
        super().__init__()
        self.calls = self.waits = 0

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.calls += 1
        self.waits += not _WAITING.isdisjoint(operation.tags)
        return operation(*args, **kwargs or {})


def calls(bench: Bench) -> Rows:
    name, (x, y, x_test, y_test) = _embeddings(bench)
    standardizer, classes = _standardizer(x), int(y.max()) + 1
    z, z_test = standardizer.apply(x), standardizer.apply(x_test)
    rule = Rule(LR, margin=4 * 2 * LR * float(z.square().sum(dim=1).mean()))
    raw = Batch.checked(x, y, features=x.shape[1], units=classes)
    standardized = replace(raw, x=z, row_weights=standardizer.damping(z))
    weight, bias = torch.zeros(classes, x.shape[1]), torch.zeros(classes)
    zeros = Weights(weight, bias, weight_lag=weight, bias_lag=bias)
    trained = {"torch": zeros.map(torch.clone), "auto": zeros.map(torch.clone)}

    def accuracy(backend: str) -> str:
        weight, bias = trained[backend].averaged()
        return f"{(kernels.classify(z_test, weight, bias, backend) == y_test).float().mean():.4f}"

    random = torch.Generator().manual_seed(0)
    for epoch in range(1, EPOCHS + 1):
        order = torch.randperm(len(x), generator=random)
        with CallCounter() as counted:  # From the raw rows, so that standardising is counted too.
            updated = kernels.run(
                replace(raw, order=order),
                trained["torch"],
                replace(rule, standardizer=standardizer),
                "torch",
            )
        kernels.run(replace(standardized, order=order), trained["auto"], rule)
        yield (
            f'backend="torch" on {name}: {len(x):,} × {x.shape[1]}, {classes} classes',
            {
                "epoch": epoch,
                "rows updated": int(updated.sum()),
                "calls a row": round(counted.calls / len(x), 3),
                "waits a row": round(counted.waits / len(x), 4),
                "test accuracy": accuracy("torch"),
                "with the CPU kernel": accuracy("auto"),
            },
        )


def _embeddings(bench: Bench) -> tuple[str, list[Tensor]]:
    """A name, and the training rows and labels followed by the test rows and labels."""
    if bench.data is not None and (bench.data / EMBEDDINGS).exists():
        with np.load(bench.data / EMBEDDINGS) as file:
            return EMBEDDINGS, [torch.tensor(file[key]) for key in ("x", "y", "x_test", "y_test")]
    workload = Workload(10_003, 384, 77, EPOCHS, wrong=0.01, distance=4.5)
    return "synthetic rows", [torch.tensor(part) for part in workload.make(bench.scale)]


def _standardizer(x: Tensor) -> Standardizer:
    deviation, mean = torch.std_mean(x.float(), dim=0)
    scale = torch.where(deviation > 0, 1 / deviation, 0)
    lengths = ((x - mean) * scale).square().sum(dim=1)
    return Standardizer(scale, -mean * scale, longest=4 * float(lengths.median()))
