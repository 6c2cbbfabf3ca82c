"""The half of `PerceptronModule` that reads batches, and judges and records the kept weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import torch
from lightning import LightningModule
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from perceptron_torch import functional
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.inputs.loaded import Loaded, main_output
from perceptron_torch.kernels.mixing import Ranks
from perceptron_torch.layers import Layer
from perceptron_torch.learning.judge import sample_of
from perceptron_torch.metrics import Quality, Tally
from perceptron_torch.scoring import layer_scores

_SCORE_BYTES = 8 << 20


@dataclass
class LabelStyle:
    """How the training labels were written, so that predictions can be compared with them."""

    negative: int | bool | None = None  # -1, 0 or False, once a row has shown it.
    is_multi_label: bool = False

    def notice(self, given: Tensor, checked: Batch) -> None:
        if not checked.has_signs or self.negative is not None:
            return
        self.is_multi_label = checked.targets.shape[1] > 1
        if given.dtype == torch.bool:
            self.negative = False
        elif (given == 0).any():
            self.negative = 0
        elif (given == -1).any():
            self.negative = -1

    def written(self, is_positive: Tensor) -> Tensor:
        if isinstance(self.negative, bool):
            return is_positive
        return torch.where(is_positive, 1, -1 if self.negative is None else self.negative)


class EvaluatingModule(LightningModule):
    """Validation, test and prediction with `layer`."""

    layer: Layer
    logs_loss: bool

    def __init__(self, encoder: nn.Module | None) -> None:
        super().__init__()
        self.encoder = encoder if encoder is None else encoder.eval()
        self.history: list[dict[str, float]] = []
        self.quality: dict[str, Quality] = {}
        self.label_style = LabelStyle()
        self._tallies: dict[int, Tally] = {}

    def forward(self, x: Any) -> Tensor:
        return self.layer(self._features(Loaded(x)))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.encoder is not None:  # Frozen: no dropout, and no change to its batch statistics.
            self.encoder.eval()
        return self

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._judge("val", self.checked(batch), dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._judge("test", self.checked(batch), dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Labels as they were written in training: ±1, 0/1, bool or class indices."""
        scores, style = self._scores(self._features(Loaded.of(batch))), self.label_style
        if style.is_multi_label:
            return style.written(scores > 0)
        return style.written(scores[..., 0] > 0) if scores.shape[-1] == 1 else scores.argmax(dim=-1)

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def get_extra_state(self) -> dict[str, Any]:
        """Forked and spawned ranks hand only the state dict back to their parent."""
        return {"history": self.history, **vars(self.label_style)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.history = list(state["history"])
        self.label_style = LabelStyle(**{k: v for k, v in state.items() if k != "history"})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state_dict.setdefault(f"{prefix}_extra_state", self.get_extra_state())  # Weights alone do.
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _features(self, loaded: Loaded) -> Any:
        if self.encoder is None:
            return loaded.rows()
        with torch.no_grad():
            return main_output(loaded.through(self.encoder))

    def checked(self, batch: Any, is_training: bool = False) -> Batch:
        loaded, layer = Loaded.of(batch), self.layer
        targets = rows.as_rows(loaded.required_targets())
        checked = Batch.checked(
            self._features(loaded),
            targets,
            loaded.row_weights,
            features=layer.in_features,
            units=layer.out_features,
        )
        if is_training:
            self.label_style.notice(targets, checked)
        return checked

    def _read(self, loader: Any, limit: float) -> Iterator[Batch]:
        """A loader's batches outside Lightning's loop, with no trace on the random numbers."""
        with torch.random.fork_rng(devices=[]):
            try:
                for batch in islice(loader, None if math.isinf(limit) else int(limit)):
                    batch = self.on_before_batch_transfer(batch, 0)
                    batch = self.transfer_batch_to_device(batch, self.device, 0)
                    yield self.checked(self.on_after_batch_transfer(batch, 0))
            finally:
                if getattr(loader, "persistent_workers", False):
                    iter(loader)  # Rewinds the one iterator that it shares with Lightning.

    def _validation_sample(self, ranks: Ranks) -> Batch | None:
        """Some rows from all over the first validation loader."""
        trainer = self.trainer
        if not (trainer.enable_validation and trainer.num_val_batches):
            return None
        loader = CombinedLoader(trainer.val_dataloaders, "sequential").flattened[0]
        if not can_be_read_again(loader):
            return None
        return sample_of(self._read(loader, trainer.num_val_batches[0]), ranks)

    def _scores(self, given: Any) -> Tensor:
        """(..., features) to (..., units)."""
        x, leading = rows.as_matrix(given, self.layer.in_features)
        return layer_scores(self.layer, x).view(*leading, -1)

    def _judge(self, stage: str, batch: Batch, loader: int) -> None:
        units, loss = self.layer.out_features, 0.0
        is_multi_label = batch.classes() is None
        if loader not in self._tallies:
            self._tallies[loader] = Tally(
                max(2, units),
                is_multi_label,
                is_brief=True,
                across_ranks=self.trainer.world_size > 1,
            )
        for slab in batch.slabs(units, _SCORE_BYTES):
            scores = self._scores(slab.x)
            slab = replace(slab, x=scores).to(scores.device)
            if self.logs_loss:
                outputs = functional.bipolar_sigmoid(scores)
                loss += float(functional.row_errors(outputs, slab.signs(units)).sum())
            true = slab.targets.squeeze(1) > 0 if slab.has_signs else slab.targets
            self._tallies[loader].update(scores, true)
        if self.logs_loss:  # Logged here, Lightning averages it for each loader apart.
            mean = loss / max(1, len(batch))
            self.log(f"{stage}_loss", mean, batch_size=len(batch), sync_dist=True)

    def _report(self, stage: str) -> None:
        tallies, self._tallies = self._tallies, {}
        for loader, tally in sorted(tallies.items()):
            quality = tally.compute()
            suffix = f"/dataloader_idx_{loader}" if len(tallies) > 1 else ""
            self.quality[stage + suffix] = quality
            if loader == 0:
                self.quality[stage] = quality
            for name in "accuracy", "macro_f1", "micro_f1":
                if (value := getattr(quality, name)) is not None:
                    key, is_main = f"{stage}_{name}{suffix}", name == "accuracy"
                    self.log(key, value, prog_bar=is_main, sync_dist=True, add_dataloader_idx=False)


def can_be_read_again(loader: Any) -> bool:
    if isinstance(loader, DataLoader):
        return not isinstance(loader.dataset, IterableDataset)
    return hasattr(loader, "__len__") and not isinstance(loader, Iterator | IterableDataset)
