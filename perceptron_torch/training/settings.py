"""The `model.*` keys of a config, and a whole run's settings."""

from dataclasses import dataclass, field
from typing import Any, Literal

from perceptron_torch.data.settings import DataSettings


@dataclass
class ModelSettings:
    """What to train, and how. The layer's sizes come from the data.

    Args:
        kind: perceptron learns by the rule; sigmoid and mlp by SGD; class_means is the
            minimum-distance classifier.
        lr: The learning rate. By default 0.5 for the rule, and for SGD set by the layer's sizes.
        keep: Which weights to keep. By default average for the rule, and last for SGD.
        patience: Stop after this many epochs that improve by less than one part in a hundred.
        shuffle: Visit the rows in a new order each epoch.
        margin: Rule: update also on right rows that are this close to the boundary.
        multiclass: Rule: units compete (joint), or each learns against the rest (ovr).
        mix_rows: Rule, with several devices: the rows each one sees between averagings.
        hidden_sizes: MLP: the units in each hidden layer.
        activation: MLP: the hidden units.
        batch_size: SGD: the rows in a step, over all devices. By default set by the number of rows.
        momentum: SGD: the momentum.
        weight_decay: SGD: the L2 penalty.
        schedule: SGD: how the learning rate changes over trainer.max_epochs.
        max_grad_norm: SGD: longer gradients are shortened to this. By default 0.3, for an MLP only.
    """

    kind: Literal["perceptron", "sigmoid", "mlp", "class_means"] = "perceptron"
    lr: float | None = None
    keep: Literal["average", "last", "best"] | None = None
    patience: int | Literal["auto"] | None = "auto"
    shuffle: bool = True
    margin: float | Literal["auto"] | None = "auto"
    multiclass: Literal["joint", "ovr"] = "joint"
    mix_rows: int = 4096
    hidden_sizes: list[int] = field(default_factory=lambda: [128])
    activation: Literal["sigmoid", "relu"] = "sigmoid"
    batch_size: int | None = None
    momentum: float = 0.9
    weight_decay: float = 0.0
    schedule: Literal["constant", "one_cycle"] = "one_cycle"
    max_grad_norm: float | Literal["auto"] | None = "auto"


@dataclass
class RunSettings:
    data: DataSettings = field(default_factory=DataSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    trainer: dict[str, Any] = field(default_factory=dict)  # Lightning's `Trainer` arguments.
    seed: int = 0
    output: str | None = None
    resume: bool = False
    animate: bool = False


# Where these differ from Lightning's: a run has its own log, checkpoint and progress bar.
TRAINER_DEFAULTS: dict[str, Any] = {
    "max_epochs": 100,
    "logger": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
