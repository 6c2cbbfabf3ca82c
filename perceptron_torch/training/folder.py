"""A run's folder: finding one that holds nothing of value, and keeping other runs out."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from perceptron_torch.output import files

CONFIG, CHECKPOINT, EPOCHS, _LOCK = "config.yaml", "checkpoint.ckpt", "epochs.csv", ".lock"
_CONFIG_HEADING = "# The resolved settings of this perceptron_torch run.\n"


def require_free(output: str | None, resume: bool = False) -> None:
    """Changes nothing, so it can come before the data is read."""
    if output is None:
        if resume:
            raise ValueError("resume needs output: the folder of the run to continue")
        return
    folder = Path(output).expanduser()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"output {folder} is a file, not a folder")
    found = [path for path in folder.glob("*") if not path.name.endswith((files.PARTIAL, _LOCK))]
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


@contextmanager
def claimed(output: str | None, name: str, resume: bool = False) -> Iterator[Path]:
    """Make and hold `output`, or the first of runs/name, runs/name-2, ... that is new.

    The operating system holds the lock, so it ends with the process, also after a crash.
    """
    folder = _new_folder(name) if output is None else Path(output).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another run is using {folder}; choose another output") from None
    with lock:
        require_free(output, resume)  # Another run may have filled it since the first check.
        yield folder


def _new_folder(name: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := Path("runs", name if number == 1 else f"{name}-{number}")).mkdir()
            break
    return folder


def write_config(folder: Path, config: str) -> None:
    files.write(folder / CONFIG, _CONFIG_HEADING + config)


def is_resolved(config: Path) -> bool:
    """Whether a run wrote this file."""
    return config.read_bytes().startswith(_CONFIG_HEADING.encode())
