"""Several ways of training, on the same splits."""

import itertools
import math
import statistics
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import torch
from jsonargparse import ArgumentParser
from tqdm import tqdm

from perceptron_torch.data.dataset import Dataset, Source
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.learning.metrics import Quality
from perceptron_torch.report.environment import environment
from perceptron_torch.training import fitting
from perceptron_torch.training.config_files import SHIPPED, find_config
from perceptron_torch.training.settings import ModelSettings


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
    max_epochs: int = 100
    lr_grid: list[float] = field(default_factory=list)


@dataclass
class CompareSettings:
    """What to compare.

    Args:
        data: As in a training config.
        contenders: By default those of the shipped compare.yaml.
        seeds: Each gives one split, shared by all contenders.
        devices: Any of auto, cpu, cuda and cuda:N.
        common_accuracy: The validation accuracy to time. By default one that all contenders
            with a learning rate reach.
    """

    data: DataSettings = field(default_factory=DataSettings)
    contenders: list[Contender] | None = None
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    devices: list[str] = field(default_factory=lambda: ["auto"])
    common_accuracy: float | None = None

    @classmethod
    def from_config(cls, path: str | Path) -> Self:
        parser = ArgumentParser(exit_on_error=False)
        parser.add_argument("--output", type=str | None)
        parser.add_class_arguments(cls)
        config = parser.parse_path(find_config(str(path)))
        return cls.from_parsed(parser.instantiate(config, instantiate_groups=False))

    @classmethod
    def from_parsed(cls, config: Any) -> Self:
        values = {field.name: config[field.name] for field in fields(cls)}
        values["data"] = DataSettings(**config.data.as_dict())
        return cls(**values)


@dataclass
class Comparison:
    rows: list[dict[str, Any]]  # One for each contender and device, over all seeds.
    runs: list[dict[str, Any]]  # One for each seed too, with its history.
    common_accuracy: float
    method: str
    summary: list[str]
    environment: dict[str, str]
    # The first seed's split, and each row's model and test quality on it.
    dataset: Dataset
    examples: dict[str, tuple[fitting.Fit, Quality]]


def compare(settings: CompareSettings | str | Path = SHIPPED / "compare.yaml") -> Comparison:
    """Run a comparison, given its settings or a config. `page.save` writes its report."""
    if not isinstance(settings, CompareSettings):
        settings = CompareSettings.from_config(settings)
    return Contest(settings).run()


class Contest:
    """A comparison whose settings are checked and whose data is read."""

    def __init__(self, settings: CompareSettings) -> None:
        contenders = settings.contenders
        if contenders is None:
            contenders = CompareSettings.from_config(SHIPPED / "compare.yaml").contenders
        automatic = "cuda" if torch.cuda.is_available() else "cpu"
        self.settings, self.contenders = settings, contenders or []
        self.devices = [automatic if device == "auto" else device for device in settings.devices]
        names = [contender.name for contender in self.contenders]
        for what, given in (
            ("contenders", names),
            ("seeds", settings.seeds),
            ("devices", self.devices),
        ):
            if not given or len(set(given)) < len(given):
                raise ValueError(f"{what} must be one or more, all different, not {given}")
        self.source = Source(settings.data)
        self.first = self.source.split(settings.seeds[0])
        if len(self.first.test) == 0:
            raise ValueError(
                "a comparison needs test rows; set data.test_fraction or data.test_source"
            )
        self.summary = self.first.summary

    def run(self, show_progress: bool = False) -> Comparison:
        entries, seeds = list(itertools.product(self.contenders, self.devices)), self.settings.seeds
        runs: list[dict[str, Any]] = []
        examples: dict[str, tuple[fitting.Fit, Quality]] = {}
        bar = tqdm(
            total=len(entries) * len(seeds), leave=False, disable=None if show_progress else True
        )
        with bar, fitting.quiet_lightning():
            for seed in seeds:
                is_first = seed == seeds[0]
                dataset = self.first if is_first else self.source.split(seed)
                for contender, device in entries:
                    run = {
                        "contender": contender.name,
                        "device": device,
                        "seed": seed,
                        "error": None,
                    }
                    try:
                        fit, quality, figures = _contend(dataset, contender, device, seed, is_first)
                    except Exception as error:  # Whatever it was, the others' results stand.
                        runs.append(run | {"error": str(error) or type(error).__name__})
                    else:
                        runs.append(run | figures)
                        name = contender.name + (f" ({device})" if len(self.devices) > 1 else "")
                        examples |= {name: (fit, quality)} if is_first else {}
                    bar.update()

        level = self.settings.common_accuracy or _reached_by_all(runs)
        for run in runs:
            run["seconds_to_common_accuracy"] = _seconds_to(level, run.get("history"))
        rows = [_over_seeds(runs[entry :: len(entries)]) for entry in range(len(entries))]
        chosen_on = "validation" if len(self.first.validation) else "training"
        method = (
            f"Mean ± standard deviation over {len(seeds)} seed(s); epochs and times are medians. "
            "Times are for training alone, after a warm-up. "
            f"“s to {level:.2f}” is the time to that validation accuracy, if all seeds reach it. "
            f"“search s” is the time for all rates tried; {chosen_on} rows choose among them."
        )
        return Comparison(
            rows, runs, level, method, self.summary, environment(), self.first, examples
        )


def _contend(
    dataset: Dataset, contender: Contender, device: str, seed: int, warm_up: bool
) -> tuple[fitting.Fit, Quality, dict[str, Any]]:
    accelerator, _, index = device.partition(":")
    options = {"accelerator": accelerator, "devices": [int(index)] if index else 1}
    options |= {"enable_progress_bar": False, "enable_checkpointing": False}

    def train(lr: float | None, epochs: int) -> fitting.Fit:
        model = replace(contender.model, lr=lr)
        trainer = fitting.make_trainer(dataset, model, options | {"max_epochs": epochs})
        return fitting.prepare(dataset, model, trainer, seed)(None)

    rates: list[Any] = contender.lr_grid or [contender.model.lr]
    if warm_up:  # Compiles the kernels, outside the timings.
        train(min(rates), 1)
    fits, failure = [], None
    for lr in rates:
        try:
            fits.append(train(lr, contender.max_epochs))
        except ValueError as error:  # A rate that diverges only loses the search.
            failure = error
    if failure is not None and not fits:
        raise failure
    judged_on = dataset.validation if len(dataset.validation) else dataset.train
    accuracies = [fit.judge(judged_on)[0].accuracy for fit in fits]
    best = fits[accuracies.index(max(accuracies))]
    if len(dataset.validation):
        best.history[-1].setdefault("validation_accuracy", max(accuracies))

    quality = best.judge(dataset.test)[0]
    return (
        best,
        quality,
        {
            "test_accuracy": quality.accuracy,
            "test_macro_f1": quality.macro_f1,
            "epochs": len(best.history),
            "stop_reason": best.stop_reason,
            "seconds": best.seconds,
            "rows_per_second": len(dataset.train) * len(best.history) / best.seconds,
            "lr": best.lr,
            "search_seconds": sum(fit.seconds for fit in fits) if len(rates) > 1 else None,
            "history": best.history,
        },
    )


def _reached_by_all(runs: list[dict[str, Any]]) -> float:
    peaks = [
        max(epoch.get("validation_accuracy", 0) for epoch in run["history"])
        for run in runs
        if run["error"] is None and run["lr"] is not None
    ]
    return math.floor(100 * min(peaks, default=0)) / 100


def _seconds_to(level: float, history: Any) -> float | None:
    good = (epoch for epoch in history or [] if epoch.get("validation_accuracy", -1) >= level)
    return next((epoch["seconds"] for epoch in good), None)


def _over_seeds(runs: list[dict[str, Any]]) -> dict[str, Any]:
    row = {key: runs[0][key] for key in ("contender", "device")}
    row["error"] = next((run["error"] for run in runs if run["error"]), None)
    if row["error"]:
        return row
    for key in [key for key in runs[0] if key not in (*row, "seed", "history")]:
        values = [run[key] for run in runs]
        if key.startswith("test_") and None not in values:
            row[key] = statistics.fmean(values)
            row[f"{key}_std"] = statistics.stdev(values) if len(values) > 1 else None
        elif None in values:
            row[key] = None
        elif key in ("stop_reason", "lr"):
            row[key] = " / ".join(f"{v:.3g}" if key == "lr" else v for v in sorted(set(values)))
        else:
            row[key] = statistics.median(values)
    return row
