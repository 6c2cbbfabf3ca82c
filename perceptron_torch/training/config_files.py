"""Finding a config: a path, or the name of one that ships with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package; a clone has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
CONFIG_HEADING = "# The resolved settings of this perceptron_torch run.\n"


def is_resolved(config: Path) -> bool:
    """Whether a run wrote this file."""
    return config.read_bytes().startswith(CONFIG_HEADING.encode())


def find_config(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = SHIPPED / f"{path.name.removesuffix('.yaml')}.yaml"
    if str(path.parent) in (".", "configs") and shipped.is_file():
        return shipped
    names = ", ".join(sorted(config.stem for config in SHIPPED.glob("*.yaml")))
    raise FileNotFoundError(f"there is no config file {name}; the shipped configs are {names}")
