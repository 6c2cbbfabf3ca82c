"""Small-integer problems, on which every back end must give the reference's bits."""

from dataclasses import dataclass

import torch

from perceptron_torch import Perceptron, PerceptronRule


@dataclass
class Problem:
    rows: int = 50
    features: int = 7
    units: int = 3
    mode: str = "joint"  # or "ovr", or "multilabel"
    margin: float | None = None
    average: bool = True
    bias: bool = True
    weighted: bool = False
    dtype: torch.dtype = torch.float32
    row_dtype: torch.dtype = torch.float32
    seed: int = 0
    noise: float = 0

    def data(self):
        random = torch.Generator().manual_seed(self.seed)

        def integers(low, high, *shape):
            return torch.randint(low, high, shape, generator=random)

        x = integers(-3, 4, self.rows, self.features) * integers(0, 2, self.rows, self.features)
        # Mostly learnable, so that there are runs of right rows between the mistakes.
        scores = x @ integers(-2, 3, self.features, self.units)
        scores += integers(-1, 2, self.rows, self.units)
        if self.units == 1 or self.mode == "multilabel":
            y = torch.where(scores > 0, 1, -1)
        else:
            y = scores.argmax(dim=1)
        row_weights = integers(0, 4, self.rows) / 2 if self.weighted else None
        return x.to(self.row_dtype), y, row_weights, torch.randperm(self.rows, generator=random)

    def learner(self, device="cpu", **options):
        layer = Perceptron(self.features, self.units, self.bias, device, self.dtype)
        multiclass = "ovr" if self.mode == "ovr" else "joint"
        settings = {"margin": self.margin, "multiclass": multiclass, "average": self.average}
        settings |= {"noise": self.noise, "seed": self.seed}
        return layer, PerceptronRule(layer.parameters(), lr=0.25, **settings, **options)

    def train(self, device="cpu", batch=None, epochs=2, prepare=lambda x: x, **options):
        """Everything that training produces, on the CPU."""
        x, y, row_weights, order = (t if t is None else t.to(device) for t in self.data())
        layer, rule = self.learner(device, **options)
        given = {"inputs": prepare(x), "targets": y, "sample_weight": row_weights}
        mistakes = [
            sum(rule.step(**given, order=part) for part in order.split(batch or self.rows))
            for _ in range(epochs)
        ]
        lags = [state["lag"] for state in rule.state.values() if "lag" in state]
        return [torch.tensor(mistakes), *(t.detach().cpu() for t in [*layer.parameters(), *lags])]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
