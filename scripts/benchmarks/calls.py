"""What `backend="torch"` asks of a device. These are counts, so any machine can take them."""

from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import public_sets
from benchmarks.measuring import Bench, Rows, Workload
from perceptron_torch import PerceptronClassifier
from perceptron_torch.kernels import fixed_point as backend

NOISY_TABLE = Workload(20_000, 17, 2, 1, wrong=0.15, distance=1)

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
    """A whole default fit, but for scoring held-out rows. A row counts each time it is visited."""
    sets = {n: vars(s).values() for n, s in public_sets.embeddings(bench.data, "banking77*")}
    for name, (x, y, x_test, y_test) in (sets | {"a noisy table": NOISY_TABLE.make()}).items():
        model, compiled = PerceptronClassifier(backend="torch"), PerceptronClassifier().fit(x, y)
        with (
            mock.patch.object(backend, "run", wraps=backend.run) as runs,
            mock.patch.object(backend, "_settle", wraps=backend._settle) as blocks,
            CallCounter() as counted,
        ):
            model.fit(x, y)
        visits = sum(len(call.args[0]) for call in runs.call_args_list)
        yield (
            'a default fit with backend="torch"',
            {
                "set": f"{name}, {len(x):,} × {x.shape[1]}",
                "rows visited": visits,
                "calls": counted.calls,
                "calls a row": round(counted.calls / visits, 3),
                "waits a row": round(counted.waits / visits, 4),
                "block sizes": len({len(call.args[0]) for call in blocks.call_args_list}),
                "accuracy": f"{model.score(x_test, y_test):.4f}",
                "with the CPU kernel": f"{compiled.score(x_test, y_test):.4f}",
            },
        )
