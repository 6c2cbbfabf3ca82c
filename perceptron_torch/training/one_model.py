"""Training one model on one dataset, in memory: the code that `train` and `compare` share."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor

from perceptron_torch.data.dataset import Dataset
from perceptron_torch.data.splitting import Split
from perceptron_torch.functional import class_indices
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Rule, Weights
from perceptron_torch.layers import Layer, Perceptron
from perceptron_torch.learning.calibration import Evidence
from perceptron_torch.learning.orders import Orders
from perceptron_torch.learning.rule import RuleLearner
from perceptron_torch.learning.settings import LearnerSettings, RuleSettings
from perceptron_torch.learning.starts import new_layer, set_parameters
from perceptron_torch.learning.survey import take_survey
from perceptron_torch.metrics import Quality, Tally
from perceptron_torch.output import text
from perceptron_torch.saved.model import Model
from perceptron_torch.training.batches import Batches, Cutting, SplitData
from perceptron_torch.training.module import PerceptronModule
from perceptron_torch.training.settings import ModelSettings

_STEPS_PER_BATCH = 256  # Enough to hide Lightning's cost, few enough to answer a signal soon.
_WARM_UP_ROWS = 256


@dataclass
class TrainedModel:
    model: Model
    history: list[dict[str, float]]
    stop_reason: str
    lr: float | None
    device: torch.device

    @property
    def seconds(self) -> float:
        """Spent in training, without validation and checkpoints."""
        return self.history[-1]["seconds"]

    def judge(self, split: Split) -> tuple[Quality, Tensor]:
        """The quality on a split, and each row's prediction in the form of `split.y`."""
        model, predicted, done = self.model, torch.empty_like(split.y), 0
        tally = Tally(len(model.classes), model.preprocessing.is_multi_label)
        for scores in model.score_slabs(split.slabs(model.layer.out_features), self.device):
            part = slice(done, done := done + len(scores))
            tally.update(scores, split.y[part], model.temperature)
            predicted[part] = scores > 0 if tally.is_multi_label else class_indices(scores)
        return tally.compute(), predicted


class ModelJob:
    """One model to train. Making the job checks its settings, before anything is written."""

    def __init__(
        self, dataset: Dataset, settings: ModelSettings, trainer: Trainer, seed: int
    ) -> None:
        settings.check()
        self.dataset, self.settings, self.trainer, self.seed = dataset, settings, trainer, seed
        self.orders = Orders(seed if settings.shuffle else None)
        self.device, self.classes = trainer.strategy.root_device, dataset.preprocessing.classes
        if len(dataset.train) < trainer.world_size:
            raise ValueError(
                f"{len(dataset.train)} training rows cannot be shared among "
                f"{trainer.world_size} devices"
            )
        if settings.kind != "class_means":
            self.learner_settings, self.cutting = self._plan()
            self.module = PerceptronModule(self._new_layer(), **vars(self.learner_settings))
            self.module.starts_from_layer = settings.initial_weights is not None

    def run(self, checkpoint: Path | None = None) -> TrainedModel:
        """Train afresh, or on from a checkpoint."""
        if self.settings.kind == "class_means":
            return self._class_means()
        if self.settings.kind == "perceptron":
            self._compile_kernels()
        module, data = self.module, SplitData(self.dataset, self.orders, self.cutting)
        try:
            self.trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        finally:
            data.release()
        if not module.history:
            raise ValueError("the trainer's limits left no epoch to run")
        learner = module.learner
        if learner.seen is None:  # The checkpoint was of a finished run, so nothing was trained.
            learner.survey(self.training_batches(torch.device("cpu")))
            learner.finish()
        temperature = learner.calibration().temperature
        model = Model(module.layer.cpu(), self.dataset.preprocessing, temperature)
        return TrainedModel(model, module.history, module.stop_reason, learner.lr, self.device)

    def training_batches(self, device: torch.device) -> Batches:
        return Batches.of(self.dataset.train, len(self.classes.values), device)

    def rule_from_start(self, epochs: int) -> tuple[Weights, Rule, Iterator[Batch]]:
        """What `replay` needs to repeat this job's training by the rule, on the CPU."""
        learner = self.new_rule_learner(torch.device("cpu"))
        (batch,) = map(learner.present, self.training_batches(torch.device("cpu")))
        learner.survey([batch])
        visits = (self.orders.arrange(learner.weighted(batch), epoch) for epoch in range(epochs))
        return learner.weights, learner.rule(), visits

    def new_rule_learner(self, device: torch.device) -> RuleLearner:
        """One like the module's, as it is before training."""
        settings = RuleSettings.taken_from(self.learner_settings)
        return RuleLearner.from_layer(self._new_layer().to(device), settings)

    def _plan(self) -> tuple[LearnerSettings, Cutting]:
        trainer, ranks = self.trainer, self.trainer.world_size
        settings = LearnerSettings.taken_from(self.settings)
        settings = replace(settings, class_weight=self._class_weight())
        if self.settings.kind == "perceptron":
            return settings, Cutting(None if ranks == 1 else self.settings.mix_rows * ranks)
        is_endless = trainer.max_epochs == -1
        settings = settings.for_rows(len(self.dataset.train), is_whole_run=not is_endless)
        size = settings.batch_size or 1
        # These two need automatic optimisation, where a batch is one step.
        if trainer.gradient_clip_val or trainer.accumulate_grad_batches > 1:
            return replace(settings, batch_size=None), Cutting(size, has_equal_shares=True)
        cutting = Cutting(size * _STEPS_PER_BATCH, has_equal_shares=True)
        return replace(settings, batch_size=-(-size // ranks)), cutting

    def _class_weight(self) -> Any:
        """With class indices in place of labels."""
        given, classes = self.settings.class_weight, self.classes
        if not isinstance(given, dict):
            return given
        indices = {classes.key(label): index for index, label in enumerate(classes.values)}
        if strangers := [label for label in given if classes.key(str(label)) not in indices]:
            raise ValueError(
                f"model.class_weight names {text.listed(strangers)}, but the classes are "
                f"{text.listed(classes.values)}"
            )
        return {indices[classes.key(str(label))]: weight for label, weight in given.items()}

    def _new_layer(self) -> Layer:
        settings, features = self.settings, self.dataset.preprocessing.features
        layer = new_layer(settings.kind, features, len(self.classes.values), settings, self.seed)
        if settings.initial_weights is not None:
            given = torch.atleast_2d(torch.tensor(settings.initial_weights, dtype=torch.float32))
            if given.shape != (layer.out_features, features + 1) or not given.isfinite().all():
                raise ValueError(
                    f"model.initial_weights needs {features} weights and then the bias, for each "
                    f"of {layer.out_features} unit(s)"
                )
            set_parameters(layer, [given[:, :-1], given[:, -1]])
        return layer

    def _compile_kernels(self) -> None:
        """Train throwaway weights on a few rows, so that no epoch's time includes compiling."""
        train, learner = self.dataset.train, self.new_rule_learner(self.device)
        learner.settings = replace(learner.settings, class_weight=None)
        few = Orders(0).numbers(min(len(train), _WARM_UP_ROWS), epoch=0)
        units, features = learner.weights.weight.shape
        batch = Batch.checked(train.take(few), train.y[few], features=features, units=units)
        learner.fit(batch, 1, self.orders)

    def _class_means(self) -> TrainedModel:
        began, classes = time.perf_counter(), len(self.classes.values)
        batches, sums = self.training_batches(self.device), torch.zeros((), device=self.device)
        for batch in batches:
            labels = batch.classes()
            assert labels is not None
            sums = sums + rows.class_sums(
                batch.x.to(self.device), labels.to(self.device).long(), classes
            )
        layer = Perceptron.from_means(sums.cpu() / torch.bincount(self.dataset.train.y)[:, None])
        history = [{"epoch": 1, "seconds": time.perf_counter() - began}]
        sample = take_survey(batches).sample.to(torch.device("cpu"))
        temperature = Evidence.of(layer.scores(sample.x).detach(), sample).temperature
        model = Model(layer, self.dataset.preprocessing, temperature)
        return TrainedModel(model, history, "closed_form", None, self.device)
