"""A comparison's results: the trials, summed up over the splits."""

import math
import platform
import re
import statistics
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch

from perceptron_torch import __version__
from perceptron_torch.data.dataset import Dataset
from perceptron_torch.metrics import Quality
from perceptron_torch.training.one_model import TrainedModel
from perceptron_torch.training.settings import SHIPPED
from perceptron_torch.training.trials import CompareSettings, Contender, TrialPlan

__all__ = ["CompareSettings", "Comparison", "Contender", "compare"]


@dataclass
class Comparison:
    rows: list[dict[str, Any]]  # One for each contender and device, over all splits.
    runs: list[dict[str, Any]]  # One for each split too, with its history.
    common_accuracy: float
    method: str
    summary: list[str]
    environment: dict[str, str]
    # The first split, and each row's model and test quality on it.
    dataset: Dataset
    examples: dict[str, tuple[TrainedModel, Quality]]

    @classmethod
    def of(cls, plan: TrialPlan, runs: list[dict[str, Any]]) -> Self:
        settings, dataset = plan.settings, plan.first_dataset
        level = settings.common_accuracy or _reached_by_all(runs)
        for run in (run for run in runs if not run["error"]):
            good = (e for e in run["history"] if e.get("validation_accuracy", -1) >= level)
            run["seconds_to_common_accuracy"] = next((epoch["seconds"] for epoch in good), None)
        entries = len(plan.contenders) * len(plan.devices)
        rows = [_over_splits(runs[entry::entries]) for entry in range(entries)]
        splits = f"{settings.folds} folds" if settings.folds else f"{len(settings.seeds)} seed(s)"
        method = [
            f"Test figures are means over {splits}, and ± is the standard deviation.",
            "The baseline always gives the most frequent answer.",
            "Epochs and times are medians; times are for training alone, after a warm-up.",
        ]
        if any(row.get("seconds_to_common_accuracy") for row in rows):
            method.append(f"“s to {level:.2f}” is the time to that validation accuracy.")
        if any(row.get("search_seconds") for row in rows):
            chosen_on = "validation" if len(dataset.validation) else "training"
            method.append(f"“search s” is the time for all rates tried; {chosen_on} rows choose.")
        method += [f"“{name}” is left out: it needs one class a row." for name in plan.left_out]
        text = " ".join(method)
        return cls(rows, runs, level, text, dataset.summary, environment(), dataset, plan.examples)


def compare(settings: CompareSettings | str | Path = SHIPPED / "compare.yaml") -> Comparison:
    """Run the trials of these settings, or of a config. `page.save` writes the report.

    Example:
        compare(CompareSettings(DataSettings(source="iris"), folds=5)).rows[0]["test_accuracy"]
    """
    if not isinstance(settings, CompareSettings):
        settings = CompareSettings.from_config(settings)
    plan = TrialPlan(settings)
    return Comparison.of(plan, plan.run())


def environment(*other_packages: str) -> dict[str, str]:
    """The hardware and versions behind a measurement."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.processor() or platform.machine()
    vectors = torch.backends.cpu.get_cpu_capability()
    found = {"CPU": f"{name} ({vectors}, {torch.get_num_threads()} threads)"}
    if torch.cuda.is_available():
        found["GPU"] = torch.cuda.get_device_name()
    found |= {"Python": platform.python_version(), "perceptron_torch": __version__}
    packages = "torch", "lightning", "numba", *other_packages
    return found | {package: version(package) for package in packages}


def _reached_by_all(runs: list[dict[str, Any]]) -> float:
    """The validation accuracy that every trial with a learning rate and such a record reached."""
    records = (run["history"] for run in runs if run.get("lr") is not None)
    peaks = (max(epoch.get("validation_accuracy", 0) for epoch in record) for record in records)
    return math.floor(100 * min(filter(None, peaks), default=0)) / 100


def _over_splits(runs: list[dict[str, Any]]) -> dict[str, Any]:
    row = {key: runs[0][key] for key in ("contender", "device")}
    row["error"] = next((run["error"] for run in runs if run["error"]), None)
    if row["error"]:
        return row
    for key in [key for key in runs[0] if key not in (*row, "seed", "fold", "history")]:
        values = [run[key] for run in runs]
        known = [value for value in values if value is not None]
        if key.startswith("test_") and known:  # A fold without one of two classes has no ROC AUC.
            row[key] = statistics.fmean(known)
            row[f"{key}_std"] = statistics.stdev(known) if len(known) > 1 else None
        elif None in values:
            row[key] = None
        elif key in ("stop_reason", "lr"):
            row[key] = " / ".join(
                dict.fromkeys(f"{v:.2g}" if key == "lr" else v for v in sorted(values))
            )
        else:
            row[key] = statistics.median(values)
    return row
