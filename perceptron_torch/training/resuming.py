"""Whether a checkpoint belongs to the run that wants to go on from it."""

import json
import pickle
import zlib
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning import Trainer

from perceptron_torch.data.dataset import Dataset
from perceptron_torch.earlier_formats import states as earlier_formats
from perceptron_torch.learning.states import prefixed, under
from perceptron_torch.training import folder
from perceptron_torch.training.checkpoints import (
    CHECKPOINT_VERSION,
    require_readable,
    require_undamaged,
)
from perceptron_torch.training.settings import ModelSettings, RunSettings

# The Trainer's arguments that change what is learned, with their defaults.
_TRAINER_KEYS = {
    "accumulate_grad_batches": 1,
    "gradient_clip_val": None,
    "gradient_clip_algorithm": None,
    "limit_train_batches": None,
    "overfit_batches": 0.0,
}


def identity_of(settings: RunSettings, dataset: Dataset, trainer: Trainer) -> dict[str, Any]:
    """What must not change for a resumed run to be the same run."""
    described = zlib.crc32(repr(dataset.preprocessing.describe()).encode())
    shaping = {key: settings.trainer.get(key, default) for key, default in _TRAINER_KEYS.items()}
    return {
        **_model_identity(settings.model),
        **prefixed("trainer", shaping),
        "seed": settings.seed,
        "the number of devices": trainer.world_size,
        "trainer.precision": trainer.precision,
        "data": [dataset.train.checksum(), described],
    }


def _model_identity(model: ModelSettings) -> dict[str, Any]:
    """A default and the value that it stands for are the same setting."""
    model = model.without_idle()
    is_averaged_sgd = model.kind in ("sigmoid", "mlp") and model.is_automatic
    keep = "average" if model.kind == "perceptron" or is_averaged_sgd else "last"
    values = vars(model) | {"keep": model.keep or keep}
    if model.schedule == "auto":
        values["schedule"] = "constant" if is_averaged_sgd else "one_cycle"
    return {f"model.{key}": json.loads(json.dumps(value)) for key, value in values.items()}


class EarlierRun:
    """What a checkpoint, and the config beside it, say of the run that wrote them."""

    def __init__(self, checkpoint: Path) -> None:
        require_undamaged(checkpoint)
        try:
            saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
            run = saved["run"]
            history = saved["state_dict"].get("_extra_state", saved["perceptron"])["history"]
        except (RuntimeError, EOFError, KeyError, OSError, pickle.UnpicklingError) as error:
            raise ValueError(f"{checkpoint} is damaged, or not a run's checkpoint") from error
        self.version = run["format_version"]
        require_readable(self.version, checkpoint)
        # The run began with this one, and so prepares its rows as that did.
        self.first_version = run.get("first_version", self.version)
        self.folder, self.identity, self.epochs = checkpoint.parent, run["identity"], len(history)

    def adapted(self, settings: RunSettings) -> RunSettings:
        if self.first_version == CHECKPOINT_VERSION:
            return settings
        config = self._config()
        return earlier_formats.run_settings(settings, self.first_version, self.identity, config)

    def require_same(self, identity: dict[str, Any], max_epochs: int | None) -> None:
        earlier = self.identity
        if self.version < CHECKPOINT_VERSION:
            trainer = _TRAINER_KEYS | self._config().get("trainer", {})
            earlier = {f"trainer.{key}": trainer[key] for key in _TRAINER_KEYS} | earlier
            earlier = earlier_formats.run_identity(earlier, identity, self.version)
            earlier |= _model_identity(ModelSettings(**under("model", earlier)))
        changed = [
            "the data, its split or its preprocessing differs"
            if key == "data"
            else f"{key} was {earlier.get(key)!r}, not {identity.get(key)!r}"
            for key in identity | earlier
            if identity.get(key) != earlier.get(key)
        ]
        if max_epochs is not None and 0 <= max_epochs < self.epochs:
            changed.append(f"it has already run {self.epochs} epochs, more than trainer.max_epochs")
        if changed:
            raise ValueError(f"cannot resume the run in {self.folder}: {'; '.join(changed)}")

    def _config(self) -> dict[str, Any]:
        path = self.folder / folder.CONFIG
        return yaml.safe_load(path.read_bytes()) if path.is_file() else {}
