"""Reading a model's inner features as rows, without changing the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from perceptron_torch.inputs.loaded import Loaded, main_output
from perceptron_torch.inputs.targets import IGNORED
from perceptron_torch.learning.settings import require_one_of
from perceptron_torch.metrics import is_among_top
from perceptron_torch.output import text
from perceptron_torch.probe.streaming import Probe

PoolName = Literal["mean", "max", "first", "last"]
Pool = PoolName | Callable[[Any, Any], Tensor]
Labels = str | int | Callable[[Any], Tensor] | None


@dataclass
class Hits:
    rows: int = 0
    top1: int = 0
    top5: int = 0


class Taps:
    """A probe on each named submodule, fed from the model's own forward pass.

    Call `expect` before the forward pass, then `learn` or `judge`. The arguments are
    `ProbeCallback`'s.
    """

    def __init__(
        self, layers: Sequence[str] | str, classes: int, labels: Labels, pool: Pool, **options: Any
    ) -> None:
        self.layers = [layers] if isinstance(layers, str) else list(dict.fromkeys(layers))
        if not self.layers:
            raise ValueError("name at least one layer to probe")
        if not callable(pool):
            require_one_of("pool", pool, get_args(PoolName), "a function")
        Probe(1, classes, **options)  # Reports bad settings now.
        self.classes, self.labels, self.pool, self.options = classes, labels, pool, options
        self.probes: dict[str, Probe] = {}
        self._handles: list[Any] = []
        self._batch: Any = None
        self._targets: Tensor | None = None
        self._features: dict[str, Tensor] = {}

    def attach(self, model: nn.Module) -> None:
        self.detach()
        modules = dict(model.named_modules(remove_duplicate=False))
        if unknown := [name for name in self.layers if name not in modules]:
            known = text.listed(list(filter(None, modules)), 30)
            raise ValueError(f"the model has no submodule {text.listed(unknown)}; it has {known}")
        self._handles = [modules[n].register_forward_hook(_Hook(self, n)) for n in self.layers]

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._batch, self._targets, self._features = None, None, {}

    def expect(self, batch: Any) -> None:
        if callable(self.labels):
            targets = self.labels(batch)
        elif self.labels is None:
            # Whatever follows the labels is the model's own business.
            head = batch if isinstance(batch, Mapping | Tensor) else batch[:2]
            targets = Loaded.of(head).required_targets()
        else:
            targets = batch[self.labels]
        self._batch, self._targets, self._features = batch, torch.as_tensor(targets), {}

    def learn(self) -> None:
        """Rows that are not finite, as after an overflow in mixed precision, are skipped."""
        for name, (features, targets) in self._collected().items():
            if name not in self.probes:
                self.add_probe(name, features.shape[-1])
            self.probes[name].to(features.device).update(features, targets)

    def judge(self) -> dict[str, Hits]:
        """For each layer whose probe has begun. The probes are not changed."""
        found = {}
        for name, (features, targets) in self._collected().items():
            if name in self.probes:
                present = targets != IGNORED
                scores = self.probes[name].to(features.device).scores(features[present])
                true = targets[present].long()
                top1, top5 = (int(is_among_top(scores, true, count).sum()) for count in (1, 5))
                found[name] = Hits(len(true), top1, top5)
        return found

    def add_probe(self, name: str, in_features: int) -> Probe:
        self.probes[name] = Probe(in_features, self.classes, **self.options)
        return self.probes[name]

    def capture(self, name: str, output: Any) -> None:
        """Only the first call for a batch counts: later ones may be a second view or a replay."""
        if self._targets is None or name in self._features:
            return
        with torch.no_grad():
            if callable(self.pool):
                features = self.pool(output, self._batch)
            else:
                mask = (
                    self._batch.get("attention_mask") if isinstance(self._batch, Mapping) else None
                )
                features = _pooled(main_output(output), self._targets, self.pool, mask)
            # A copy, since a later layer may change its input in place.
            self._features[name] = features.detach().clone()

    def _collected(self) -> dict[str, tuple[Tensor, Tensor]]:
        targets, captured = self._targets, self._features
        self._batch, self._targets, self._features = None, None, {}
        assert targets is not None
        if silent := [name for name in self.layers if name not in captured]:
            raise ValueError(f"{text.listed(silent)} did not run in this step, so cannot be probed")
        collected = {}
        for name in self.layers:
            features = captured[name]
            if features.shape[:-1].numel() != targets.numel():
                raise ValueError(
                    f"{name} gives features of shape {tuple(features.shape)}, which do not fit "
                    f"labels of shape {tuple(targets.shape)}; set pool= or labels="
                )
            features = features.reshape(-1, features.shape[-1])
            usable = features.isfinite().all(dim=1)
            flat = targets.to(features.device).flatten()
            collected[name] = features, flat if usable.all() else flat.long().where(usable, IGNORED)
        return collected


@dataclass(eq=False)
class _Hook:
    """Not a closure, so that a copy of the model gets hooks that feed no live probe."""

    taps: Taps
    name: str

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self.taps.capture(self.name, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return _IdleHook, ()


class _IdleHook:
    def __call__(self, *_: Any) -> None:
        """Takes a `_Hook`'s place in a copied or pickled model."""


def _pooled(output: Tensor, targets: Tensor, pool: str, mask: Tensor | None) -> Tensor:
    """One row of features for each label."""
    if output.dim() > 3:  # Images have their channels first.
        output = output.movedim(1, -1)
    if output.dim() <= 2 or output.shape[:-1] == targets.shape:
        return output
    tokens = output.flatten(1, -2).to(torch.promote_types(output.dtype, torch.float32))
    if mask is None or mask.shape != tokens.shape[:2]:
        if pool in ("first", "last"):
            return tokens[:, 0 if pool == "first" else -1]
        return tokens.mean(dim=1) if pool == "mean" else tokens.amax(dim=1)
    present = mask.to(tokens.device) != 0
    if pool == "mean":
        return tokens.where(present[..., None], 0).sum(dim=1) / present.sum(dim=1, keepdim=True)
    if pool == "max":
        return tokens.where(present[..., None], -torch.inf).amax(dim=1)
    places = torch.arange(1, present.shape[1] + 1, device=tokens.device)
    chosen = (present * (places if pool == "last" else places.flip(0))).argmax(dim=1)
    return tokens[torch.arange(len(tokens), device=tokens.device), chosen]
