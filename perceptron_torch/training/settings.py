"""The keys of a training config, and where configs are found."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from perceptron_torch.data.settings import DataSettings
from perceptron_torch.learning.settings import (
    MAX_EPOCHS,
    MAX_JUDGED_EPOCHS,
    LearnerSettings,
    NetworkSettings,
    OrderSettings,
    RuleSettings,
    SGDSettings,
    changed,
    check,
    is_automatic,
    names_in,
    require_count,
    require_effect,
    require_one_of,
    taken_from,
)

_PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package; a clone has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_RULE_KEYS = names_in(RuleSettings, OrderSettings) | {"mix_rows", "initial_weights"}
_SGD_KEYS = names_in(SGDSettings, OrderSettings)
_KEYS_OF_KIND = {
    "perceptron": _RULE_KEYS,
    "sigmoid": _SGD_KEYS | {"initial_weights"},
    "mlp": _SGD_KEYS | names_in(NetworkSettings),
    "class_means": set(),
}


@dataclass(eq=False)
class ModelSettings(LearnerSettings, NetworkSettings, OrderSettings):
    """What to train, and how. The layer's sizes come from the data.

    Args:
        kind: perceptron learns by the rule; sigmoid and mlp by SGD; class_means is the
            minimum-distance classifier.
        initial_weights: Rule or sigmoid: the weights to start from, followed by the bias. With
            several units, one such list for each.
        mix_rows: Rule, on several devices: the rows each one sees between averagings.
    """

    kind: Literal["perceptron", "sigmoid", "mlp", "class_means"] = "perceptron"
    initial_weights: list[float] | list[list[float]] | None = None
    mix_rows: int = 4096

    @property
    def effective_keys(self) -> set[str]:
        return _KEYS_OF_KIND[self.kind] | {"kind"}

    @property
    def is_automatic(self) -> bool:
        method = RuleSettings if self.kind == "perceptron" else SGDSettings
        return is_automatic(taken_from(self, method))

    @property
    def most_epochs(self) -> int:
        """Unless the user names a limit."""
        return MAX_JUDGED_EPOCHS if self.is_automatic and self.patience is not None else MAX_EPOCHS

    def check(self) -> None:
        check(taken_from(self, LearnerSettings))
        check(taken_from(self, NetworkSettings))
        require_one_of("model.kind", self.kind, tuple(_KEYS_OF_KIND))
        require_count("model.mix_rows", self.mix_rows)
        require_effect(self, self.effective_keys, f"kind {self.kind}", prefix="model.")

    def without_idle(self) -> Self:
        """With the settings that have no effect on this kind put back to their defaults."""
        idle = changed(self).keys() - self.effective_keys
        return replace(self, **{name: getattr(type(self), name) for name in idle})


@dataclass
class RunSettings:
    """A run of the train command.

    Args:
        seed: Seeds the split, the shuffles and the first weights.
        output: The run's folder. By default a new one in runs/.
        resume: Continue the run in output.
        animate: Draw the rule's updates on 2-D data as a GIF.
        trace: Write updates.csv, with a line for each row that the rule visits.
    """

    data: DataSettings = field(default_factory=DataSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    trainer: dict[str, Any] = field(default_factory=dict)  # Lightning's `Trainer` arguments.
    seed: int = 0
    output: str | None = None
    resume: bool = False
    animate: bool = False
    trace: bool = False


# Where these differ from Lightning's: a run has its own log, checkpoint and progress bar.
TRAINER_DEFAULTS: dict[str, Any] = {
    "logger": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def find_config(name: str | Path) -> Path:
    """A path, or the name of a config that ships with the package."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = SHIPPED / f"{path.name.removesuffix('.yaml')}.yaml"
    if str(path.parent) in (".", "configs") and shipped.is_file():
        return shipped
    names = ", ".join(sorted(config.stem for config in SHIPPED.glob("*.yaml")))
    raise FileNotFoundError(f"there is no config file {name}; the shipped configs are {names}")
