"""A run's folder: finding one that holds nothing of value."""

import itertools
from pathlib import Path

from perceptron_torch.output import files
from perceptron_torch.training.config_files import CONFIG_HEADING, is_resolved

CONFIG, CHECKPOINT = "config.yaml", "checkpoint.ckpt"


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
    if resume and found == [folder / CONFIG] and is_resolved(found[0]):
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
