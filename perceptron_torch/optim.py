"""The perceptron rule as a torch optimizer."""

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from perceptron_torch import kernels
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Rule, Weights, mixing
from perceptron_torch.learning.rule import MARGIN
from perceptron_torch.learning.settings import RuleSettings, check


class PerceptronRule(Optimizer):
    """For each row in order, `w += lr * (y - ŷ) * x`. It uses no autograd.

    It takes the rows as they are given. `Probe` and the estimator also standardise them.

    Args:
        params: one layer's weight (units, features), and its bias (units,) if it has one.
        lr: a wrong row moves the weights by `2 * lr * y * x`.
        margin: `None` updates on wrong rows; a number updates whenever `y * f <= margin`; "auto"
            is a number that follows the length of the rows seen so far.
        multiclass: "joint" moves the true class's unit towards a wrong row and the best wrong
            unit away from it; "ovr" trains each unit on its class against the rest.
        average: also track the mean of the weights after each row; see `averaged_parameters`.
        mix_every: under torch.distributed, average the ranks' weights after this many steps, so
            every rank must step equally often. `None` leaves that to your calls of `mix`.
        backend: "auto" is a compiled kernel on the CPU and "torch" on any other device;
            "reference" is the plain loop; "triton" is for CUDA.
        noise: before a row is judged, each score gets a random number times this: a Gumbel draw
            for the joint rule, and a logistic one for a unit on its own. Use it with `average`.
        seed: with the number of rows visited so far, it decides those draws.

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
        margin: float | Literal["auto"] | None = None,
        multiclass: str = "joint",
        average: bool = False,
        mix_every: int | None = 1,
        backend: str = "auto",
        noise: float = 0.0,
        seed: int = 0,
    ) -> None:
        settings = {"lr": lr, "margin": margin, "multiclass": multiclass, "average": average}
        settings |= {"mix_every": mix_every, "backend": backend, "noise": noise, "seed": seed}
        super().__init__(params, settings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.param_groups[0] = {"noise": 0.0, "seed": 0} | self.param_groups[0]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("PerceptronRule trains one layer; make another rule for another layer")
        # The wrapper around this method imports torch's compiler, which takes over a second.
        inspect.unwrap(Optimizer.add_param_group)(self, param_group)
        shapes = [tuple(parameter.shape) for parameter in param_group["params"]]
        has_weight = bool(shapes) and len(shapes[0]) == 2 and 0 not in shapes[0]
        if not has_weight or shapes[1:] not in ([], [shapes[0][:1]]):
            raise ValueError(
                "PerceptronRule needs one layer's weight (units, features) and optional bias "
                f"(units,), got shapes {shapes}; hidden layers need gradient training"
            )
        check(RuleSettings(backend=param_group["backend"]))
        mixing.require_interval(param_group["mix_every"])
        self._rule(automatic_margin=0.0)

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
            targets: for one unit ±1, 0/1 or bool; for several, class indices (...) or a matrix
                (..., units) of ±1 or 0/1, whose units then learn independently. Rows of target
                -100 are skipped.
            sample_weight: (...), multiplies each row's step. Rows of weight 0 are skipped.
            order: the row numbers to visit, which shuffles without copying the rows.
        """
        if inputs is None or targets is None:
            raise TypeError("the rule needs the rows, by keyword: rule.step(inputs=x, targets=y)")
        if closure is not None:
            closure()
        weights, group = self._weights(), self.param_groups[0]
        state = self.state.get(group["params"][0], {})
        changes = {"step": state.get("step", 0) + 1}
        is_mixing = mixing.is_due(changes["step"], group["mix_every"])

        units, features = weights.weight.shape

        saved = []
        try:
            with mixing.mixed_afterwards(weights, is_mixing):
                batch = Batch.checked(
                    inputs, targets, sample_weight, order, features=features, units=units
                )
                margin = 0.0
                if group["margin"] == "auto":
                    means = changes["margin"] = _running_means(state.get("margin", {}), batch)
                    margin = MARGIN * 2 * means["typical_length"] * means["mean_row_weight"]
                reach = weights.within_reach(None if is_mixing else batch.x)
                saved = [(t, at, t.clone() if at is ... else t[at]) for t, at in reach]
                outcome = kernels.run(batch, weights, self._rule(margin), group["backend"])
        except BaseException:
            for tensor, at, values in saved:
                tensor[at] = values
            raise
        self._keep(weights, changes)
        return outcome.updates()

    def mix(self) -> None:
        """Give all ranks the mean of their weights, and one average. Every rank must call it."""
        weights = self._weights()
        mixing.mix(weights)
        self._keep(weights, {})

    def averaged_parameters(self) -> list[Tensor]:
        """The mean of the weight, and of the bias, after each row seen. The layer is not changed,
        and changing the layer does not change this mean until more rows are seen."""
        if not self.param_groups[0]["average"]:
            raise ValueError("no average is tracked: make the rule with average=True")
        return self._weights(as_last_left=True).averaged()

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
        super().load_state_dict(copy.deepcopy(state_dict))  # Else two rules would share tensors.

    def _rule(self, automatic_margin: float) -> Rule:
        group = self.param_groups[0]
        lr = group["lr"].item() if isinstance(group["lr"], Tensor) else group["lr"]
        margin = lr * automatic_margin if group["margin"] == "auto" else group["margin"]
        return Rule(lr, margin, group["multiclass"], noise=group["noise"], seed=group["seed"])

    def _weights(self, as_last_left: bool = False) -> Weights:
        """The parameters, sharing their memory, or else as the last step left them; with lags."""
        group = self.param_groups[0]
        parameters = [parameter.detach() for parameter in group["params"]]
        states = [self.state.get(parameter, {}) for parameter in group["params"]]
        seen = states[0].get("seen", 0)
        if not group["average"]:
            return Weights(*parameters, seen=seen)  # type: ignore[misc]
        if "lag" not in states[0]:
            with torch.inference_mode(False):  # State made during validation must outlive it.
                return Weights.of(parameters, averaging=True)
        named: dict[str, Tensor] = {}
        for name, now, state in zip(("weight", "bias"), parameters, states, strict=False):
            if "latest" not in state:  # Format version 1 did not store it.
                state["latest"] = now.clone()
            then, lag = state["latest"].to(now), state["lag"].to(now)
            if not (as_last_left or torch.equal(now, then)):
                with torch.inference_mode(False):
                    lag = lag + seen * (now - then)  # A change from outside is one more update.
            named |= {name: then if as_last_left else now, f"{name}_lag": lag}
        return Weights(**named, seen=seen)

    def _keep(self, weights: Weights, changes: dict[str, Any]) -> None:
        parameters = self.param_groups[0]["params"]
        self.state[parameters[0]].update(changes, seen=weights.seen)
        # Kernels write behind autograd's back; a pending backward must see the change.
        torch.autograd.graph.increment_version(parameters)
        for parameter, now, lag in zip(parameters, weights.last(), weights.lags(), strict=False):
            self.state[parameter].update(lag=lag, seen=weights.seen, latest=now.clone())


def _running_means(earlier: dict[str, Any], batch: Batch) -> dict[str, Any]:
    """A typical ‖x‖² and the mean row weight so far. Medians keep a wild cell out of the first."""
    means = {"rows": 0, "typical_length": 0.0, "mean_row_weight": 1.0} | earlier
    if len(batch) == 0:
        return means
    some = batch.gathered(torch.arange(0, len(batch), 1 + len(batch) // 256)).x
    lengths = rows.squared_lengths(some.to(torch.promote_types(some.dtype, torch.float32)))
    weights = batch.visited(batch.row_weights)
    latest = {
        "typical_length": float(lengths[lengths > 0].median().nan_to_num(0, 0)),
        "mean_row_weight": 1.0 if weights is None else float(weights.mean()),
    }
    means["rows"] += len(batch)
    for name, value in latest.items():
        means[name] += len(batch) / means["rows"] * (value - means[name])
    return means
