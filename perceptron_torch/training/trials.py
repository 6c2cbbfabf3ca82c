"""The training behind a comparison: each contender on each split and device."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import chain, product
from pathlib import Path
from typing import Any, Self

import torch
from jsonargparse import ArgumentParser
from tqdm import tqdm

from perceptron_torch.data.dataset import Dataset, Source
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.metrics import Quality
from perceptron_torch.training.folder import is_resolved
from perceptron_torch.training.one_model import ModelJob, TrainedModel
from perceptron_torch.training.settings import SHIPPED, ModelSettings, find_config
from perceptron_torch.training.trainers import make_trainer, quiet_lightning


@dataclass
class Contender:
    """One way of training.

    Args:
        name: Its name in the report.
        model: The model keys of a training config.
        max_epochs: The most epochs. By default as for the train command.
        lr_grid: Learning rates to choose from, on each split's validation rows.
    """

    name: str
    model: ModelSettings = field(default_factory=ModelSettings)
    max_epochs: int | None = None
    lr_grid: list[float] = field(default_factory=list)


@dataclass
class CompareSettings:
    """What to compare.

    Args:
        data: As in a training config.
        contenders: By default those of the shipped compare.yaml.
        seeds: Each gives one split, shared by all contenders.
        devices: Any of cpu, cuda and cuda:N. auto is the CPU and, if there is one, the GPU.
        common_accuracy: The validation accuracy to time. By default one that all contenders
            with a learning rate reach.
        folds: Cross-validate with this many folds, dealt out by the first seed, in place of one
            split for each seed.
    """

    data: DataSettings = field(default_factory=DataSettings)
    contenders: list[Contender] | None = None
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    devices: list[str] = field(default_factory=lambda: ["auto"])
    common_accuracy: float | None = None
    folds: int | None = None

    @classmethod
    def from_config(cls, path: str | Path) -> Self:
        parser, found = ArgumentParser(exit_on_error=False), find_config(path)
        cls.add_keys_to(parser)
        return cls.from_parsed(parser.instantiate(parser.parse_path(found)), [found])

    @classmethod
    def add_keys_to(cls, parser: ArgumentParser) -> None:
        about_output = "The report's folder. By default a new one in runs/."
        parser.add_argument("--output", type=str | None, help=about_output)
        parser.add_class_arguments(cls)

    @classmethod
    def from_parsed(cls, config: Any, sources: list[Path]) -> Self:
        settings = cls(**{field.name: config[field.name] for field in fields(cls)})
        if any(map(is_resolved, sources)):  # Such a file lists every key, used or not.
            for contender in settings.contenders or []:
                contender.model = contender.model.without_idle()
        return settings


class TrialPlan:
    """Trials whose settings are checked and whose data is read.

    Attributes:
        left_out: the names of contenders that cannot take several labels a row.
        examples: after `run`, each contender's model and test quality on the first split.
    """

    def __init__(self, settings: CompareSettings) -> None:
        contenders = settings.contenders
        if contenders is None:
            contenders = CompareSettings.from_config(SHIPPED / "compare.yaml").contenders or []
        present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        devices = [d for name in settings.devices for d in (present if name == "auto" else [name])]
        _require_distinct("contenders", [contender.name for contender in contenders])
        _require_distinct("seeds", settings.seeds)
        _require_distinct("devices", devices)
        self.settings, self.devices = settings, devices
        self._splits = self._each_split(Source(settings.data))
        self.first_dataset, self._first_place = next(self._splits)
        if len(self.first_dataset.test) == 0:
            raise ValueError(
                "a comparison needs test rows; set data.test_fraction or data.test_source"
            )
        is_multi_label = self.first_dataset.preprocessing.is_multi_label
        able = [c for c in contenders if not (is_multi_label and c.model.kind == "class_means")]
        self.contenders = able or contenders
        self.left_out = [c.name for c in contenders if c not in self.contenders]
        self.examples: dict[str, tuple[TrainedModel, Quality]] = {}

    def run(self, show_progress: bool = False) -> list[dict[str, Any]]:
        """For each split, contender and device an "error", or else results. A plan runs once."""
        splits = chain([(self.first_dataset, self._first_place)], self._splits)
        entries, runs = list(product(self.contenders, self.devices)), []
        total = len(entries) * (self.settings.folds or len(self.settings.seeds))
        trials = ((*split, *entry) for split in splits for entry in entries)
        bar = tqdm(trials, total=total, leave=False, disable=None if show_progress else True)
        for dataset, place, contender, device in bar:
            run = {"contender": contender.name, "device": device, **place, "error": None}
            try:
                with quiet_lightning():
                    run |= self._results(contender, device, dataset, place["seed"])
            except Exception as error:  # Whatever it was, the others' results stand.
                run["error"] = str(error) or type(error).__name__
            runs.append(run)
        return runs

    def _each_split(self, source: Source) -> Iterator[tuple[Dataset, dict[str, Any]]]:
        seeds, folds = self.settings.seeds, self.settings.folds
        if folds is None:
            return ((source.split(seed), {"seed": seed, "fold": None}) for seed in seeds)
        parts = enumerate(source.folds(folds, seeds[0]))
        return ((part, {"seed": seeds[0], "fold": fold}) for fold, part in parts)

    def _results(
        self, contender: Contender, device: str, dataset: Dataset, seed: int
    ) -> dict[str, Any]:
        accelerator, _, index = device.partition(":")
        options = {"accelerator": accelerator, "devices": [int(index)] if index else 1}
        options |= {"enable_checkpointing": False, "enable_progress_bar": False}

        def train(lr: float | None, epochs: int | None) -> TrainedModel:
            model = replace(contender.model, lr=lr)
            trainer = make_trainer(dataset, model, options | {"max_epochs": epochs})
            return ModelJob(dataset, model, trainer, seed).run()

        rates: list[Any] = contender.lr_grid or [contender.model.lr]
        if dataset is self.first_dataset:  # Warms up torch and the kernels, outside the timings.
            train(min(rates), 1)
        candidates, failure = [], ""
        for lr in rates:
            try:
                candidates.append(train(lr, contender.max_epochs))
            except ValueError as error:  # A rate that diverges only loses the search.
                failure = str(error)
        if not candidates:
            raise ValueError(failure)
        judged_on = dataset.validation if len(dataset.validation) else dataset.train
        judged = [(candidate.judge(judged_on)[0], candidate) for candidate in candidates]
        validated, best = max(judged, key=lambda pair: _merit(pair[0]))
        if len(dataset.validation):  # The last epoch's time includes completing the model.
            best.history[-1]["validation_accuracy"] = validated.accuracy

        quality = best.judge(dataset.test)[0]
        if dataset is self.first_dataset:
            name = f"{contender.name} ({device})" if len(self.devices) > 1 else contender.name
            self.examples[name] = best, quality
        return {f"test_{name}": value for name, value in quality.figures().items()} | {
            "epochs": len(best.history),
            "stop_reason": best.stop_reason,
            "seconds": best.seconds,
            "lr": best.lr,
            "search_seconds": sum(c.seconds for c in candidates) if len(rates) > 1 else None,
            "history": best.history,
        }


def _require_distinct(name: str, given: list[Any]) -> None:
    if not given or len(set(given)) < len(given):
        raise ValueError(f"{name} must be one or more, all different, not {given}")


def _merit(quality: Quality) -> tuple[float, float]:
    """On a few rows, rates often tie; the log loss then decides."""
    return quality.micro_average_precision or quality.accuracy, -(quality.log_loss or 0)
