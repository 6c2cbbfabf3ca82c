"""Training one model on one dataset, in memory: the code that `train` and `compare` share."""

import copy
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
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Rule, Weights
from perceptron_torch.layers import Perceptron, is_untrained
from perceptron_torch.learning.calibration import Scored
from perceptron_torch.learning.folds import Rows
from perceptron_torch.learning.orders import FILE_ORDER, Orders
from perceptron_torch.learning.rule import RuleMethod
from perceptron_torch.learning.settings import (
    LearnerSettings,
    SGDSettings,
    class_weight_by_index,
    for_rows,
    taken_from,
)
from perceptron_torch.learning.starts import new_layer, set_parameters
from perceptron_torch.metrics import Quality, Tally
from perceptron_torch.saved.model import Model
from perceptron_torch.scoring import layer_scores
from perceptron_torch.training.batches import batch_count, rows_of
from perceptron_torch.training.module import PerceptronModule
from perceptron_torch.training.settings import ModelSettings
from perceptron_torch.training.trainers import EpochBar, RunCheckpoint

_STEPS_PER_BATCH = 256  # Enough to hide Lightning's cost, few enough to answer a signal soon.
_WARM_UP_ROWS = 256


@dataclass
class TrainedModel:
    model: Model
    history: list[dict[str, float]]
    stop_reason: str
    lr: float | None
    device: torch.device
    held_out_accuracy: float | None = None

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
            predicted[part] = model.decide(scores)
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
        self.units = dataset.preprocessing.units
        if settings.kind != "class_means":
            self.learner_settings, self.rows_in_batch = self._plan()
            self.module = self._new_module()
        elif dataset.preprocessing.is_multi_label:
            raise ValueError("class_means needs one class for each row, not several labels")

    def run(self, checkpoint: Path | None = None) -> TrainedModel:
        """Train afresh, or on from a checkpoint."""
        if self.settings.kind == "class_means":
            return self._class_means()
        self._compile_kernels()
        module, trainer = self.module, self.trainer
        module.job = self
        try:
            trainer.fit(module, ckpt_path=checkpoint, weights_only=True)
        finally:
            # Lightning's objects refer to each other, and so would keep the rows for long.
            module.job = module.validation_rows = module.visits = None
        if not module.history:
            raise ValueError("the trainer's limits left no epoch to run")
        run = module.run
        model = Model(module.layer.cpu(), self.dataset.preprocessing, run.temperature())
        lr, accuracy = run.learner.method.lr, run.held_out_accuracy
        return TrainedModel(model, module.history, module.stop_reason, lr, self.device, accuracy)

    def rule_from_start(self, epochs: int) -> tuple[Weights, Rule, Iterator[Batch]]:
        """What `replay` needs to repeat this job's epochs on the CPU."""
        run = self._new_module().run
        run.begin(self.training_rows(torch.device("cpu")))
        fold, method = run.fold, run.learner.method
        assert fold is not None and isinstance(method, RuleMethod)

        def visits() -> Iterator[Batch]:
            for _ in range(epochs):
                yield from map(run.learner.profile.weighted, fold.rows.read(fold.visits()))
                fold.train(1)  # It shows which rows the next epoch skips.

        return copy.deepcopy(method.weights), method.rule(), visits()

    def training_rows(self, device: torch.device) -> Rows:
        return rows_of(self.dataset.train, self.units, device, self.orders)

    def _plan(self) -> tuple[LearnerSettings, int | None]:
        """The module's settings, and the most rows in one of Lightning's batches."""
        trainer, ranks = self.trainer, self.trainer.world_size
        settings = taken_from(self.settings, LearnerSettings)
        settings = replace(settings, class_weight=self._class_weight())
        if self.settings.kind == "perceptron":
            return settings, None if ranks == 1 else self.settings.mix_rows * ranks
        # These two need automatic optimisation, where a batch is one step.
        has_single_steps = trainer.gradient_clip_val or trainer.accumulate_grad_batches > 1
        sgd = taken_from(settings, SGDSettings)
        sgd = for_rows(sgd, len(self.dataset.train), is_whole_run=trainer.max_epochs != -1)
        size, settings = sgd.batch_size or 1, replace(settings, **vars(sgd))
        if has_single_steps:
            return replace(settings, batch_size=None), size
        return replace(settings, batch_size=-(-size // ranks)), size * _STEPS_PER_BATCH

    def _class_weight(self) -> Any:
        """With class indices in place of labels, which may be spelled as in a file."""
        given, classes = self.settings.class_weight, self.classes
        spelled = {classes.key(label): label for label in classes.values}
        if isinstance(given, dict):
            given = {spelled.get(classes.key(str(label)), label): w for label, w in given.items()}
        return class_weight_by_index(given, {label: at for at, label in enumerate(classes.values)})

    def _new_module(self) -> "_JobModule":
        settings, features = self.settings, self.dataset.preprocessing.features
        layer = new_layer(settings.kind, features, self.units, settings, self.seed)
        if settings.initial_weights is not None:
            given = torch.atleast_2d(torch.tensor(settings.initial_weights, dtype=torch.float32))
            if given.shape != (layer.out_features, features + 1) or not given.isfinite().all():
                raise ValueError(
                    f"model.initial_weights needs {features} weights and then the bias, for each "
                    f"of {layer.out_features} unit(s)"
                )
            set_parameters(layer, [given[:, :-1], given[:, -1]])
        return _JobModule(layer, seed=self.seed, **vars(self.learner_settings))

    def _compile_kernels(self) -> None:
        """Train a few throwaway weights, so that no epoch's time includes compiling."""
        train, units = self.dataset.train, min(2, self.units)
        few = Orders(0).sample(len(train), _WARM_UP_ROWS)
        x, labels = train.take(few), torch.arange(len(few)) % 2
        batch = Batch.checked(x, labels, features=x.shape[1], units=units)
        run = PerceptronModule(Perceptron(x.shape[1], units)).run
        run.fit(Rows(batch, Orders(0)), 1)
        run.learner.learn(batch)

    def _class_means(self) -> TrainedModel:
        began, train = time.perf_counter(), self.training_rows(self.device)
        classes = len(self.classes.values)
        sums, totals = torch.zeros(()), torch.zeros(())
        for batch in train.read():
            batch = batch.gathered() if batch.order is not None else batch
            labels, weights = batch.classes().long(), batch.row_weights  # type: ignore[union-attr]
            sums = sums + rows.class_sums(batch.x, labels, classes, weights).cpu()
            totals = totals + torch.bincount(labels, weights, classes).cpu()
        if not totals.all():
            raise ValueError(f"{self.classes.values[int(totals.argmin())]} has no rows, so no mean")
        layer = Perceptron.from_means(sums / totals[:, None])
        history = [{"epoch": 1, "seconds": time.perf_counter() - began}]
        sample = Batch.joined(list(train.read(Orders(0).sample(len(train), 1024)))).gathered()
        scored = Scored.of(layer_scores(layer, sample.x), sample, torch.zeros(self.units).numpy())
        model = Model(layer, self.dataset.preprocessing, 1 / scored.calibration.factor)
        return TrainedModel(model, history, "closed_form", None, self.device)


class _JobModule(PerceptronModule):
    """Has all of a job's rows at hand, and so holds some out and makes its own batches.

    Its loaders give only each batch's number.
    """

    job: Any
    validation_rows: Any
    visits: Any  # The places of this epoch's batches.

    def on_fit_start(self) -> None:
        super().on_fit_start()
        # Unless somebody watches, steps bypass Lightning's hooks, which add a third to the time.
        trainer: Any = self.trainer
        are_ours = all(isinstance(each, EpochBar | RunCheckpoint) for each in trainer.callbacks)
        is_plain = trainer.world_size == 1 and trainer.precision == "32-true"
        self.is_watched = not (are_ours and is_plain and trainer.max_steps < 0)
        train = self.job.training_rows(self.device)
        with self._outside_epochs():
            self.run.begin(train)

    def train_dataloader(self) -> range:
        return range(batch_count(self._fold.rows, self.job.rows_in_batch, self.trainer.world_size))

    def val_dataloader(self) -> range:
        split = self.job.dataset.validation
        if len(split) == 0:  # `fast_dev_run` asks even then.
            return range(0)
        self.validation_rows = rows_of(split, self.job.units, self.device, FILE_ORDER)
        return range(batch_count(self.validation_rows, None, self.trainer.world_size))

    def checked(self, number: int, is_training: bool = False) -> Batch:
        """This rank's share of that batch."""
        ranks = self.trainer.world_size
        if is_training:
            if number == 0:
                self.visits = self._fold.visits().tensor_split(len(self.train_dataloader()))
            source, places = self._fold.rows, self.visits[number]
            if self.method == "sgd":  # A few rows are repeated, so that all take as many steps.
                places = torch.cat([places, places[: -len(places) % ranks]])
        else:
            source, count = self.validation_rows, batch_count(self.validation_rows, None, ranks)
            places = torch.arange(
                number * len(source) // count, (number + 1) * len(source) // count
            )
        parts = list(source.read(places[self.global_rank :: ranks].contiguous()))
        return Batch.joined(parts) if parts else source.batch.part(slice(0))

    def on_fit_end(self) -> None:
        super().on_fit_end()
        if self.history:  # The held-out rows have joined in.
            self._publish()
            self.history[-1]["seconds"] = self._seconds

    def _is_blank(self) -> bool:
        return is_untrained(self.layer)

    def _begin(self) -> None:
        """That was done in `on_fit_start`, since Lightning asks for the loaders in between."""

    def _training_rows(self) -> Iterator[Batch]:
        return self._fold.rows.read()

    @property
    def _fold(self) -> Any:
        return self.run.fold
