"""The rule's learner as a module that learns from features as they pass by."""

from collections.abc import Callable
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from perceptron_torch import functional, kernels
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.inputs.limits import require_model_size
from perceptron_torch.inputs.targets import IGNORED, unit_count
from perceptron_torch.kernels import mixing
from perceptron_torch.learning.rule import RuleLearner
from perceptron_torch.learning.settings import RuleSettings, require_count
from perceptron_torch.learning.states import as_tensors, from_tensors, moved

_AUTOMATIC_SHARE, _LEAST_MEMORY = 0.2, 1024


class Probe(nn.Module):
    """A linear classifier that learns from each batch of features, with nothing to tune.

    It has no parameters and no buffers, so your optimizer, gradients and DDP wrapper never see
    it. Its state is in `state_dict()` all the same, and follows `.to()`.

    Args:
        in_features: the length of a row of features.
        classes: their number. Targets are class indices, or -100 for a row to skip.
        memory: about how many of the latest rows count. Set it while the features are still
            changing; "auto" is a fifth of the rows so far. `None` never forgets.
        across_ranks: in a distributed job, learn from all ranks' rows, so that all have the same
            probe. Every rank must then call `update` equally often.

    >>> features, labels = torch.tensor([[0.0, 5.0], [1.0, 5.0]]), torch.tensor([0, 1])
    >>> probe = Probe(in_features=2, classes=2)
    >>> _ = probe.update(features, labels)
    >>> probe.predict(features)
    tensor([0, 1])
    """

    _kept: list[Tensor] | None  # The averaged weights for raw rows, until they change.

    def __init__(
        self,
        in_features: int,
        classes: int,
        *,
        memory: int | Literal["auto"] | None = None,
        across_ranks: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_count("in_features", in_features)
        require_count("classes", classes)
        if classes < 2:
            raise ValueError("a probe needs two classes or more")
        if memory not in ("auto", None):
            require_count("memory", memory)
        require_model_size(classes, in_features)
        self.in_features, self.classes = in_features, classes
        self.memory, self.across_ranks = memory, across_ranks
        self._start(torch.empty(0, device=device, dtype=dtype))

    @property
    def rows_seen(self) -> int:
        return self._learner.rows_learned

    def update(self, features: Tensor, targets: Tensor, sample_weight: Tensor | None = None) -> int:
        """Learn from `features` (..., in_features) and `targets` (...).

        Returns how many rows called for an update. Bad input is an error that changes nothing.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.update)(features, targets, sample_weight)
        learner, units = self._learner, self._learner.profile.units
        with torch.inference_mode(False):  # State made during validation must outlive it.
            if self.across_ranks and mixing.is_distributed():
                features, targets, sample_weight = self._from_all_ranks(
                    features, targets, sample_weight
                )
            if isinstance(features, Tensor) and features.numel() == 0:
                return 0
            batch = Batch.checked(
                features, targets, sample_weight, features=self.in_features, units=units
            )
            rows.require_finite(batch.x, among=batch.order)
            self._kept = None
            if self.memory == "auto":
                learner.forget(max(_LEAST_MEMORY, _AUTOMATIC_SHARE * learner.rows_learned))
            elif self.memory is not None:
                learner.forget(self.memory)
            return learner.learn(batch)

    def scores(self, features: Tensor) -> Tensor:
        """(..., in_features) to (..., classes), by the averaged weights. It has no gradient."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.scores)(features)
        x = rows.as_rows(features)
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"expected rows of {self.in_features} features, got {tuple(x.shape)}")
        if self._kept is None:
            self._kept = self._learner.kept()
        weight, bias = self._kept
        if x.numel() == 0:
            return weight.new_zeros(*x.shape[:-1], self.classes)
        scores = kernels.scores(
            x if x.dim() == 2 else x.reshape(-1, self.in_features), weight, bias
        )
        if self.classes == 2:  # One unit scores the second class against the first.
            scores = torch.cat([torch.zeros_like(scores), scores], dim=1)
        return scores.to(weight.device).view(*x.shape[:-1], self.classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.scores(features)

    def predict(self, features: Tensor) -> Tensor:
        """(..., in_features) to class indices (...)."""
        return self.scores(features).argmax(dim=-1)

    def predict_proba(self, features: Tensor) -> Tensor:
        """(..., classes), calibrated on recent rows as they were scored before being learned."""
        temperature = self._learner.calibration().temperature
        return functional.probabilities(self.scores(features), temperature)

    def reset(self) -> None:
        """Forget everything."""
        self._start(self._learner.profile.like)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, classes={self.classes}, memory={self.memory!r}"

    def _start(self, like: Tensor) -> None:
        like = like.to(torch.promote_types(like.dtype, torch.float32))
        units = unit_count(self.classes)
        with torch.inference_mode(False):
            self._learner = RuleLearner.from_zeros(
                units, self.in_features, True, like, RuleSettings()
            )
        self._kept = None

    def _from_all_ranks(
        self, features: Tensor, targets: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Every rank's rows, in the order of the ranks. Skipped rows pad the shorter batches."""
        like = self._learner.profile.like
        features = features.detach().to_dense().reshape(-1, features.shape[-1])
        longest = torch.tensor(len(features), device=like.device)
        dist.all_reduce(longest, dist.ReduceOp.MAX)

        def gathered(values: Tensor, padding: int) -> Tensor:
            padded = values.new_full((int(longest), *values.shape[1:]), padding)
            padded[: len(values)] = values
            parts = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, padded)
            return torch.cat(parts)

        return (
            gathered(features.to(like), 0),
            gathered(targets.to(like.device, torch.int64).flatten(), IGNORED),
            None if weights is None else gathered(weights.to(like).flatten(), 0),
        )

    # torch gives subclasses these three methods for state that is not in parameters or buffers.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """It follows the host to another device or to float64, but never below float32."""
        before = self._learner.profile.like
        after = fn(before)
        if before.is_meta:
            self._start(after)
        else:
            self._learner.to(after.device, after.dtype)
        self._kept = None
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        state = as_tensors(self._learner.state_dict())
        destination.update({prefix + name: tensor for name, tensor in state.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        own, like = self._learner.weights.weight, self._learner.profile.like
        if "weights.weight" not in state:
            missing_keys.append(f"{prefix}weights.weight")
        elif state["weights.weight"].shape != own.shape:
            error_msgs.append(
                f"size mismatch for {prefix}weights.weight: the state has "
                f"{tuple(state['weights.weight'].shape)}, and this probe {tuple(own.shape)}"
            )
        else:
            with torch.inference_mode(False):
                self._learner.load_state_dict(moved(from_tensors(state), like.device, like.dtype))
            self._kept = None
