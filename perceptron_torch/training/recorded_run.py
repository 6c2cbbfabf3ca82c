"""The train command's run: from settings to a folder of results."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from perceptron_torch.data.dataset import Dataset, Source, load_dataset
from perceptron_torch.earlier_formats.rows import EarlierSource
from perceptron_torch.metrics import Quality
from perceptron_torch.output import files, text
from perceptron_torch.saved.model import FILE_NAME
from perceptron_torch.training import folder
from perceptron_torch.training.callbacks import AtomicCheckpointIO, EpochBar, RunCheckpoint
from perceptron_torch.training.checkpoints import CHECKPOINT_VERSION
from perceptron_torch.training.one_model import ModelJob, TrainedModel
from perceptron_torch.training.resuming import EarlierRun, identity_of
from perceptron_torch.training.settings import RunSettings
from perceptron_torch.training.trainers import choose_device, make_trainer


@dataclass
class RecordedRun:
    folder: Path
    job: ModelJob
    trained: TrainedModel
    quality: dict[str, Quality]  # For each split that has rows.

    @property
    def dataset(self) -> Dataset:
        return self.job.dataset


def train(
    settings: RunSettings,
    name: str,
    config_for: Callable[[RunSettings, Path], str],
    until_done: ExitStack,
) -> RecordedRun | None:
    """Returns `None` on all ranks but the first, which alone writes files.

    No other run can use the folder before `until_done` closes.
    """
    if getattr(rank_zero_only, "rank", 0) == 0:  # The other ranks would find the first one's files.
        folder.require_free(settings.output, settings.resume)
    checkpoint = Path(settings.output or "").expanduser() / folder.CHECKPOINT
    earlier = EarlierRun.at(checkpoint) if settings.resume and checkpoint.is_file() else None
    settings = earlier.adapted(settings) if earlier else settings
    settings.model.check()

    source = EarlierSource if earlier and earlier.first_version < CHECKPOINT_VERSION else Source
    dataset, saver = load_dataset(settings.data, settings.seed, source), RunCheckpoint()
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
        saver.first_version = earlier.first_version
    job = ModelJob(dataset, settings.model, trainer, settings.seed)
    _require_replayable(settings, job, is_old=saver.first_version < CHECKPOINT_VERSION)

    home = Path()
    if trainer.is_global_zero:
        home = until_done.enter_context(folder.claimed(settings.output, name, settings.resume))
        if not earlier and (home / folder.CHECKPOINT).exists():
            raise ValueError(f"another run has used {home} since this one started")
        folder.write_config(home, config_for(settings, home))
        saver.checkpoint, saver.log_file = home / folder.CHECKPOINT, home / "epochs.csv"
        if settings.trainer.get("logger") is True and not settings.trainer.get("default_root_dir"):
            logger_type: Any = type(trainer.logger)  # Lightning's choice, in the run's folder.
            trainer.logger = logger_type(save_dir=home)
        print("\n  ".join(dataset.summary))
        devices = f"{trainer.world_size} × " if trainer.world_size > 1 else ""
        verb = "Resuming" if earlier else "Training"
        device = trainer.strategy.root_device.type
        reason = choose_device(dataset, settings.model, settings.trainer).reason
        print(f"{verb} {settings.model.kind} on {devices}{device}, {reason}", flush=True)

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


def _require_replayable(settings: RunSettings, job: ModelJob, is_old: bool) -> None:
    is_plain = job.trainer.world_size == 1 and job.dataset.train.pending is None
    if settings.trace and not (settings.model.kind == "perceptron" and is_plain and not is_old):
        raise ValueError("trace needs a new run of the rule, on one device and rows in memory")


def _record(home: Path, job: ModelJob, trained: TrainedModel) -> RecordedRun:
    dataset = job.dataset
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
            labels = map(dataset.preprocessing.spelled, (split.y, predicted))
            lines = zip(split.source_rows.tolist(), *labels, strict=True)
            files.write_csv(home / "test_predictions.csv", [("row", "label", "prediction"), *lines])
    if not len(dataset.validation):
        metrics["validation_accuracy"] = trained.held_out_accuracy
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
