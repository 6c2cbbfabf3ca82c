"""The usual ways to fit a linear classifier in torch, run just long enough to reach an accuracy."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

_ROWS_AT_ONCE = 1 << 16  # Bounds the memory of the logits.
_SGD_BATCH = 1024


@dataclass(frozen=True)
class Task:
    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor
    classes: int

    def zero_layer(self) -> nn.Linear:
        layer = nn.Linear(self.x.shape[1], self.classes, device=self.x.device)
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
        return layer

    def accuracy(self, predicted: Tensor) -> float:
        return float((predicted.to(self.y_test.device) == self.y_test).float().mean())


def lbfgs(task: Task, iterations: int, penalty: float) -> nn.Linear:
    """Logistic regression with an L2 penalty on the weights."""
    layer = task.zero_layer()
    optimizer = torch.optim.LBFGS(
        layer.parameters(), max_iter=iterations, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = penalty / 2 * layer.weight.square().sum()
        total.backward()
        for x, y in zip(task.x.split(_ROWS_AT_ONCE), task.y.split(_ROWS_AT_ONCE), strict=True):
            part = cross_entropy(layer(x), y, reduction="sum") / len(task.x)
            part.backward()
            total = total.detach() + part.detach()
        return total

    optimizer.step(loss)
    return layer


def sgd(task: Task, epochs: int, lr: float) -> nn.Linear:
    """Cross-entropy on shuffled batches, with momentum and a cosine schedule."""
    torch.manual_seed(0)
    layer = task.zero_layer()
    optimizer = torch.optim.SGD(layer.parameters(), lr=lr, momentum=0.9, fused=True)
    steps = epochs * -(-len(task.x) // _SGD_BATCH)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(task.x), device=task.x.device).split(_SGD_BATCH):
            optimizer.zero_grad()
            cross_entropy(layer(task.x[batch]), task.y[batch]).backward()
            optimizer.step()
            schedule.step()
    return layer


# Each peer's settings, the cheapest first.
PEERS: dict[str, list[partial[nn.Linear]]] = {
    "L-BFGS logistic regression": [
        partial(lbfgs, iterations=iterations, penalty=penalty)
        for iterations in (1, 2, 4, 8, 16, 32, 64)
        for penalty in (1e-4, 1e-2)
    ],
    "nn.Linear by SGD": [
        partial(sgd, epochs=epochs, lr=lr) for epochs in (1, 2, 4, 8, 16) for lr in (0.01, 0.1, 1.0)
    ],
}


def cheapest(peer: str, task: Task, wanted: float) -> tuple[partial[nn.Linear], float]:
    """The peer's first settings that reach the `wanted` accuracy, or else its best ones."""
    accuracies = {}
    for fit in PEERS[peer]:
        accuracies[fit] = task.accuracy(fit(task)(task.x_test).argmax(dim=1))
        if accuracies[fit] >= wanted:
            break
    return max(accuracies.items(), key=lambda tried: tried[1])
