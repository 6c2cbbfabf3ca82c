"""Whether a checkpoint belongs to the run that wants to go on from it."""

import json
import pickle
import zlib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from lightning import Trainer

from perceptron_torch.data.dataset import Dataset
from perceptron_torch.training import folder
from perceptron_torch.training.checkpoints import CHECKPOINT_VERSION, require_undamaged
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
    return {
        **_model_identity(settings.model),
        **{
            f"trainer.{k}": settings.trainer.get(k, default) for k, default in _TRAINER_KEYS.items()
        },
        "seed": settings.seed,
        "the number of devices": trainer.world_size,
        "trainer.precision": trainer.precision,
        "data": [dataset.train.checksum(), described],
    }


def _model_identity(model: ModelSettings) -> dict[str, Any]:
    """A default and the value that it stands for are the same setting."""
    is_rule, model = model.kind == "perceptron", model.without_idle()
    values = vars(model) | {"keep": model.keep or ("average" if is_rule else "last")}
    if model.schedule == "auto":
        values["schedule"] = "one_cycle"
    return {f"model.{key}": json.loads(json.dumps(value)) for key, value in values.items()}


@dataclass
class EarlierRun:
    folder: Path
    version: int
    identity: dict[str, Any]
    epochs: int

    @classmethod
    def at(cls, checkpoint: Path) -> Self:
        require_undamaged(checkpoint)
        try:
            saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
            run, epochs = saved["run"], len(saved["perceptron"]["history"])
        except (RuntimeError, EOFError, KeyError, OSError, pickle.UnpicklingError) as error:
            raise ValueError(f"{checkpoint} is damaged, or not a run's checkpoint") from error
        if run["format_version"] > CHECKPOINT_VERSION:
            raise ValueError(f"{checkpoint} is from a newer release; upgrade perceptron_torch")
        return cls(checkpoint.parent, run["format_version"], run["identity"], epochs)

    def adapted(self, settings: RunSettings) -> RunSettings:
        """Version 1 read no text, and let settings through that had no effect."""
        if self.version > 1:
            return settings
        as_before = {
            name: getattr(ModelSettings, name)
            for name, value in settings.model.changed().items()
            if name not in settings.model.effective_keys
            and self.identity.get(f"model.{name}") == json.loads(json.dumps(value))
        }
        data = replace(settings.data, text=settings.data.text or False)
        return replace(settings, data=data, model=replace(settings.model, **as_before))

    def require_same(self, identity: dict[str, Any], max_epochs: int | None) -> None:
        earlier = self.identity if self.version > 1 else self._completed(identity)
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

    def _completed(self, identity: dict[str, Any]) -> dict[str, Any]:
        """A version 1 identity, with what that run did about the settings it did not record."""
        names = {field.name for field in fields(ModelSettings)}
        model = {
            name: self.identity[f"model.{name}"]
            for name in names
            if f"model.{name}" in self.identity
        }
        earlier = self.identity | _model_identity(ModelSettings(**model))
        if identity["model.standardize"] is False:  # With auto too, the learner goes on as it was.
            earlier["model.standardize"] = False
        config = self.folder / folder.CONFIG
        trainer = yaml.safe_load(config.read_bytes())["trainer"] if config.is_file() else {}
        earlier |= {f"trainer.{k}": trainer.get(k, default) for k, default in _TRAINER_KEYS.items()}
        return earlier | {"data": [earlier["data"][0], identity["data"][1]]}
