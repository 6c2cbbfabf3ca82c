"""The `perceptron-torch` command. Each subcommand imports only what it needs."""

import argparse
import gc
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from perceptron_torch import __version__
from perceptron_torch.cli import saved
from perceptron_torch.output import text

PROGRAM = "perceptron-torch"

_COMMANDS = {
    "train": "train a model from a config, and save it in a run's folder",
    "compare": "train several contenders on the same splits, and report",
    "predict": "write a saved model's labels and scores for a file",
    "evaluate": "measure a saved model on a file with labels",
    "export": "write a saved model as ONNX",
}


def run_as_program(*command: str) -> NoReturn:
    """Torch and Lightning make a million lasting objects as they load. Searching those for
    garbage again and again would take a fifth of a short run."""
    gc.set_threshold(100_000)
    sys.exit(main([*command, *sys.argv[1:]]))


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A label must not crash a plain console.
    parser = argparse.ArgumentParser(
        PROGRAM,
        description="Train and apply perceptrons.\n\ncommands:\n"
        + "\n".join(f"  {name:10}{purpose}" for name, purpose in _COMMANDS.items()),
        epilog=f"To begin:  {PROGRAM} train --config rule\nFor more:  {PROGRAM} COMMAND --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of the above")
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    try:
        return _run(command, arguments[1:]) or 0
    except KeyboardInterrupt as interruption:
        return fail(str(interruption) or "stopped", 130)
    except argparse.ArgumentError as error:
        return fail(f"error: {error}", 2)
    except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
        return fail(f"error: {_explained(error)}", 1)


def _run(command: str, arguments: list[str]) -> int | None:
    purpose = _COMMANDS[command]
    if command in ("train", "compare"):
        return getattr(import_module(f"{__name__}.configured"), command)(arguments, purpose)
    # Parsed before torch is imported, so that --help is quick.
    parser = argparse.ArgumentParser(f"{PROGRAM} {command}", description=purpose)
    options = saved.parsed(command, parser, arguments)
    return getattr(import_module(f"{__name__}.applying"), command)(options)


def fail(message: str, status: int) -> int:
    print(text.printable(" ".join(message.split()), 1000), file=sys.stderr)
    return status


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"out of memory: {error}" if isinstance(error, MemoryError) else str(error)
