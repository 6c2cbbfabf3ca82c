"""The commands that take a config: train and compare."""

from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException

from perceptron_torch.cli import PROGRAM
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.output import text
from perceptron_torch.report import page, run_files, summaries
from perceptron_torch.report.comparison import Comparison
from perceptron_torch.training import folder, recorded_run
from perceptron_torch.training.config_files import find_config, is_resolved
from perceptron_torch.training.settings import TRAINER_DEFAULTS, ModelSettings, RunSettings
from perceptron_torch.training.trainers import quiet_lightning
from perceptron_torch.training.trials import CompareSettings, TrialPlan

_SWITCHES = "--resume", "--animate", "--trace"  # These may stand without `true`.


def train(arguments: list[str], purpose: str) -> None:
    parser = _parser("train", purpose)
    parser.add_class_arguments(RunSettings, skip={"data", "model", "trainer"})
    parser.add_class_arguments(DataSettings, "data")
    parser.add_class_arguments(ModelSettings, "model")
    parser.add_class_arguments(Trainer, "trainer")
    parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})
    files, options = _separated(arguments)
    config = parser.parse_args([*(f"--config={path}" for path in files), *options])

    built = parser.instantiate(config, instantiate_groups=False)
    values = {field.name: built[field.name] for field in fields(RunSettings)}
    model = _without_inherited_idle(ModelSettings(**built.model.as_dict()), files, options)
    data, trainer = DataSettings(**built.data.as_dict()), built.trainer.as_dict()
    settings = replace(RunSettings(**values), data=data, model=model, trainer=trainer)

    def config_for(final: RunSettings, home: Path) -> str:
        resolved = config.clone()
        resolved.output, resolved.resume = str(home), False
        resolved.model, resolved.data = Namespace(vars(final.model)), Namespace(vars(final.data))
        return parser.dump(resolved, skip_unset=False)

    name = files[-1].stem if files else "train"
    with ExitStack() as until_done:
        try:
            with quiet_lightning():
                run = recorded_run.train(settings, name, config_for, until_done)
        except (MisconfigurationException, torch.OutOfMemoryError) as error:
            raise ValueError(str(error)) from error
        if run is None:
            return
        if settings.trace:
            print(run_files.save_trace(run))
        # A trace without test rows is homework, which figures for choosing a model would bury.
        print(summaries.of_run(run, settings.trace and "test" not in run.quality), flush=True)
        run_files.save(run)
        if settings.animate:
            print(run_files.save_animation(run))
        print(f"Saved in {text.printable(run.folder)}")


def compare(arguments: list[str], purpose: str) -> int:
    parser = _parser("compare", purpose)
    parser.add_argument(
        "--output", type=str | None, help="The report's folder. By default a new one in runs/."
    )
    parser.add_class_arguments(CompareSettings)
    files, options = _separated(arguments)
    config = parser.parse_args([*(f"--config={path}" for path in files), *options])
    folder.require_free(config.output)
    built = parser.instantiate(config, instantiate_groups=False)

    plan = TrialPlan(CompareSettings.from_parsed(built, files))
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


def _separated(arguments: list[str]) -> tuple[list[Path], list[str]]:
    """The config files and the other options. Files are parsed first, so that options win."""
    files, options, words = [], [], iter(enumerate(arguments))
    for place, word in words:
        option, has_value, value = word.partition("=")
        is_last_or_bare = "".join(arguments[place + 1 : place + 2] or "--").startswith("--")
        if option == "--config":
            files.append(find_config(value if has_value else next(words, (0, ""))[1]))
        else:
            options.append(f"{word}=true" if word in _SWITCHES and is_last_or_bare else word)
    return files, options


def _without_inherited_idle(
    model: ModelSettings, files: list[Path], options: list[str]
) -> ModelSettings:
    """A file's keys for another kind of model are no mistake if an option changes the kind, or if
    the file is a run's own, which lists every key."""
    typed = {option.partition("=")[0].removeprefix("--model.") for option in options}
    if "kind" not in typed and not any(map(is_resolved, files)):
        return model
    return replace(model.without_idle(), **{k: v for k, v in vars(model).items() if k in typed})
