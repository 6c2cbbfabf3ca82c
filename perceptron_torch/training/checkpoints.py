"""What a module's checkpoint says of its layer, and checkpoints of format version 1."""

import zipfile
from pathlib import Path
from typing import Any

from perceptron_torch.kernels import Weights
from perceptron_torch.layers import KINDS, Layer, MultiLayerPerceptron, kind_name
from perceptron_torch.learning import migration
from perceptron_torch.learning.descent import SGDLearner
from perceptron_torch.learning.learner import Learner
from perceptron_torch.learning.rule import RuleLearner
from perceptron_torch.learning.starts import set_parameters
from perceptron_torch.learning.states import under

CHECKPOINT_VERSION = 2

_VERSION_1_SETTINGS = {
    *("lr", "keep", "patience", "margin", "multiclass"),
    *("batch_size", "momentum", "weight_decay", "schedule", "max_grad_norm"),
}


def require_undamaged(path: Path) -> None:
    """A checkpoint is a zip file with a checksum for each tensor, which torch does not look at."""
    try:
        with zipfile.ZipFile(path) as archive:
            is_whole = archive.testzip() is None
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError, ValueError, EOFError):
        is_whole = False
    if not is_whole:
        raise ValueError(f"{path} is damaged, or not a checkpoint")


def layer_description(layer: Layer) -> dict[str, Any]:
    """The layer's kind, and the arguments that make one like it."""
    described = {
        "kind": kind_name(layer),
        "in_features": layer.in_features,
        "out_features": layer.out_features,
        "bias": any(parameter.dim() == 1 for parameter in layer.parameters()),
    }
    if isinstance(layer, MultiLayerPerceptron):
        described |= {"hidden_sizes": list(layer.hidden_sizes), "activation": layer.activation}
    return described


def layer_in(checkpoint: dict[str, Any]) -> Layer:
    """A new layer with the checkpoint's weights."""
    state, described = under("layer", checkpoint["state_dict"]), _described(checkpoint)
    if described is None:
        raise ValueError("this checkpoint does not say which activation its MLP had; pass layer=")
    arguments = {name: value for name, value in described.items() if name != "kind"}
    layer = KINDS[described["kind"]](**arguments, device="meta")
    layer.load_state_dict({name: value.clone() for name, value in state.items()}, assign=True)
    return layer


def require_same_layer(checkpoint: dict[str, Any], layer: Layer) -> None:
    saved, own = _described(checkpoint), layer_description(layer)
    if is_version_1(checkpoint) and saved is not None:
        saved["kind"] = own["kind"]  # It could only be guessed.
    if saved not in (None, own):
        raise ValueError(f"the checkpoint holds the layer {saved}, but the module has {own}")


def is_version_1(checkpoint: dict[str, Any]) -> bool:
    return "format_version" not in checkpoint["perceptron"]


def are_version_1_settings(settings: dict[str, Any]) -> bool:
    """Those checkpoints hold every setting of their time, whether it had an effect or not."""
    return settings.keys() == _VERSION_1_SETTINGS


def restore_version_1(checkpoint: dict[str, Any], learner: Learner) -> None:
    """Give the learner its state, and the checkpoint today's names."""
    tensors = checkpoint["state_dict"]
    live = {name: tensors.pop(f"learner.{name}") for name in under("learner", tensors)}
    if isinstance(learner, SGDLearner):
        tensors.update({f"network.{name}": value for name, value in live.items()})
        set_parameters(learner.network, list(live.values()))
        migration.restore_sgd(learner)
    assert isinstance(learner, RuleLearner | SGDLearner)
    optimizers = checkpoint.get("optimizer_states")
    if isinstance(learner, RuleLearner) and optimizers:
        weights, states = Weights(**live), list(optimizers[0]["state"].values())
        for name, state in zip(live, states, strict=False):
            setattr(weights, f"{name}_lag", state.get("lag"))
            weights.seen = state.get("seen", 0)
        if states:
            migration.restore_rule(learner, weights, optimizers[0]["param_groups"][0]["margin"])
    migration.restore_stopping(learner, checkpoint["perceptron"]["stopping"])


def _described(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    if not is_version_1(checkpoint):
        return checkpoint["perceptron"]["layer"]
    state = under("layer", checkpoint["state_dict"])
    if "weight" not in state:
        return None
    is_sgd = any("loss" in epoch for epoch in checkpoint["perceptron"]["history"])
    units, features = state["weight"].shape
    sizes = {"in_features": features, "out_features": units, "bias": "bias" in state}
    return {"kind": "sigmoid" if is_sgd else "perceptron", **sizes}
