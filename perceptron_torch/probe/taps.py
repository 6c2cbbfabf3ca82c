"""Reading a model's inner features as labelled rows, without changing the model."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from perceptron_torch.inputs.loaded import Loaded, main_output
from perceptron_torch.inputs.targets import IGNORED
from perceptron_torch.learning.settings import require_count, require_one_of
from perceptron_torch.output import text

PoolName = Literal["mean", "max", "first", "last"]
Pool = PoolName | Callable[[Any, Any], Tensor]
Labels = str | int | Callable[[Any], Tensor] | None


class Rows(NamedTuple):
    layer: str
    features: Tensor  # (rows, features)
    targets: dict[str, Tensor]  # For each label set, class indices (rows,) or bool (rows, labels).


class Taps:
    """Hooks on the named submodules. Call `expect` before a forward pass, and `rows` after it.

    `labels` has the label sets by name. The other arguments are `ProbeCallback`'s.
    """

    def __init__(
        self,
        layers: Sequence[str] | str,
        classes: int | None,
        labels: Mapping[str, Labels],
        pool: Pool,
    ) -> None:
        self.patterns = [layers] if isinstance(layers, str) else list(dict.fromkeys(layers))
        if not self.patterns or not labels:
            raise ValueError("name at least one layer and one set of labels to probe")
        if not callable(pool):
            require_one_of("pool", pool, get_args(PoolName), "a function")
        if classes is not None:
            require_count("classes", classes)
        self.classes, self.labels, self.pool = classes, labels, pool
        self.layers: list[str] = []  # While attached, what the patterns stand for.
        self.not_finite: Counter[str] = Counter()  # The rows of each layer that were left out.
        self._is_matrix: dict[str, bool] = {}
        self._handles: list[Any] = []
        self._clear()

    def attach(self, model: nn.Module) -> None:
        modules = {
            _plain(name): module
            for name, module in model.named_modules(remove_duplicate=False)
            if not isinstance(module, nn.ModuleList | nn.ModuleDict)  # These never run.
        }
        layers = []
        for pattern in self.patterns:
            found = [name for name in modules if _matches(name, _plain(pattern))]
            if not found:
                known = text.listed(list(filter(None, modules)), 30)
                raise ValueError(f"the model has no submodule {pattern}; it has {known}")
            layers += [pattern] if _plain(pattern) in modules else found
        self.layers = list(dict.fromkeys(layers))
        self._handles = [
            modules[_plain(layer)].register_forward_hook(_Hook(self, layer))
            for layer in self.layers
        ]

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self.layers, self._handles = [], []
        self._clear()

    def expect(self, batch: Any) -> None:
        self._clear()
        self._targets = {name: _labels_in(batch, spec) for name, spec in self.labels.items()}
        self._batch = batch
        # Only 0/1 labels can be a matrix. A compiled hook could not look at their values.
        for name, y in self._targets.items():
            if name not in self._is_matrix and (y.dim() < 2 or ((y != 0) & (y != 1)).any()):
                self._is_matrix[name] = False

    def run(self, model: nn.Module, batch: Any) -> None:
        """`expect` the batch, and call the model on what it holds besides the labels."""
        self.expect(batch)
        if isinstance(batch, Mapping):
            label_keys = self.labels.values()
            inputs = Loaded.of({k: v for k, v in batch.items() if k not in label_keys}).inputs
        else:
            inputs = batch if isinstance(batch, Tensor) else batch[0]
        tensors = chain(model.parameters(), model.buffers())
        Loaded(_placed(inputs, next((tensor.device for tensor in tensors), None))).through(model)

    @torch.no_grad()
    def capture(self, layer: str, output: Any) -> None:
        """Only the first call for a batch counts: later ones may be a second view or a replay."""
        if not self._targets or layer in self._captured:
            return
        output = self.pool(output, self._batch) if callable(self.pool) else main_output(output)
        if output.dim() > 3 and not callable(self.pool):  # Images have their channels first.
            output = output.movedim(1, -1)
        # Label sets for whole examples share one copy of the features, as do those for tokens.
        groups: dict[int, list[str]] = {}
        for name in self._targets:
            groups.setdefault(len(self._row_shape(name, output)), []).append(name)
        mask = self._batch.get("attention_mask") if isinstance(self._batch, Mapping) else None
        self._captured[layer] = []
        for names in groups.values():
            features = output
            has_tokens = output.dim() > 2 and not callable(self.pool)
            if has_tokens and output.shape[1:-1] != self._row_shape(names[0], output)[1:]:
                features = _pooled(output, str(self.pool), mask)
            # A copy, since a later layer may change its input in place.
            wide = torch.promote_types(features.dtype, torch.float32)
            self._captured[layer].append((features.detach().to(wide, copy=True), names))

    def rows(self, has_views: bool = False) -> Iterator[Rows]:
        """The finite, labelled rows of the layers that ran.

        With `has_views`, a layer may have run on several views of the batch, end to end.
        """
        labels, captured = self._targets, self._captured
        self._clear()
        for layer, groups in captured.items():
            for output, names in groups:
                targets = {n: self._aligned(layer, output, n, labels[n], has_views) for n in names}
                features = output.reshape(-1, output.shape[-1])
                labelled = torch.stack([is_labelled(y) for y in targets.values()]).any(dim=0)
                kept = labelled & torch.linalg.vector_norm(features, dim=1).isfinite()
                if not kept.all():
                    self.not_finite[layer] += int(labelled.sum() - kept.sum())
                    features, targets = features[kept], {n: y[kept] for n, y in targets.items()}
                yield Rows(layer, features, targets)

    def _clear(self) -> None:
        self._batch, self._targets = None, {}
        self._captured: dict[str, list[tuple[Tensor, list[str]]]] = {}

    def _row_shape(self, name: str, output: Tensor) -> torch.Size:
        """The labels' shape, without the last dimension if that lists several labels a row."""
        shape = self._targets[name].shape
        if name not in self._is_matrix:  # Settled once, since the number of tokens varies.
            has_one_a_token = shape.numel() == output.shape[:-1].numel()
            is_wide = shape[-1] == self.classes if self.classes else not has_one_a_token
            self._is_matrix[name] = shape[-1] > 1 and is_wide
        return shape[:-1] if self._is_matrix[name] else shape

    def _aligned(self, layer: str, output: Tensor, name: str, y: Tensor, has_views: bool) -> Tensor:
        """One target for each row of `output`."""
        is_matrix = self._is_matrix[name]
        targets = y.flatten(0, -2) if is_matrix else y.flatten()
        views = max(1, len(output) // max(1, len(y))) if has_views else 1
        if output.shape[:-1].numel() != views * len(targets):
            raise ValueError(
                f"{layer} gives features of shape {tuple(output.shape)}, which do not fit "
                f"labels of shape {tuple(y.shape)}; set pool= or labels="
            )
        end = 2 if is_matrix else self.classes or torch.inf
        whole = targets.long()
        valid = (whole >= 0) & (whole < end) & (whole == targets)
        if not (valid := valid if is_matrix else valid | ~is_labelled(targets)).all():
            wanted = "0 or 1" if is_matrix else f"class indices from 0, or {IGNORED} for none"
            limit = f", with classes={self.classes}" if self.classes else ""
            raise ValueError(f"labels must be {wanted}{limit}, but one is {targets[~valid][0]}")
        return torch.cat(
            [targets.to(output.device, torch.bool if is_matrix else torch.long)] * views
        )


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards each submodule has its own mode again."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(modes[model])  # Some modules do more on this call than set the flag.
        for module, was_training in modes.items():
            module.training = was_training


def is_labelled(targets: Tensor) -> Tensor:
    return targets.long() != IGNORED if targets.dim() == 1 else targets.new_ones(len(targets))


class _Hook:
    """Not a closure, so that a copied or pickled model gets hooks that do nothing."""

    def __init__(self, taps: Taps | None = None, layer: str = "") -> None:
        self.taps, self.layer = taps, layer

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self.taps is not None:
            self.taps.capture(self.layer, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


def _plain(name: str) -> str:
    """A submodule's name without the wrappers that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _matches(name: str, pattern: str) -> bool:
    """As in a file's path, a wildcard stays on one level: `h.*` is the blocks, not their parts."""
    parts, wanted = name.split("."), pattern.split(".")
    is_match = len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))
    return name == pattern or (is_match and name != "")


def _labels_in(batch: Any, labels: Labels) -> Tensor:
    try:
        if labels is None:  # Whatever follows the labels is the model's own business.
            head = batch if isinstance(batch, Mapping | Tensor) else batch[:2]
            return torch.as_tensor(Loaded.of(head).required_targets())
        return torch.as_tensor(labels(batch) if callable(labels) else batch[labels])
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"labels={labels!r} gives no class indices: {error!r}") from error


def _placed(value: Any, device: torch.device | None) -> Any:
    if isinstance(value, Mapping):
        return {name: _placed(item, device) for name, item in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value


def _pooled(output: Tensor, pool: str, mask: Tensor | None) -> Tensor:
    """(batch, ..., features) to (batch, features), over the tokens that `mask` has."""
    tokens = output.flatten(1, -2).to(torch.promote_types(output.dtype, torch.float32))
    if mask is None or mask.shape[1:] != tokens.shape[1:2] or len(tokens) % len(mask):
        if pool in ("first", "last"):
            return tokens[:, 0 if pool == "first" else -1]
        return tokens.mean(dim=1) if pool == "mean" else tokens.amax(dim=1)
    present = mask.to(tokens.device).repeat(len(tokens) // len(mask), 1) != 0  # For each view.
    if pool == "mean":
        return tokens.where(present[..., None], 0).sum(dim=1) / present.sum(dim=1, keepdim=True)
    if pool == "max":
        return tokens.where(present[..., None], -torch.inf).amax(dim=1)
    places = torch.arange(1, present.shape[1] + 1, device=tokens.device)
    chosen = (present * (places if pool == "last" else places.flip(0))).argmax(dim=1)
    return tokens[torch.arange(len(tokens), device=tokens.device), chosen]
