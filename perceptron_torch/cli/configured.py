"""The commands that take a config: train and compare."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException

from perceptron_torch.cli import PROGRAM
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.output import text
from perceptron_torch.report import summaries
from perceptron_torch.training import run
from perceptron_torch.training.config_files import find_config
from perceptron_torch.training.fitting import quiet_lightning
from perceptron_torch.training.settings import TRAINER_DEFAULTS, ModelSettings, RunSettings


def train(arguments: list[str], purpose: str) -> None:
    parser = _parser("train", purpose)
    parser.add_argument(
        "--seed", type=int, default=0, help="Seeds the split, the shuffles and the first weights."
    )
    parser.add_argument(
        "--output", type=str | None, help="The run's folder. By default a new one in runs/."
    )
    parser.add_argument(
        "--resume",
        type=bool,
        default=False,
        nargs="?",
        const=True,
        help="Continue the run in output.",
    )
    parser.add_argument(
        "--animate",
        type=bool,
        default=False,
        nargs="?",
        const=True,
        help="Draw the rule's updates on 2-D data as a GIF.",
    )
    parser.add_class_arguments(DataSettings, "data")
    parser.add_class_arguments(ModelSettings, "model")
    parser.add_class_arguments(Trainer, "trainer")
    parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})
    config, name = _parse(parser, arguments)

    built = parser.instantiate(config, instantiate_groups=False)
    values = {field.name: built[field.name] for field in fields(RunSettings)}
    values |= {
        "data": DataSettings(**built.data.as_dict()),
        "model": ModelSettings(**built.model.as_dict()),
        "trainer": built.trainer.as_dict(),
    }
    settings = RunSettings(**values)

    def config_for(folder: Path) -> str:
        resolved = config.clone()
        resolved.output, resolved.resume = str(folder), False
        return parser.dump(resolved, skip_unset=False)

    try:
        with quiet_lightning():
            finished = run.train(settings, name, config_for, lambda line: print(line, flush=True))
    except (MisconfigurationException, torch.OutOfMemoryError) as error:
        raise ValueError(str(error)) from error
    if finished is not None:
        from perceptron_torch.report import run_pictures

        print(summaries.of_run(finished), flush=True)
        for note in run_pictures.save(finished, settings):
            print(note)
        print(f"Saved in {text.printable(finished.folder)}")


def compare(arguments: list[str], purpose: str) -> int:
    from perceptron_torch.report import comparison, page
    from perceptron_torch.training import folder

    parser = _parser("compare", purpose)
    parser.add_argument(
        "--output", type=str | None, help="The report's folder. By default a new one in runs/."
    )
    parser.add_class_arguments(comparison.CompareSettings)
    config, name = _parse(parser, arguments)
    folder.require_free(config.output)
    settings = comparison.CompareSettings.from_parsed(
        parser.instantiate(config, instantiate_groups=False)
    )

    contest = comparison.Contest(settings)
    home = folder.claim(config.output, name)
    folder.write_config(home, parser.dump(config, skip_unset=False))
    print("\n  ".join(contest.summary), flush=True)
    results = contest.run(show_progress=True)
    print(summaries.of_comparison(results), flush=True)
    page.save(results, home)
    print(f"Saved in {text.printable(home)}; open report.html there")
    return 0 if any(row["error"] is None for row in results.rows) else 1


def _parser(command: str, purpose: str) -> ArgumentParser:
    parser = ArgumentParser(
        prog=f"{PROGRAM} {command}", description=purpose, exit_on_error=False, allow_abbrev=False
    )
    parser.add_argument(
        "--config", action="config", help="A YAML file, or the name of a shipped one, such as rule."
    )
    return parser


def _parse(parser: Any, arguments: list[str]) -> tuple[Namespace, str]:
    """The settings, and a name for the folder. Configs go first, so that options override them."""
    configs, others, words = [], [], iter(arguments)
    for word in words:
        option, has_value, value = word.partition("=")
        if option == "--config":
            configs.append(find_config(value if has_value else next(words, "")))
        else:
            others.append(word)
    config = parser.parse_args([*(f"--config={path}" for path in configs), *others])
    return config, configs[-1].stem if configs else parser.prog.split()[-1]
