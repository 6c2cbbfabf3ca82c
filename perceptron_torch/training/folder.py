"""A run's folder: finding one that holds nothing of value, and checking one to resume."""

import itertools
import pickle
from pathlib import Path
from typing import Any

import torch

from perceptron_torch.output import files
from perceptron_torch.training.callbacks import CHECKPOINT_VERSION

CONFIG, CHECKPOINT = "config.yaml", "checkpoint.ckpt"
CONFIG_HEADING = "# The resolved settings of this perceptron_torch run.\n"


def require_free(output: str | None, resume: bool = False) -> None:
    """Changes nothing, so it can come before the data is read."""
    if output is None:
        if resume:
            raise ValueError("resume needs output: the folder of the run to continue")
        return
    folder = Path(output).expanduser()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"output {folder} is a file, not a folder")
    found = [path for path in folder.glob("*") if not path.name.endswith(files.PARTIAL)]
    if not found or (resume and (folder / CHECKPOINT).is_file()):
        return
    if (
        resume
        and found == [folder / CONFIG]
        and found[0].read_bytes().startswith(CONFIG_HEADING.encode())
    ):
        return  # Stopped before its first checkpoint.
    if resume:
        raise ValueError(f"{folder} has no {CHECKPOINT} to resume from, and is not empty")
    advice = (
        ", or set resume to true to continue that run" if (folder / CHECKPOINT).exists() else ""
    )
    raise ValueError(f"{folder} is not empty; choose another output{advice}")


def claim(output: str | None, name: str) -> Path:
    """Make the folder: `output`, or the first of runs/name, runs/name-2, ... that is new."""
    if output is not None:
        folder = Path(output).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def write_config(folder: Path, config: str) -> None:
    files.write(folder / CONFIG, CONFIG_HEADING + config)


def require_same_run(checkpoint: Path, identity: dict[str, Any], max_epochs: int | None) -> None:
    try:
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        version, earlier = saved["run"]["format_version"], saved["run"]["identity"]
    except (RuntimeError, EOFError, KeyError, OSError, pickle.UnpicklingError) as error:
        raise ValueError(f"{checkpoint} is damaged, or not a run's checkpoint") from error
    if version > CHECKPOINT_VERSION:
        raise ValueError(f"{checkpoint} is from a newer release; upgrade perceptron_torch")
    changed = [
        "the data, its split or its preprocessing differs"
        if key == "data"
        else f"{key} was {value!r}, not {identity.get(key)!r}"
        for key, value in earlier.items()
        if identity.get(key) != value
    ]
    done = saved["perceptron"]["stopping"]["epochs"]
    if max_epochs is not None and 0 <= max_epochs < done:
        changed.append(f"it has already run {done} epochs, more than trainer.max_epochs")
    if changed:
        raise ValueError(f"cannot resume the run in {checkpoint.parent}: {'; '.join(changed)}")
