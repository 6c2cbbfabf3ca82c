"""Lightning's checkpoints, and the runs of the train command."""

import json
from dataclasses import replace
from typing import Any

from perceptron_torch.earlier_formats.learners import current_state, version_2_of
from perceptron_torch.kernels import Weights
from perceptron_torch.learning.learner import Learner
from perceptron_torch.learning.rule import RuleMethod
from perceptron_torch.learning.settings import changed
from perceptron_torch.learning.states import prefixed, under
from perceptron_torch.learning.stopping import Stopping
from perceptron_torch.learning.training import Training

_VERSION_1_SETTINGS = {
    *("lr", "keep", "patience", "margin", "multiclass"),
    *("batch_size", "momentum", "weight_decay", "schedule", "max_grad_norm"),
}


def are_version_1_settings(settings: dict[str, Any]) -> bool:
    """Those checkpoints hold every setting of their time, whether it had an effect or not."""
    return settings.keys() == _VERSION_1_SETTINGS


def described_layer(checkpoint: dict[str, Any], own: dict[str, Any] | None) -> dict[str, Any]:
    """The checkpoint's layer. Version 1 did not say, so it is taken to be like one's `own`."""
    saved, state = checkpoint["perceptron"], under("layer", checkpoint["state_dict"])
    if "layer" in saved or own:
        return saved.get("layer", own)
    if "weight" not in state:
        raise ValueError("this checkpoint does not say which activation its MLP had; pass layer=")
    is_sgd = any("loss" in epoch for epoch in saved["history"])
    units, features = state["weight"].shape
    sizes = {"in_features": features, "out_features": units, "bias": "bias" in state}
    return {"kind": "sigmoid" if is_sgd else "perceptron", **sizes}


def update_checkpoint(checkpoint: dict[str, Any], training: Training) -> None:
    """Give it today's names and state, in place."""
    saved, tensors = checkpoint["perceptron"], checkpoint["state_dict"]
    if saved.get("format_version", 1) > 2:
        return
    old = saved.get("learner") or _version_1_learner(checkpoint, training.learner)
    saved["learner"] = current_state(old, training) if training.learner.method.can_load(old) else {}
    tensors["_extra_state"] = {"history": saved["history"], **saved.get("label_style", {})}


def _version_1_learner(checkpoint: dict[str, Any], learner: Learner) -> dict[str, Any]:
    tensors, stopping = checkpoint["state_dict"], checkpoint["perceptron"]["stopping"]
    live = {name: tensors.pop(f"learner.{name}") for name in under("learner", tensors)}
    optimizer = (checkpoint.get("optimizer_states") or [{"state": {}, "param_groups": [{}]}])[0]
    if isinstance(learner.method, RuleMethod):
        weights = Weights.of(list(live.values()), averaging=learner.method.keep == "average")
        for lag, state in zip(weights.lags(), optimizer["state"].values(), strict=False):
            weights.seen = state["seen"]
            lag.copy_(state["lag"])
        old = version_2_of(learner, weights, optimizer["param_groups"][0].get("margin"))
    else:
        tensors.update(prefixed("network", live))
        old = version_2_of(learner, None, None) | prefixed(
            "parameters", dict(enumerate(live.values()))
        )
    old |= prefixed("stopping", {name: stopping[name] for name in vars(Stopping())})
    old |= prefixed("pocket", dict(enumerate(stopping["pocket"] or [])))
    return old | {"pocket_errors": stopping["pocket_errors"]}


def run_settings(settings: Any, version: int, identity: dict[str, Any], config: dict) -> Any:
    """The settings with which a run that began in an earlier version goes on.

    Its SGD was one cycle unless it said otherwise, and the shipped configs held rows out for
    validation and named the epochs. Version 1 read no text, and let settings through that had no
    effect.
    """
    model, data, trainer = settings.model, settings.data, settings.trainer
    if trainer.get("max_epochs") is None and "trainer" in config:
        trainer = trainer | {"max_epochs": config["trainer"]["max_epochs"]}
    if model.schedule == "auto" and "schedule" in model.effective_keys:
        model = replace(model, schedule="one_cycle")
    if data.validation_fraction == 0 and "data" in config:
        data = replace(data, validation_fraction=config["data"]["validation_fraction"])
    if version == 1:
        idle = {
            name: getattr(type(model), name)
            for name, value in changed(model).items()
            if name not in model.effective_keys
            and identity.get(f"model.{name}") == json.loads(json.dumps(value))
        }
        model, data = replace(model, **idle), replace(data, text=data.text or False)
    return replace(settings, model=model, data=data, trainer=trainer)


def run_identity(earlier: dict[str, Any], current: dict[str, Any], version: int) -> dict[str, Any]:
    """Version 1 did not standardise, and described its preprocessing in another way."""
    if version > 1:
        return dict(earlier)
    known: dict[str, Any] = {"data": [earlier["data"][0], current["data"][1]]}
    known |= {"model.schedule": "one_cycle"} if earlier.get("model.schedule") == "auto" else {}
    return earlier | known | ({} if current["model.standardize"] else {"model.standardize": False})
