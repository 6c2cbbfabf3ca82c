"""The training behind a comparison: each contender on each split and device."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import torch
from jsonargparse import ArgumentParser
from tqdm import tqdm

from perceptron_torch.data.dataset import Dataset, Source
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.learning.settings import MAX_EPOCHS
from perceptron_torch.metrics import Quality
from perceptron_torch.training.config_files import SHIPPED, find_config, is_resolved
from perceptron_torch.training.one_model import ModelJob, TrainedModel
from perceptron_torch.training.settings import ModelSettings
from perceptron_torch.training.trainers import make_trainer, quiet_lightning


@dataclass
class Contender:
    """One way of training.

    Args:
        name: Its name in the report.
        model: The model keys of a training config.
        max_epochs: The most epochs.
        lr_grid: Learning rates to choose from, on each split's validation rows.
    """

    name: str
    model: ModelSettings = field(default_factory=ModelSettings)
    max_epochs: int = MAX_EPOCHS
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
        parser, found = ArgumentParser(exit_on_error=False), find_config(str(path))
        parser.add_argument("--output", type=str | None)
        parser.add_class_arguments(cls)
        config = parser.instantiate(parser.parse_path(found), instantiate_groups=False)
        return cls.from_parsed(config, [found])

    @classmethod
    def from_parsed(cls, config: Any, sources: list[Path]) -> Self:
        values = {field.name: config[field.name] for field in fields(cls)}
        values["data"] = DataSettings(**config.data.as_dict())
        settings = cls(**values)
        if any(map(is_resolved, sources)):  # Such a file lists every key, used or not.
            for contender in settings.contenders or []:
                contender.model = contender.model.without_idle()
        return settings


@dataclass
class Trial:
    """One contender on one split and device. It has an `error`, or else its results."""

    contender: str
    device: str
    seed: int
    fold: int | None
    error: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)
    example: tuple[TrainedModel, Quality] | None = None  # Kept for the first split only.


class TrialPlan:
    """Trials whose settings are checked and whose data is read."""

    def __init__(self, settings: CompareSettings) -> None:
        contenders = settings.contenders
        if contenders is None:
            contenders = CompareSettings.from_config(SHIPPED / "compare.yaml").contenders
        present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        self.settings, self.contenders = settings, contenders or []
        self.devices = [
            d for name in settings.devices for d in (present if name == "auto" else [name])
        ]
        names = [contender.name for contender in self.contenders]
        lists: dict[str, list[Any]] = {
            "contenders": names,
            "seeds": settings.seeds,
            "devices": self.devices,
        }
        for what, given in lists.items():
            if not given or len(set(given)) < len(given):
                raise ValueError(f"{what} must be one or more, all different, not {given}")
        self._splits = self._each_split(Source(settings.data))
        self._first_split = next(self._splits)
        self.first_dataset = self._first_split[0]
        if len(self.first_dataset.test) == 0:
            raise ValueError(
                "a comparison needs test rows; set data.test_fraction or data.test_source"
            )

    def run(self, show_progress: bool = False) -> list[Trial]:
        """A plan runs once."""
        entries = list(itertools.product(self.contenders, self.devices))
        total = len(entries) * (self.settings.folds or len(self.settings.seeds))
        trials = []
        with tqdm(total=total, leave=False, disable=None if show_progress else True) as bar:
            for dataset, seed, fold in itertools.chain([self._first_split], self._splits):
                for contender, device in entries:
                    trial = Trial(contender.name, device, seed, fold)
                    try:
                        with quiet_lightning():
                            _run_trial(trial, contender, dataset, dataset is self.first_dataset)
                    except Exception as error:  # Whatever it was, the others' results stand.
                        trial.error = str(error) or type(error).__name__
                    trials.append(trial)
                    bar.update()
        return trials

    def _each_split(self, source: Source) -> Iterator[tuple[Dataset, int, int | None]]:
        seeds, folds = self.settings.seeds, self.settings.folds
        if folds is None:
            return ((source.split(seed), seed, None) for seed in seeds)
        return ((part, seeds[0], fold) for fold, part in enumerate(source.folds(folds, seeds[0])))


def _merit(quality: Quality) -> tuple[float, float]:
    """On a few rows, rates often tie; the log loss then decides."""
    return quality.micro_average_precision or quality.accuracy, -(quality.log_loss or 0)


def _run_trial(trial: Trial, contender: Contender, dataset: Dataset, is_first: bool) -> None:
    accelerator, _, index = trial.device.partition(":")
    options = {"accelerator": accelerator, "devices": [int(index)] if index else 1}
    options |= {"enable_progress_bar": False, "enable_checkpointing": False}

    def train(lr: float | None, epochs: int) -> TrainedModel:
        model = replace(contender.model, lr=lr)
        trainer = make_trainer(dataset, model, options | {"max_epochs": epochs})
        return ModelJob(dataset, model, trainer, trial.seed).run()

    rates: list[Any] = contender.lr_grid or [contender.model.lr]
    if is_first:  # Warms up torch and the kernels, outside the timings.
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
    if len(dataset.validation):
        best.history[-1].setdefault("validation_accuracy", validated.accuracy)

    quality = best.judge(dataset.test)[0]
    trial.history, trial.example = best.history, (best, quality) if is_first else None
    trial.figures = {f"test_{name}": value for name, value in quality.figures().items()} | {
        "epochs": len(best.history),
        "stop_reason": best.stop_reason,
        "seconds": best.seconds,
        "rows_per_second": len(dataset.train) * len(best.history) / best.seconds,
        "lr": best.lr,
        "search_seconds": sum(each.seconds for each in candidates) if len(rates) > 1 else None,
    }
