"""The train command's run: from settings to a folder of results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only

from perceptron_torch.data.dataset import Dataset, load_dataset
from perceptron_torch.learning.replay import Visit, replay
from perceptron_torch.metrics import Quality
from perceptron_torch.output import files, text
from perceptron_torch.saved.model import FILE_NAME
from perceptron_torch.training import folder
from perceptron_torch.training.callbacks import AtomicCheckpointIO, EpochBar, RunCheckpoint
from perceptron_torch.training.one_model import ModelJob, TrainedModel
from perceptron_torch.training.resuming import EarlierRun, identity_of
from perceptron_torch.training.settings import RunSettings
from perceptron_torch.training.trainers import make_trainer


@dataclass
class RecordedRun:
    folder: Path
    job: ModelJob
    trained: TrainedModel
    quality: dict[str, Quality]  # For each split that has rows.

    @property
    def dataset(self) -> Dataset:
        return self.job.dataset

    def visits(self, only_updates: bool = False, as_raw: bool = False) -> Iterator[Visit]:
        """The rule's training again, a row at a time."""
        job, cpu = self.job, torch.device("cpu")
        (batch,) = job.training_batches(cpu)
        learner, epochs = job.new_rule_learner(cpu), len(self.trained.history)
        return replay(learner, batch, job.orders, epochs, only_updates, as_raw)


def train(
    settings: RunSettings,
    name: str,
    config_for: Callable[[RunSettings, Path], str],
    say: Callable[[str], None],
) -> RecordedRun | None:
    """Returns `None` on all ranks but the first, which alone writes files."""
    if getattr(rank_zero_only, "rank", 0) == 0:  # The other ranks would find the first one's files.
        folder.require_free(settings.output, settings.resume)
    checkpoint = Path(settings.output or "").expanduser() / folder.CHECKPOINT
    earlier = EarlierRun.at(checkpoint) if settings.resume and checkpoint.is_file() else None
    settings = earlier.adapted(settings) if earlier else settings
    settings.model.check()

    version = {"format_version": earlier.version} if earlier else {}
    dataset, saver = load_dataset(settings.data, settings.seed, **version), RunCheckpoint()
    own = {"enable_progress_bar": EpochBar(), "enable_checkpointing": saver}
    callbacks = [
        callback for key, callback in own.items() if settings.trainer.get(key) is not False
    ]
    trainer = make_trainer(
        dataset, settings.model, settings.trainer, callbacks, AtomicCheckpointIO()
    )
    saver.identity = identity_of(settings, dataset, trainer)
    if earlier:
        earlier.require_same(saver.identity, trainer.max_epochs)
    job = ModelJob(dataset, settings.model, trainer, settings.seed)
    _require_replayable(settings, job, is_version_1=bool(earlier and earlier.version == 1))

    home = Path()
    if trainer.is_global_zero:
        home = folder.claim(settings.output, name)
        folder.write_config(home, config_for(settings, home))
        saver.checkpoint, saver.log_file = home / folder.CHECKPOINT, home / "epochs.csv"
        if settings.trainer.get("logger") is True and not settings.trainer.get("default_root_dir"):
            logger_type: Any = type(trainer.logger)  # Lightning's choice, in the run's folder.
            trainer.logger = logger_type(save_dir=home)
        say("\n  ".join(dataset.summary))
        devices = f"{trainer.world_size} × " if trainer.world_size > 1 else ""
        verb = "Resuming" if earlier else "Training"
        say(f"{verb} {settings.model.kind} on {devices}{trainer.strategy.root_device.type}")

    try:
        trained = job.run(checkpoint if earlier else None)
    except (SystemExit, KeyboardInterrupt):  # Lightning turns both signals into an exit.
        if not trainer.is_global_zero:
            raise
        place = text.printable(home)
        raise KeyboardInterrupt(
            f"stopped; to continue, add --output {place} --resume true"
        ) from None
    return _record(home, job, trained) if trainer.is_global_zero else None


def _require_replayable(settings: RunSettings, job: ModelJob, is_version_1: bool) -> None:
    is_plain = job.trainer.world_size == 1 and job.dataset.train.pending is None
    if settings.trace and not (
        settings.model.kind == "perceptron" and is_plain and not is_version_1
    ):
        raise ValueError("trace needs a new run of the rule, on one device and rows in memory")


def _record(home: Path, job: ModelJob, trained: TrainedModel) -> RecordedRun:
    dataset, labels = job.dataset, job.classes.values
    trained.model.save(home / FILE_NAME)
    files.write_records(home / "epochs.csv", trained.history)
    quality: dict[str, Quality] = {}
    metrics: dict[str, Any] = {}
    for name, split in dataset.splits.items():
        if len(split):
            quality[name], predicted = trained.judge(split)
        for figure in quality["train"].figures():
            metrics[f"{name}_{figure}"] = getattr(quality.get(name), figure, None)
        if len(split) and name == "test":
            table = zip(*(t.tolist() for t in (split.source_rows, split.y, predicted)), strict=True)
            lines = ((row, labels[true], labels[guess]) for row, true, guess in table)
            files.write_csv(home / "test_predictions.csv", [("row", "label", "prediction"), *lines])
    metrics |= {
        "epochs": len(trained.history),
        "stop_reason": trained.stop_reason,
        "converged": trained.stop_reason == "converged",
        "train_seconds": trained.seconds,
        "lr": trained.lr,
        "device": trained.device.type,
        "features": dataset.preprocessing.features,
        "classes": trained.model.classes,
        "rows": {name: len(split) for name, split in dataset.splits.items()},
    }
    files.write_json(home / "metrics.json", metrics)
    return RecordedRun(home, job, trained, quality)
