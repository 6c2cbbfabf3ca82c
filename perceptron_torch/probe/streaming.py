"""The rule's learner as a module that learns from features as they pass by."""

import copy
import math
import weakref
from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn

from perceptron_torch import functional, kernels
from perceptron_torch.earlier_formats import states as earlier_formats
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.inputs.limits import require_model_size
from perceptron_torch.inputs.targets import IGNORED, unit_count
from perceptron_torch.kernels import mixing
from perceptron_torch.learning.calibration import rows_to_keep
from perceptron_torch.learning.learner import Learner, size_of
from perceptron_torch.learning.settings import RuleSettings, require_count

_STATISTICS_SHARE = 1 / 8  # Of the memory. Features that are being learned shift quickly.
_AUTOMATIC_SHARE, _LEAST_MEMORY = 0.2, 1024
_UNSEEN_LOG_ODDS = -20.0  # Of a class that an estimator had no rows of.
_ORIGINALS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # By their copies.


class Probe(nn.Module):
    """A linear classifier that learns from each batch of features, with nothing to tune.

    It has no parameters and no buffers, so your optimizer, gradients and DDP wrapper never see
    it. Its state is one entry of `state_dict()` all the same, and follows `.to()`.

    Args:
        in_features: the length of a row of features.
        classes: their number. Targets are class indices, or -100 for a row to skip. For several
            labels a row they are a 0/1 matrix (..., classes).
        memory: about how many of the latest rows count. Set it while the features are still
            changing; "auto" is a fifth of the rows so far. `None` never forgets.
        across_ranks: in a distributed job, learn from all ranks' rows, so that all have the same
            probe. Every rank must then call `update` equally often.
        multi_label: needed only for exactly two labels a row, since two classes share one unit.

    >>> features, labels = torch.tensor([[0.0, 5.0], [1.0, 5.0]]), torch.tensor([0, 1])
    >>> probe = Probe(in_features=2, classes=2)
    >>> _ = probe.update(features.repeat(50, 1), labels.repeat(50))
    >>> probe.predict(features)
    tensor([0, 1])
    """

    _kept: list[Tensor] | None  # The averaged weights for raw rows, until they change.
    _has_labels_declared = False

    def __init__(
        self,
        in_features: int,
        classes: int,
        *,
        memory: int | Literal["auto"] | None = None,
        across_ranks: bool = False,
        multi_label: bool = False,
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
        self.in_features, self.classes = int(in_features), int(classes)
        self.memory, self.across_ranks = memory, across_ranks
        self._has_labels_declared = multi_label
        self._units = classes if multi_label else unit_count(classes)
        self._start(torch.empty(0, device=device, dtype=dtype))

    @classmethod
    def from_estimator(cls, estimator: Any, classes: int | None = None) -> Self:
        """A probe that goes on from a `PerceptronClassifier` fitted with its default settings.

        Its class indices are places in the estimator's `classes_`. With `classes`, the estimator's
        labels are themselves indices below that number, and the others are never predicted.
        """
        weight, bias = map(torch.from_numpy, (estimator.coef_, estimator.intercept_))
        state, places = dict(estimator._state), estimator.classes_.tolist()
        if classes and classes > len(places):
            units = torch.cat([weight, bias[:, None]], dim=1)
            units = units if len(units) > 1 else torch.cat([-units, units]) / 2
            padded = units.mean(dim=0).repeat(classes, 1)  # A mean score is never the highest.
            padded[:, -1] += _UNSEEN_LOG_ODDS * estimator.temperature_
            padded[places] = units
            weight, bias, shares = padded[:, :-1], padded[:, -1], weight.new_zeros(2, classes + 1)
            shares[:, [*places, classes]] = state["profile.weight_moments"]
            state["profile.weight_moments"] = shares
        classes, multi_label = classes or len(places), state["profile.is_multi_label"]
        probe = cls(weight.shape[1], classes, multi_label=multi_label, dtype=weight.dtype)
        learner = probe._learner
        learner.load_state_dict(state | learner.method.state_dict())
        assert learner.profile.standardizer is not None
        own = learner.profile.standardizer.from_raw([weight, bias])
        learner.method.start_from(own, state["weights.seen"])
        learner.evidence, learner.stored_factor = None, size_of(own) / estimator.temperature_
        return probe

    @property
    def weight(self) -> Tensor:
        """The averaged weights for raw features: (classes, in_features), or one row for two."""
        return self._averaged()[0]

    @property
    def bias(self) -> Tensor:
        return self._averaged()[1]

    @property
    def rows_seen(self) -> int:
        return self._learner.rows_learned

    @property
    def is_multi_label(self) -> bool:
        return self._has_labels_declared or self._learner.profile.is_multi_label

    @property
    def temperature(self) -> float:
        """What the scores are divided by to give probabilities."""
        return self._learner.temperature(self._learner.method.kept())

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
            if learner.profile.is_surveyed:  # Else they are checked as they are measured.
                rows.require_finite(batch.x, among=batch.order)
            memory = self.memory or math.inf
            if isinstance(memory, str):
                memory = max(_LEAST_MEMORY, _AUTOMATIC_SHARE * learner.rows_learned)
            batch = learner.admit(batch, _STATISTICS_SHARE * memory)
            if len(batch) == 0:
                return 0
            self._kept = None
            learner.method.forget(memory)  # type: ignore[union-attr]
            return learner.score_and_learn(batch).measure

    def scores(self, features: Tensor) -> Tensor:
        """(..., in_features) to (..., classes), by the averaged weights. It has no gradient."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.scores)(features)
        (x, leading), (weight, bias) = rows.as_matrix(features, self.in_features), self._averaged()
        if x.numel() == 0:
            return weight.new_zeros(*leading, self.classes)
        scores = kernels.scores(x, weight, bias)
        if self._units == 1:  # One unit scores the second class against the first.
            scores = torch.cat([torch.zeros_like(scores), scores], dim=1)
        return scores.to(weight.device).view(*leading, self.classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.scores(features)

    def predict(self, features: Tensor) -> Tensor:
        """(..., in_features) to class indices (...), or with several labels to 0/1 for each."""
        scores = self.scores(features)
        return (scores > 0).long() if self.is_multi_label else scores.argmax(dim=-1)

    def predict_proba(self, features: Tensor) -> Tensor:
        """(..., classes), calibrated on recent rows as they were scored before being learned."""
        return functional.probabilities(
            self.scores(features), self.temperature, self.is_multi_label
        )

    def reset(self) -> None:
        """Forget everything."""
        self._start(self._learner.profile.like)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, classes={self.classes}, memory={self.memory!r}"

    def _start(self, like: Tensor) -> None:
        # A host that is built on the meta device is filled in by tools that know nothing of probes.
        like = torch.empty(0, dtype=like.dtype, device="cpu") if like.is_meta else like
        with torch.inference_mode(False), torch.device("cpu"):
            self._learner, self._kept = self._new_learner(like), None

    def _new_learner(self, like: Tensor) -> Learner:
        return Learner.for_rule((self._units, self.in_features), True, like, RuleSettings())

    def _averaged(self) -> list[Tensor]:
        if self._kept is None:
            self._kept = self._learner.for_raw_rows(self._learner.method.kept())
        return self._kept

    def _from_all_ranks(
        self, features: Tensor, targets: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Every rank's rows, in the order of the ranks. Skipped rows pad the shorter batches."""
        like = self._learner.profile.like
        like = like.to(mixing.collective_device(like.device))
        width = targets.shape[-1] if targets.dim() == features.dim() else 1
        features = features.detach().to_dense().reshape(-1, features.shape[-1])
        targets = targets.reshape(len(features), width)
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
            gathered(targets.to(like.device, torch.int64), IGNORED),
            None if weights is None else gathered(weights.to(like).flatten(), 0),
        )

    # The rest is for state that is not in parameters or buffers.

    def get_extra_state(self) -> Tensor:
        """Bytes of a fixed length, since some loaders fill only what a new module already has."""
        with torch.device("cpu"):
            content = safetensors.torch.save(self._tensors())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self._load(safetensors.torch.load(state.to("cpu", torch.uint8).numpy().tobytes()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        earlier_formats.update_probe(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        _ORIGINALS[twin] = weakref.ref(self)
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """It follows the host to another device or to float64, but never below float32."""
        before = self._learner.profile.like
        after = fn(before)
        if after is not before and not after.is_meta:
            self._learner.to(after.device, after.dtype)
            self._kept = None
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        # torch's `AveragedModel`, which has this key, renews only parameters and buffers in its
        # copy of the host. A probe is an average already, so the original stands in for the copy.
        original = (
            _ORIGINALS[self]() if self in _ORIGINALS and "n_averaged" in destination else None
        )
        source = original if original and original.rows_seen > self.rows_seen else self
        nn.Module._save_to_state_dict(source, destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if "weights.weight" in own:  # Earlier formats have a key for each tensor.
            self._load(own)
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def _load(self, tensors: dict[str, Tensor]) -> None:
        saved, own = tuple(tensors["weights.weight"].shape), (self._units, self.in_features)
        if saved != own:
            raise RuntimeError(f"size mismatch: the state's probe is {saved}, and this one {own}")
        with torch.inference_mode(False):
            learner = self._new_learner(self._learner.profile.like)
            if not earlier_formats.update_probe_state(tensors, learner):
                learner.load_state_dict(_unpadded(tensors))
        self._learner, self._kept = learner, None

    def _tensors(self) -> dict[str, Tensor]:
        """The learner's state under fixed names and in fixed shapes."""
        learner, like = self._learner, self._learner.profile.like
        state, most = learner.state_dict(), rows_to_keep(self._units)
        state["evidence.rows"] = len(state.get("evidence.scores", ()))
        state.setdefault("evidence.is_joint", False)
        shapes = {
            "evidence.scores": (most, self._units),
            "evidence.is_true": (most, self._units),
            "evidence.weights": (most,),
            "evidence.prior": (self._units,),
            "profile.first_rows.0": (learner.profile.first_rows_kept, self.in_features),
        }
        for name, shape in shapes.items():
            padded = like.new_zeros(shape)
            if name in state:
                padded[: len(state[name])] = state[name].to_dense()
            state[name] = padded
        # NumPy keeps a Python float's precision.
        values = {k: v if isinstance(v, Tensor) else np.array(v) for k, v in state.items()}
        return {name: torch.as_tensor(value).cpu().contiguous() for name, value in values.items()}


def _unpadded(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The inverse of `Probe._tensors`."""
    state: dict[str, Any] = {k: v if v.dim() else v.item() for k, v in tensors.items()}
    count, first_rows = state.pop("evidence.rows"), state.pop("profile.first_rows.0")
    for name in "scores", "is_true", "weights":
        state[f"evidence.{name}"] = state[f"evidence.{name}"][:count]
    if not state["profile.is_surveyed"] and 0 < state["profile.rows"] < len(first_rows):
        state["profile.first_rows.0"] = first_rows[: state["profile.rows"]].to("cpu", copy=True)
    return {k: v for k, v in state.items() if count or not k.startswith("evidence.")}
