"""A whole training run: from settings to a folder of results."""

import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_only

from perceptron_torch.data.dataset import Dataset, load_dataset
from perceptron_torch.learning.metrics import Quality
from perceptron_torch.output import files, text
from perceptron_torch.saved.model import FILE_NAME
from perceptron_torch.training import fitting, folder
from perceptron_torch.training.callbacks import AtomicCheckpointIO, EpochBar, RunCheckpoint
from perceptron_torch.training.settings import RunSettings


@dataclass
class Run:
    folder: Path
    dataset: Dataset
    fit: fitting.Fit
    quality: dict[str, Quality]  # For each split that has rows.


def train(
    settings: RunSettings, name: str, config_for: Callable[[Path], str], say: Callable[[str], None]
) -> Run | None:
    """Returns `None` on all ranks but the first, which alone writes files."""
    if getattr(rank_zero_only, "rank", 0) == 0:  # The other ranks would find the first one's files.
        folder.require_free(settings.output, settings.resume)
    dataset = load_dataset(settings.data, settings.seed)
    saver = RunCheckpoint({})
    wants = {
        key: settings.trainer.get(f"enable_{key}") is not False
        for key in ("progress_bar", "checkpointing")
    }
    callbacks = [EpochBar()] * wants["progress_bar"] + [saver] * wants["checkpointing"]
    trainer = fitting.make_trainer(
        dataset, settings.model, settings.trainer, callbacks, AtomicCheckpointIO()
    )
    saver.identity = _identity(settings, dataset, trainer)

    checkpoint = Path(settings.output or "").expanduser() / folder.CHECKPOINT
    resumes = settings.resume and checkpoint.is_file()
    if resumes:
        folder.require_same_run(checkpoint, saver.identity, trainer.max_epochs)
    start = fitting.prepare(dataset, settings.model, trainer, settings.seed)
    home = Path()
    if trainer.is_global_zero:
        home = folder.claim(settings.output, name)
        folder.write_config(home, config_for(home))
        saver.checkpoint, saver.log_file = home / folder.CHECKPOINT, home / "epochs.csv"
        say("\n  ".join(dataset.summary))
        devices = f"{trainer.world_size} × " if trainer.world_size > 1 else ""
        verb = "Resuming" if resumes else "Training"
        say(f"{verb} {settings.model.kind} on {devices}{trainer.strategy.root_device.type}")

    try:
        fit = start(checkpoint if resumes else None)
    except (SystemExit, KeyboardInterrupt):  # Lightning turns both signals into an exit.
        if not trainer.is_global_zero:
            raise
        place = text.printable(home)
        raise KeyboardInterrupt(
            f"stopped; to continue, add --output {place} --resume true"
        ) from None
    return _finish(home, dataset, fit) if trainer.is_global_zero else None


def _identity(settings: RunSettings, dataset: Dataset, trainer: Trainer) -> dict[str, Any]:
    """What must not change for a resumed run to be the same run."""
    described = zlib.crc32(repr(dataset.preprocessing.describe()).encode())
    return {
        **{f"model.{key}": value for key, value in asdict(settings.model).items()},
        "seed": settings.seed,
        "the number of devices": trainer.world_size,
        "trainer.precision": trainer.precision,
        "data": [dataset.train.checksum(), described],
    }


def _finish(home: Path, dataset: Dataset, fit: fitting.Fit) -> Run:
    fit.model.save(home / FILE_NAME)
    files.write_records(home / "epochs.csv", fit.history)
    quality, labels = {}, dataset.preprocessing.classes.values
    metrics: dict[str, Any] = {}
    for name, split in dataset.splits.items():
        metrics[f"{name}_accuracy"] = metrics[f"{name}_macro_f1"] = None
        if len(split):
            quality[name], predicted = fit.judge(split)
            metrics[f"{name}_accuracy"] = quality[name].accuracy
            metrics[f"{name}_macro_f1"] = quality[name].macro_f1
        if len(split) and name == "test":
            table = zip(
                split.source_rows.tolist(), split.y.tolist(), predicted.tolist(), strict=True
            )
            lines = ((row, labels[true], labels[guess]) for row, true, guess in table)
            files.write_csv(home / "test_predictions.csv", [("row", "label", "prediction"), *lines])
    metrics |= {
        "epochs": len(fit.history),
        "stop_reason": fit.stop_reason,
        "converged": fit.stop_reason == "converged",
        "train_seconds": fit.seconds,
        "lr": fit.lr,
        "device": fit.device.type,
        "features": dataset.preprocessing.features,
        "classes": fit.model.classes,
        "rows": {name: len(split) for name, split in dataset.splits.items()},
    }
    files.write_json(home / "metrics.json", metrics)
    return Run(home, dataset, fit, quality)
