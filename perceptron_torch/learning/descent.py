"""Gradient descent on the squared error, by autograd, as a learner's method."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from perceptron_torch.functional import row_errors
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels.threads import torch_limited_to
from perceptron_torch.layers import Layer, MultiLayerPerceptron
from perceptron_torch.learning import rates
from perceptron_torch.learning.profile import Profile
from perceptron_torch.learning.settings import SGDSettings, is_automatic
from perceptron_torch.learning.starts import prepare_for_sgd, set_parameters
from perceptron_torch.learning.states import prefixed, under

_PRODUCTS_PER_THREAD = 1_000_000  # In a step's forward pass.
_SLAB_BYTES = 2 << 20  # Standardised rows are made a slab at a time, which stays in the cache.
_VISITS_A_CLASS = 200
_RECENCY = 2  # In the average, a step weighs in proportion to its number.


class Step(NamedTuple):
    z: Tensor  # Standardised rows.
    signs: Tensor
    weights: Tensor | None


Descend = Callable[[Tensor], bool]
"""Does the backward pass and the optimizer's step for a loss, and says whether to go on."""


class SGDMethod:
    """Trains `network`, a copy of `layer` in the profile's units."""

    measure_name = "loss"
    can_converge = False
    least_fall, least_gain = 0.025, 0.005  # More than the rule asks, since epochs cost more.

    def __init__(self, profile: Profile, settings: SGDSettings, layer: Layer) -> None:
        self.profile, self.settings = profile, settings
        self.is_automatic = is_automatic(settings)
        self.keep = settings.keep or ("average" if self.is_automatic else "last")
        self.network = copy.deepcopy(layer).to(profile.like).requires_grad_(True)
        self.optimizer: torch.optim.SGD | None = None
        self.ranks = 1
        self._sizes = rates.StepSizes(0.0, None)
        self._momenta: list[Tensor] = []  # Kept here while there is no optimizer.
        self._average: list[Tensor] = []
        self._steps, self._longest_batch = 0, 1
        self._progress = self._progress_per_row = 0.0

    @property
    def lr(self) -> float:
        """The highest rate of the schedule."""
        return self._step_sizes().lr

    @property
    def fewest_visits(self) -> float:
        """Sigmoids of many classes take off one by one, and until then the model gets worse."""
        return max(rates.FEWEST_STEPS * self._step_rows, _VISITS_A_CLASS * self.profile.units)

    def most_epochs(self, rows: int) -> int:
        return rates.automatic_epochs(self.network, rows, self._step_rows)

    def parameters(self) -> list[Tensor]:
        return [parameter.detach() for parameter in self.network.parameters()]

    def kept(self) -> list[Tensor]:
        """New tensors."""
        return [tensor.clone() for tensor in self._average or self.parameters()]

    def start_from(self, parameters: Sequence[Tensor], rows_behind: int = 0) -> None:
        """In the average, these weights count as much as `rows_behind` rows."""
        set_parameters(self.network, parameters)
        for momentum in self._current_momenta():
            momentum.zero_()
        self._average = [t.clone() for t in self.parameters() if self.keep == "average"]
        self._steps = rows_behind // self._step_rows

    def start_afresh(self) -> None:
        """In place of the layer's random weights."""
        prepare_for_sgd(self.network, self.profile.prior if self.profile.is_multi_label else None)

    def new_optimizer(self) -> torch.optim.SGD:
        """Make the optimizer for the weights as they are now placed, with the momentum so far."""
        parameters, settings = list(self.network.parameters()), self.settings
        momenta = self._current_momenta() or [torch.zeros_like(tensor) for tensor in parameters]
        # Fused is quicker, and needs no wait for the GPU in mixed precision. Lightning's own
        # clipping, which it offers only for one step a batch, refuses it.
        fused = parameters[0].device.type in ("cpu", "cuda") and settings.batch_size is not None
        self.optimizer = torch.optim.SGD(
            parameters,
            lr=self.lr,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            fused=fused or None,
        )
        # Fused SGD would leave its own buffers uninitialised if a gradient scaler skips step one.
        for parameter, momentum in zip(parameters, momenta, strict=True):
            self.optimizer.state[parameter]["momentum_buffer"] = momentum.to(parameter, copy=True)
        return self.optimizer

    def pace(self, epochs: float) -> None:
        """The rate does not depend on the epochs so far."""

    def place_in_cycle(self, start: float, end: float, count: int) -> None:
        self._progress, self._progress_per_row = start, (end - start) / max(1, count)

    def learn(self, batch: Batch, descend: Descend | None = None) -> tuple[Tensor, int]:
        """Returns the rows' summed loss, which stays on its device, and their number."""
        total, count = self.profile.like.new_zeros(()), 0
        parameters = list(self.network.parameters())
        with torch.enable_grad(), self.threads():
            for step in self.steps(batch, self.settings.batch_size or self._longest_batch):
                loss = self.loss(step)
                goes_on = (descend or self._descend)(loss)
                total.add_(loss.detach(), alpha=step.z.shape[0])
                count += step.z.shape[0]
                self.after_step()
                for parameter in parameters:
                    parameter.grad = None  # `zero_grad` would cost a tenth of a small step.
                if not goes_on:
                    break
        return total, count

    def steps(self, batch: Batch, size: int) -> Iterator[Step]:
        """The batch cut into even steps of at most `size` rows."""
        count, like = len(batch), self.profile.like
        self._longest_batch = max(self._longest_batch, size)
        self._sizes = self._step_sizes()
        steps = math.ceil(count / size)
        row_bytes = rows.row_bytes(batch.x, like.device) + 4 * self.profile.units
        for some in rows.slabs(
            steps, size * row_bytes, _SLAB_BYTES if like.is_cpu else rows.SLAB_BYTES
        ):
            ends = [count * step // steps for step in range(some.start, some.stop + 1)]
            z, signs, weights = self._prepared(batch, slice(ends[0], ends[-1]))
            sizes = [later - earlier for earlier, later in pairwise(ends)]
            weight_parts = [None] * len(sizes) if weights is None else weights.split(sizes)
            yield from map(Step, rows.split(z, sizes), signs.split(sizes), weight_parts)

    def loss(self, step: Step) -> Tensor:
        """It also sets the rate for this step."""
        group = (self.optimizer or self.new_optimizer()).param_groups[0]
        if self.settings.schedule == "one_cycle":
            group["lr"] = rates.one_cycle(self._sizes.lr, self._progress)
        elif self.settings.lr is None:  # Else a user's scheduler may set it.
            group["lr"] = self._sizes.lr
        self._progress += self._progress_per_row * step.z.shape[0]
        outputs = self.network(step.z).to(step.signs.dtype)
        if step.weights is None:  # The mean of `row_errors`, with fewer nodes for autograd.
            return nn.functional.mse_loss(outputs, step.signs) * step.signs.shape[1]
        return (row_errors(outputs, step.signs) * step.weights).mean()

    def clip_gradients(self) -> None:
        limit = self.settings.max_grad_norm
        limit = self._sizes.gradient_limit if isinstance(limit, str) else limit
        if limit is not None and self.optimizer is not None:
            nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], limit)

    def after_step(self) -> None:
        torch.clear_autocast_cache()  # It would go on using the weights from before the step.
        if self.keep != "average" or self.optimizer is None:
            return
        self._steps += 1
        self._average = self._average or [tensor.clone() for tensor in self.parameters()]
        share = min(1.0, _RECENCY / self._steps)
        for mean, latest in zip(
            self._average, self.optimizer.param_groups[0]["params"], strict=True
        ):
            mean.lerp_(latest.detach(), share)

    def end_epoch(self, loss: float, rows: int) -> float:
        if not math.isfinite(loss + sum(float(tensor.sum()) for tensor in self.parameters())):
            raise ValueError("the weights overflowed: lower lr, or scale the features down")
        return loss / rows

    def threads(self) -> AbstractContextManager[None]:
        """Small steps gain nothing from threads, and on a busy computer lose fifty-fold by them."""
        size = self.settings.batch_size
        products = sum(tensor.numel() for tensor in self.network.parameters()) * (size or 0)
        return torch_limited_to(products // _PRODUCTS_PER_THREAD if size else None)

    def can_load(self, state: dict[str, Any]) -> bool:
        return "parameters.0" in state

    def state_dict(self) -> dict[str, Any]:
        state = {"longest_batch": self._longest_batch, "steps": self._steps}
        state |= prefixed("average", dict(enumerate(self._average)))
        state |= prefixed("parameters", dict(enumerate(self.parameters())))
        return state | prefixed("momenta", dict(enumerate(self._current_momenta())))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters = list(under("parameters", state).values())
        set_parameters(self.network.to(parameters[0]), parameters)
        self.optimizer, self._momenta = None, list(under("momenta", state).values())
        self._average = list(under("average", state).values()) * (self.keep == "average")
        self._longest_batch, self._steps = state["longest_batch"], state["steps"]

    def _step_sizes(self) -> rates.StepSizes:
        network, profile = self.network, self.profile
        if given := self.settings.lr:
            is_mlp = isinstance(network, MultiLayerPerceptron)
            return rates.StepSizes(given, rates.MLP_GRADIENT_LIMIT if is_mlp else None)
        spread = profile.weight_spread
        return rates.automatic_steps(network, profile.row_length, self._step_rows, spread)

    @property
    def _step_rows(self) -> int:
        return (self.settings.batch_size or self._longest_batch) * self.ranks

    def _descend(self, loss: Tensor) -> bool:
        assert self.optimizer is not None
        loss.backward()
        self.clip_gradients()
        self.optimizer.step()
        return True

    def _prepared(self, batch: Batch, places: slice) -> Step:
        like, standardizer, slab = (
            self.profile.like,
            self.profile.standardizer,
            batch.gathered(places),
        )
        z = slab.x if standardizer is None or batch.is_standardized else standardizer.apply(slab.x)
        z = rows.converted(z, like)
        if not math.isfinite((z.values() if z.is_sparse_csr else z).sum()):
            rows.require_finite(batch.x, among=batch.order)
        weights = None if slab.row_weights is None else rows.converted(slab.row_weights, like)
        if weights is not None and self.settings.lr is None:  # The automatic rate is for weight 1.
            weights = weights / self.profile.mean_weight
        return Step(z, rows.converted(slab.signs(self.profile.units), like), weights)

    def _current_momenta(self) -> list[Tensor]:
        if self.optimizer is None:
            return self._momenta
        states = (self.optimizer.state[tensor] for tensor in self.network.parameters())
        return [state["momentum_buffer"] for state in states if "momentum_buffer" in state]
