"""The perceptron rule as a torch optimizer."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from perceptron_torch import kernels
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Rule, Weights, backends, mixing


class PerceptronRule(Optimizer):
    """For each row in order, `w += lr * (y - ŷ) * x`. It uses no autograd.

    Args:
        params: one layer's weight (units, features), and its bias (units,) if it has one.
        lr: a wrong row moves the weights by `2 * lr * y * x`.
        margin: `None` updates on wrong rows; a number updates whenever `y * f <= margin`.
        multiclass: "joint" moves the true class's unit towards a wrong row and the best wrong
            unit away from it; "ovr" trains each unit on its class against the rest.
        average: also track the mean of the weights after each row; see `averaged_parameters`.
        mix_every: under torch.distributed, average the ranks' weights after this many steps, so
            every rank must step equally often. `None` leaves that to your calls of `mix`.
        backend: "reference" runs the plain torch loop instead of the compiled kernels.

    >>> from perceptron_torch import Perceptron
    >>> layer = Perceptron(2, 1)
    >>> _ = layer.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)})
    >>> rule = PerceptronRule(layer.parameters(), lr=0.01)
    >>> rule.step(inputs=torch.tensor([[2.0, 3.0]]), targets=torch.tensor([-1]))
    1
    >>> layer.weight.data, layer.bias.data
    (tensor([[0.9600, 0.9400]]), tensor([0.9800]))
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.01,
        margin: float | None = None,
        multiclass: str = "joint",
        average: bool = False,
        mix_every: int | None = 1,
        backend: str = "auto",
    ) -> None:
        settings = {"lr": lr, "margin": margin, "multiclass": multiclass, "average": average}
        super().__init__(params, {**settings, "mix_every": mix_every, "backend": backend})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("PerceptronRule trains one layer; make another rule for another layer")
        # The wrapper around this method imports torch's compiler, which takes over a second.
        inspect.unwrap(Optimizer.add_param_group)(self, param_group)
        shapes = [tuple(parameter.shape) for parameter in param_group["params"]]
        if (
            not shapes
            or len(shapes[0]) != 2
            or 0 in shapes[0]
            or shapes[1:] not in ([], [shapes[0][:1]])
        ):
            raise ValueError(
                "PerceptronRule needs one layer's weight (units, features) and optional bias "
                f"(units,), got shapes {shapes}; hidden layers need gradient training"
            )
        self._rule()

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        inputs: Any = None,
        targets: Any = None,
        sample_weight: Any = None,
        order: Tensor | None = None,
    ) -> int:
        """One exact pass over the rows. Returns how many of them called for an update.

        After an error the weights and the optimizer's state are as they were.

        Args:
            closure: called first. Lightning passes one.
            inputs: (..., features), dense or sparse CSR. Its autograd history is left alone.
            targets: for one unit ±1, 0/1 or bool; for several, class indices (...) or a ±1
                matrix (..., units), whose units then learn independently.
            sample_weight: (...), multiplies each row's step.
            order: the row numbers to visit, which shuffles without copying the rows.
        """
        if inputs is None or targets is None:
            raise TypeError("the rule needs the rows, by keyword: rule.step(inputs=x, targets=y)")
        if closure is not None:
            closure()
        weights, rule, group = self._weights(), self._rule(), self.param_groups[0]
        steps = self.state.get(group["params"][0], {}).get("step", 0) + 1
        mix_now = group["mix_every"] is not None and steps % group["mix_every"] == 0

        with mixing.failing_together(weights, enabled=mix_now) as finish:
            units, features = weights.weight.shape
            batch = Batch.checked(
                inputs, targets, sample_weight, order, features=features, units=units
            )
            before = weights.map(torch.clone)
            try:
                mistakes = int(kernels.run(batch, weights, rule, group["backend"]).count_nonzero())
                finish()
            except BaseException:
                weights.copy_(before)
                raise
        self._keep(weights, steps)
        return mistakes

    def mix(self) -> None:
        """Give all ranks the mean of their weights, and one average. Every rank must call it."""
        weights = self._weights()
        mixing.mix(weights)
        self._keep(weights, self.state[self.param_groups[0]["params"][0]].get("step", 0))

    def averaged_parameters(self) -> list[Tensor]:
        """The mean of the weight, and of the bias, over all rows seen. The layer is not changed."""
        if not self.param_groups[0]["average"]:
            raise ValueError("no average is tracked: make the rule with average=True")
        return self._weights().averaged()

    def averaged_state_dict(self) -> dict[str, Tensor]:
        """`averaged_parameters` by name, for a layer's `load_state_dict`."""
        return dict(zip(("weight", "bias"), self.averaged_parameters(), strict=False))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        parameters = self.param_groups[0]["params"]
        for parameter, saved in zip(parameters, state_dict["state"].values(), strict=False):
            if "lag" in saved and saved["lag"].shape != parameter.shape:
                raise ValueError(
                    f"this state is for a parameter of shape {tuple(saved['lag'].shape)}, "
                    f"not {tuple(parameter.shape)}"
                )
        super().load_state_dict(state_dict)
        for state in self.state.values():
            if "lag" in state:  # torch would share it with the rule that it came from.
                state["lag"] = state["lag"].clone()

    def _rule(self) -> Rule:
        group = self.param_groups[0]
        backends.require_known(group["backend"])
        if group["mix_every"] is not None and group["mix_every"] < 1:
            raise ValueError(f"mix_every must be 1 or more, or None, not {group['mix_every']}")
        lr = group["lr"].item() if isinstance(group["lr"], Tensor) else group["lr"]
        return Rule(lr, group["margin"], group["multiclass"])

    def _weights(self) -> Weights:
        """The parameters and their state, sharing their memory."""
        group = self.param_groups[0]
        parameters = [parameter.detach() for parameter in group["params"]]
        states = [self.state.get(parameter, {}) for parameter in group["params"]]
        weights = Weights(*parameters)
        if group["average"]:
            with torch.inference_mode(False):  # State made during validation must outlive it.
                lags = [
                    state["lag"].to(parameter) if "lag" in state else torch.zeros_like(parameter)
                    for parameter, state in zip(parameters, states, strict=True)
                ]
            weights.weight_lag, weights.bias_lag = (*lags, None)[:2]
            weights.seen = states[0].get("seen", 0)
        return weights

    def _keep(self, weights: Weights, steps: int) -> None:
        parameters = self.param_groups[0]["params"]
        self.state[parameters[0]]["step"] = steps
        for parameter, lag in zip(parameters, (weights.weight_lag, weights.bias_lag), strict=False):
            # Kernels write behind autograd's back; a pending backward must see the change.
            torch.autograd.graph.increment_version(parameter)
            if lag is not None:
                self.state[parameter].update(lag=lag, seen=weights.seen)
