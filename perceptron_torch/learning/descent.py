"""The learner for gradient descent on the squared error, by autograd."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from perceptron_torch.functional import bipolar_sigmoid, row_errors
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Standardizer
from perceptron_torch.kernels.threads import torch_limited_to
from perceptron_torch.layers import Layer, MultiLayerPerceptron
from perceptron_torch.learning import rates
from perceptron_torch.learning.learner import Learner
from perceptron_torch.learning.orders import Orders
from perceptron_torch.learning.profile import Profile, empty_like_weights
from perceptron_torch.learning.settings import SGDSettings
from perceptron_torch.learning.starts import prepare_for_sgd, set_parameters
from perceptron_torch.learning.states import prefixed, under

_PRODUCTS_PER_THREAD = 1_000_000  # In a step's forward pass.
_SLAB_BYTES = 2 << 20  # Standardised rows are made a slab at a time, which stays in the cache.


class SGDLearner(Learner):
    """Trains `network`, a copy of `layer`.

    Where it standardises, it goes on from the layer's weights only if they have been trained:
    random weights suit standardised rows, not raw ones.
    """

    measure_name = "loss"
    settings: SGDSettings

    def __init__(self, layer: Layer, settings: SGDSettings) -> None:
        if settings.keep == "average":
            raise ValueError("keep='average' is for the rule; SGD keeps 'last' or 'best'")
        self.network, self._scorer = copy.deepcopy(layer), copy.deepcopy(layer)
        self.network.requires_grad_(True)
        parameters, standardizes = self.parameters(), settings.standardize
        standardizes = settings.lr is None if standardizes == "auto" else bool(standardizes)
        profile = Profile(
            units=layer.out_features,
            like=empty_like_weights(parameters[0]),
            standardizes=standardizes,
            measures_rows=standardizes or settings.lr is None,
            centres=parameters[-1].dim() == 1,
        )
        super().__init__(settings, profile)
        self.optimizer: torch.optim.SGD | None = None
        self.fixed_lr: float | None = None  # In place of the automatic rate.
        self._longest_batch = 1
        self._gradient_limit: float | None = None
        self._momenta: list[Tensor] = []  # Kept here while there is no optimizer.
        self._is_start_given = False
        self._progress = self._progress_per_row = 0.0

    @property
    def keep(self) -> str:
        return self.settings.keep or "last"

    @property
    def lr(self) -> float:
        """The highest rate of the schedule."""
        return self._step_sizes().lr

    def parameters(self) -> list[Tensor]:
        return list(self.network.parameters())

    def start_from(self, parameters: Sequence[Tensor]) -> None:
        standardizer = self.profile.standardizer
        set_parameters(
            self.network, standardizer.from_raw(parameters) if standardizer else parameters
        )
        self._is_start_given, self.pocket, self.pocket_errors = True, None, math.inf
        self.optimizer, self._momenta = None, []

    def new_optimizer(self) -> torch.optim.SGD:
        """Make the optimizer for the weights as they are now placed, with the momentum so far."""
        parameters, settings = self.parameters(), self.settings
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

    def place_in_cycle(self, start: float, end: float, count: int) -> None:
        """The next `count` rows take the run from `start` to `end`, as shares of the whole."""
        self._progress, self._progress_per_row = start, (end - start) / max(1, count)

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        """Each step's loss. The caller takes the step before it asks for the next."""
        optimizer, size = self.optimizer or self.new_optimizer(), self.settings.batch_size
        self._longest_batch = max(self._longest_batch, len(batch))
        for part in self._parts(batch, size or max(1, len(batch))):
            lr, self._gradient_limit = self._step_sizes()
            is_cycling = self.settings.schedule == "one_cycle"
            group = optimizer.param_groups[0]
            # Summed where the losses are, so that no step waits for a GPU.
            total = self._epoch_measure = self.profile.like.new_zeros(()) + self._epoch_measure
            for z, signs, weights in self._steps(part, size or len(part)):
                if is_cycling or self.settings.lr is None:  # Else a user's scheduler may set it.
                    group["lr"] = rates.one_cycle(lr, self._progress) if is_cycling else lr
                self._progress += self._progress_per_row * z.shape[0]
                loss = self._loss(z, signs, weights)
                total.add_(loss.detach(), alpha=z.shape[0])
                self._epoch_rows += z.shape[0]
                yield loss

    def learn(self, batch: Batch, take_step: Callable[[Tensor], bool] | None = None) -> None:
        """`take_step` does the backward pass and the step, and says whether to go on."""
        parameters = self.parameters()
        with torch.enable_grad(), self.threads():
            for loss in self.losses(batch):
                goes_on = (take_step or self._take_step)(loss)
                for parameter in parameters:
                    parameter.grad = None  # `zero_grad` would cost a tenth of a small step.
                if not goes_on:
                    break

    def clip_gradients(self) -> None:
        limit = self.settings.max_grad_norm
        limit = self._gradient_limit if isinstance(limit, str) else limit
        if limit is not None and self.optimizer is not None:
            nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], limit)

    def state_dict(self) -> dict[str, Any]:
        parameters = [tensor.detach() for tensor in self.parameters()]
        state = prefixed("parameters", dict(enumerate(parameters)))
        state |= {"fixed_lr": self.fixed_lr, "longest_batch": self._longest_batch}
        state |= prefixed("momenta", dict(enumerate(self._current_momenta())))
        return state | super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters = list(under("parameters", state).values())
        for layer in self.network, self._scorer:
            layer.to(parameters[0].device, parameters[0].dtype)
        set_parameters(self.network, parameters)
        self.optimizer, self._momenta = None, list(under("momenta", state).values())
        self.fixed_lr, self._longest_batch = state["fixed_lr"], state["longest_batch"]
        super().load_state_dict(state)

    def is_same_kind(self, state: dict[str, Any]) -> bool:
        return "parameters.0" in state

    def _step_sizes(self) -> rates.StepSizes:
        network, profile = self.network, self.profile
        if given := self.settings.lr or self.fixed_lr:
            is_mlp = isinstance(network, MultiLayerPerceptron)
            return rates.StepSizes(given, rates.MLP_GRADIENT_LIMIT if is_mlp else None)
        length = profile.lengths.typical if profile.lengths else network.in_features
        step_rows = (self.settings.batch_size or self._longest_batch) * self.ranks.count
        return rates.automatic_steps(network, length, step_rows, profile.weight_spread)

    def _take_step(self, loss: Tensor) -> bool:
        assert self.optimizer is not None
        loss.backward()
        self.clip_gradients()
        self.optimizer.step()
        return True

    def _steps(self, batch: Batch, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Each step's standardised rows, ±1 targets and row weights. Steps are of even size."""
        like, standardizer = self.profile.like, self.profile.standardizer
        count, steps = len(batch), math.ceil(len(batch) / size)
        row_bytes = rows.row_bytes(batch.x) + 4 * self.profile.units
        if standardizer is not None and not standardizer.keeps_zeros:
            row_bytes += 4 * batch.x.shape[1] * batch.x.is_sparse_csr
        budget = _SLAB_BYTES if like.is_cpu else rows.SLAB_BYTES
        for some in rows.slabs(steps, size * row_bytes, budget):
            ends = [count * step // steps for step in range(some.start, some.stop + 1)]
            slab = batch.gathered(slice(ends[0], ends[-1]))
            z, weights = self._prepared(slab, batch)
            signs = slab.signs(self.profile.units).to(like.device).to(like.dtype)
            sizes = [later - earlier for earlier, later in pairwise(ends)]
            weight_parts = [None] * len(sizes) if weights is None else weights.split(sizes)
            yield from zip(rows.split(z, sizes), signs.split(sizes), weight_parts, strict=True)

    def _prepared(self, slab: Batch, whole: Batch) -> tuple[Tensor, Tensor | None]:
        like, standardizer = self.profile.like, self.profile.standardizer
        z = rows.send(slab.x.to(like.dtype) if slab.x.element_size() == 8 else slab.x, like.device)
        weights = None if slab.row_weights is None else slab.row_weights.to(like.dtype).to(z.device)
        if weights is not None and self.settings.lr is None:  # The automatic rate is for weight 1.
            weights = weights / self.profile.mean_row_weight
        z = standardizer.apply(z) if standardizer else z.to(like.dtype)
        longest = float(rows.squared_lengths(z).max())
        if not math.isfinite(longest):
            rows.require_finite(whole.x, among=whole.order)
        if standardizer and longest > standardizer.longest:
            damping = standardizer.damping(z)
            weights = damping if weights is None else weights * damping
        return z, weights

    def _loss(self, z: Tensor, signs: Tensor, weights: Tensor | None) -> Tensor:
        outputs = self.network(z).to(signs.dtype)
        if weights is None:  # The mean of `row_errors`, with fewer nodes for autograd to visit.
            return nn.functional.mse_loss(outputs, signs) * signs.shape[1]
        return (row_errors(outputs, signs) * weights).mean()

    def _run_epochs(self, batch: Batch, orders: Orders, done: int, limit: int) -> list[float]:
        self.place_in_cycle(done / limit, (done + 1) / limit, len(batch))
        return super()._run_epochs(batch, orders, done, limit)

    def _judge_epoch(self, measure: float, count: int) -> float:
        is_finite = torch.stack([tensor.isfinite().all() for tensor in self.parameters()]).all()
        if not (math.isfinite(measure) and is_finite):
            raise ValueError("the weights overflowed: lower lr, or scale the features down")
        must_finish = self.settings.schedule == "one_cycle" and self.settings.patience == "auto"
        loss = measure / max(1, count)
        self.stopping.record(loss, None if must_finish else self._patience(count))
        return loss

    @torch.no_grad()
    def _scores(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        like, standardizer = self.profile.like, self.profile.standardizer
        set_parameters(self._scorer, parameters)
        x = (x.to(like.dtype) if x.element_size() == 8 else x).to(like.device)
        with torch.autocast(like.device.type, enabled=False):
            return self._scorer.scores(standardizer.apply(x) if standardizer else x)

    def _adapt(self, earlier: Standardizer | None, sample: Batch) -> None:
        """Choose the start, once the rows' units are known."""
        standardizer = self.profile.standardizer
        if earlier is not None or standardizer is None:
            return
        given = standardizer.from_raw([tensor.detach() for tensor in self.parameters()])
        if self._is_start_given or self._has_learned(given, sample):
            set_parameters(self.network, given)
        else:
            prepare_for_sgd(self.network)

    def _has_learned(self, parameters: Sequence[Tensor], sample: Batch) -> bool:
        """Whether they fit the rows clearly better than any constant output does."""
        outputs = bipolar_sigmoid(self._scores(sample.x, parameters))
        signs = sample.signs(self.profile.units).to(outputs)
        errors = [row_errors(guess, signs).mean() for guess in (outputs, signs.mean(dim=0))]
        own, constant = self.ranks.sum(torch.stack(errors).cpu())
        return bool(own < 0.8 * constant)

    def _current_momenta(self) -> list[Tensor]:
        if self.optimizer is None:
            return self._momenta
        momenta = (self.optimizer.state[t].get("momentum_buffer") for t in self.parameters())
        return [momentum for momentum in momenta if momentum is not None]

    def threads(self) -> AbstractContextManager[None]:
        """Small steps gain nothing from threads, and on a busy computer lose fifty-fold by them."""
        size = self.settings.batch_size
        products = sum(tensor.numel() for tensor in self.parameters()) * (size or 0)
        return torch_limited_to(products // _PRODUCTS_PER_THREAD if size else None)
