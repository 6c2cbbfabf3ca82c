"""The commands that take a config: train and compare."""

import argparse
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from lightning import Trainer

from perceptron_torch.cli import PROGRAM
from perceptron_torch.learning.states import prefixed
from perceptron_torch.output import text
from perceptron_torch.report import page, run_files, summaries
from perceptron_torch.report.comparison import Comparison
from perceptron_torch.training import folder
from perceptron_torch.training.recorded_run import RecordedRun
from perceptron_torch.training.settings import (
    TRAINER_DEFAULTS,
    ModelSettings,
    RunSettings,
    find_config,
)
from perceptron_torch.training.trainers import quiet_lightning
from perceptron_torch.training.trials import CompareSettings, TrialPlan

_SWITCHES = "--resume", "--animate", "--trace"  # These may stand without `true`.


def train(arguments: list[str], purpose: str) -> None:
    parser = _parser("train", purpose)
    parser.add_class_arguments(RunSettings, skip={"trainer"})
    parser.add_class_arguments(Trainer, "trainer", instantiate=False)
    parser.set_defaults(prefixed("trainer", TRAINER_DEFAULTS))
    config, files = _parsed(parser, arguments)
    built = parser.instantiate(config)
    settings = RunSettings(**{field.name: built[field.name] for field in fields(RunSettings)})
    settings.model = _without_inherited_idle(settings.model, files, arguments)
    settings.trainer = built.trainer.as_dict()

    with quiet_lightning():
        run = RecordedRun(settings)
        if not run.job.trainer.is_global_zero:
            run.job.run(run.checkpoint)
            return
        name = files[-1].stem if files else "train"
        with folder.claimed(settings.output, name, settings.resume) as home:
            config.model = Namespace(vars(run.settings.model))
            config.data = Namespace(vars(run.settings.data))
            config.output, config.resume = str(home), False
            config.trainer.max_epochs = run.job.trainer.max_epochs
            run.train(home, parser.dump(config, skip_unset=False))
            _report(run)


def _report(run: RecordedRun) -> None:
    if run.settings.trace:
        print(run_files.save_trace(run))
    print(summaries.of_run(run), flush=True)
    run_files.save(run)
    if run.settings.animate:
        print(run_files.save_animation(run))
    print(f"Saved in {text.printable(run.folder)}")


def compare(arguments: list[str], purpose: str) -> int:
    CompareSettings.add_keys_to(parser := _parser("compare", purpose))
    config, files = _parsed(parser, arguments)
    folder.require_free(config.output)
    plan = TrialPlan(CompareSettings.from_parsed(parser.instantiate(config), files))
    with folder.claimed(config.output, files[-1].stem if files else "compare") as home:
        folder.write_config(home, parser.dump(config, skip_unset=False))
        print("\n  ".join(plan.first_dataset.summary), flush=True)
        results = Comparison.of(plan, plan.run(show_progress=True))
        print(summaries.of_comparison(results), flush=True)
        page.save(results, home)
    print(f"Saved in {text.printable(home)}; open report.html there")
    return 0 if any(row["error"] is None for row in results.rows) else 1


def _parser(command: str, purpose: str) -> Any:
    parser = ArgumentParser(
        prog=f"{PROGRAM} {command}", description=purpose, exit_on_error=False, allow_abbrev=False
    )
    parser.add_argument(
        "--config", action="config", help="A YAML file, or the name of a shipped one, such as rule."
    )
    return parser


def _parsed(parser: Any, arguments: list[str]) -> tuple[Any, list[Path]]:
    """The config, and the files that it names. They are parsed first, so that options win."""
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    first.add_argument("--config", action="append", default=[], type=find_config)
    for switch in _SWITCHES:
        first.add_argument(switch, nargs="?", const="true", default=argparse.SUPPRESS)
    found, options = first.parse_known_args(arguments)
    files = vars(found).pop("config")
    named = [*(("config", path) for path in files), *vars(found).items()]
    return parser.parse_args([*(f"--{key}={value}" for key, value in named), *options]), files


def _without_inherited_idle(
    model: ModelSettings, files: list[Path], options: list[str]
) -> ModelSettings:
    """A file's keys for another kind of model are no mistake if an option changes the kind, or if
    the file is a run's own, which lists every key."""
    typed = {option.partition("=")[0].removeprefix("--model.") for option in options}
    if "kind" not in typed and not any(map(folder.is_resolved, files)):
        return model
    return replace(model.without_idle(), **{k: v for k, v in vars(model).items() if k in typed})
