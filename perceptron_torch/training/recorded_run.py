"""The train command's run: from settings to a folder of results."""

from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from perceptron_torch.data.dataset import Source, load_dataset
from perceptron_torch.earlier_formats.rows import EarlierSource
from perceptron_torch.output import files, text
from perceptron_torch.saved.model import FILE_NAME
from perceptron_torch.training import folder
from perceptron_torch.training.checkpoints import CHECKPOINT_VERSION
from perceptron_torch.training.one_model import ModelJob
from perceptron_torch.training.resuming import EarlierRun, identity_of
from perceptron_torch.training.settings import RunSettings
from perceptron_torch.training.trainers import RunCheckpoint, choose_device, make_trainer


class RecordedRun:
    """Making one reads the data and checks the settings, but writes nothing.

    Attributes:
        settings: as given, or as a run of an earlier version goes on with them.
        folder, trained, quality: after `train`; a quality for each split that has rows.
    """

    def __init__(self, settings: RunSettings) -> None:
        if getattr(rank_zero_only, "rank", 0) == 0:  # The others would find the first one's files.
            folder.require_free(settings.output, settings.resume)
        path = Path(settings.output or "").expanduser() / folder.CHECKPOINT
        self.checkpoint = path if settings.resume and path.is_file() else None
        earlier = EarlierRun(path) if self.checkpoint else None
        self.settings = settings = earlier.adapted(settings) if earlier else settings
        settings.model.check()

        version = earlier.first_version if earlier else CHECKPOINT_VERSION
        source = Source if version == CHECKPOINT_VERSION else EarlierSource
        self.dataset = load_dataset(settings.data, settings.seed, source)
        trainer = make_trainer(self.dataset, settings.model, settings.trainer)
        identity = identity_of(settings, self.dataset, trainer)
        if earlier:
            earlier.require_same(identity, trainer.max_epochs)
        versions = {"format_version": CHECKPOINT_VERSION, "first_version": version}
        self._about_run = versions | {"identity": identity}
        self.job = ModelJob(self.dataset, settings.model, trainer, settings.seed)

        is_new_rule = settings.model.kind == "perceptron" and version == CHECKPOINT_VERSION
        is_plain = trainer.world_size == 1 and self.dataset.train.pending is None
        if settings.trace and not (is_new_rule and is_plain):
            raise ValueError("trace needs a new run of the rule, on one device and rows in memory")

    def train(self, home: Path, config: str) -> None:
        """For the first rank, in a folder that it has claimed. The others only run the job."""
        trainer, options = self.job.trainer, self.settings.trainer
        if not self.checkpoint and (home / folder.CHECKPOINT).exists():
            raise ValueError(f"another run has used {home} since this one started")
        folder.write_config(home, config)
        self.folder = home
        if isinstance(saver := trainer.checkpoint_callback, RunCheckpoint):
            saver.home, saver.about_run = home, self._about_run
        if options.get("logger") is True and not options.get("default_root_dir"):
            logger_type: Any = type(trainer.logger)  # Lightning's choice, in the run's folder.
            trainer.logger = logger_type(save_dir=home)
        print("\n  ".join(self.dataset.summary))
        devices = f"{trainer.world_size} × " if trainer.world_size > 1 else ""
        verb, model = "Resuming" if self.checkpoint else "Training", self.settings.model
        reason = choose_device(self.dataset, model, options).reason
        print(f"{verb} {model.kind} on {devices}{self.job.device.type}, {reason}", flush=True)
        try:
            self.trained = self.job.run(self.checkpoint)
        except (SystemExit, KeyboardInterrupt):  # Lightning turns both signals into an exit.
            advice = f"to continue, add --output {text.printable(home)} --resume true"
            raise KeyboardInterrupt(f"stopped; {advice}") from None
        self._record()

    def _record(self) -> None:
        dataset, trained, home = self.dataset, self.trained, self.folder
        trained.model.save(home / FILE_NAME)
        files.write_records(home / folder.EPOCHS, trained.history)
        judged = {name: trained.judge(rows) for name, rows in dataset.splits.items() if len(rows)}
        self.quality = {name: quality for name, (quality, _) in judged.items()}
        if "test" in judged:
            labels = map(dataset.preprocessing.spelled, (dataset.test.y, judged["test"][1]))
            lines = zip(dataset.test.source_rows.tolist(), *labels, strict=True)
            files.write_csv(home / "test_predictions.csv", [("row", "label", "prediction"), *lines])
        metrics: dict[str, Any] = {
            f"{name}_{figure}": getattr(self.quality.get(name), figure, None)
            for name in dataset.splits
            for figure in self.quality["train"].figures()
        }
        if "validation" not in judged:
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
