"""The states in pickled estimators, probes and checkpoints.

Format version 1 trained on the rows as given. Version 2 stored statistics and scored rows, from
which the formulas here worked out its scaling and its temperature.
"""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from perceptron_torch.kernels import Weights
from perceptron_torch.learning import calibration, rule
from perceptron_torch.learning.learner import Learner, size_of
from perceptron_torch.learning.rule import LONGEST_ROW, RuleMethod
from perceptron_torch.learning.scaling import CLIP
from perceptron_torch.learning.settings import changed
from perceptron_torch.learning.states import checksum, prefixed, under
from perceptron_torch.learning.stopping import Stopping
from perceptron_torch.learning.training import Training


class Pickled:
    """Takes the place of version 2's classes in a pickled estimator or probe."""


# A pickle finds a class by its module's name. The estimator or probe around it has led here first.
Lengths = Ranks = Statistics = vars(rule)["RuleLearner"] = Pickled
vars(calibration).update(Calibration=Pickled, Evidence=Pickled)
for _name in "margins", "ranks", "statistics":
    sys.modules[f"perceptron_torch.learning.{_name}"] = sys.modules[__name__]


def update_estimator(estimator: Any) -> None:
    """For one that has just been unpickled."""
    own = estimator.__dict__
    if "_checksum" in own or not ("_weights" in own or "_state" in own):
        return
    own |= {"_label_dtype": None, "_means": None, "_deviations": None, "validation_score_": None}
    fitted, old = estimator._fitted_parameters(), own.pop("_state", {})
    if estimator.standardize == "auto" and (not old or estimator.lr is not None):
        estimator.standardize = old.get("profile.standardizes", False)
    like, features = fitted[0].new_empty(0), estimator.n_features_in_
    training = Training(estimator._new_learner(like, features, 1, is_whole_run=False))
    if not old:
        old = version_2_of(training.learner, own.pop("_weights"), estimator.margin_)
        old["stopping.epochs"] = estimator.n_iter_
        old |= prefixed("pocket", dict(enumerate(fitted)) if estimator.keep == "best" else {})
    own["_state"], own["_checksum"] = current_state(old, training), None
    own.pop("_automatic_margin", None)
    stored = own.pop("_calibration", None)
    own["temperature_"] = stored and _temperature(old, stored.size, fitted)
    if "profile.statistics.mean" in old:
        own["_means"], own["_deviations"] = (
            own["_state"][f"profile.moments.{name}"].numpy() for name in ("mean", "deviation")
        )
    # Without a checksum, weights that were set by hand before pickling are a new start.
    pairs = zip(fitted, training.kept(), strict=False)
    if all(a.shape == b.shape and (a - b).norm() <= 1e-4 * b.norm() for a, b in pairs):
        own["_checksum"] = checksum(fitted)


def update_probe(probe: Any) -> None:
    """For one that has just been unpickled."""
    if not isinstance(old := probe._learner, Pickled):
        return
    own, profile = vars(old), vars(vars(old)["profile"])
    state = own | prefixed("weights", vars(own["weights"])) | prefixed("profile", profile)
    for name in "unseen", "seen", "profile.lengths", "profile.statistics":
        values = vars(state[name]) if state[name] else {}
        is_evidence = name.endswith("seen")
        state |= prefixed(
            name, {k: v for k, v in values.items() if isinstance(v, Tensor) or not is_evidence}
        )
    probe._units, probe._kept = profile["units"], None
    probe._learner = probe._new_learner(profile["like"])
    current_state({k: v for k, v in state.items() if v is not None}, Training(probe._learner))


def update_probe_state(state: dict[str, Tensor], learner: Learner) -> bool:
    """If the state is of version 2, load it into a new learner. Returns whether it was."""
    if "profile.measured" in state:
        old = {name: value if value.dim() else value.item() for name, value in state.items()}
        if old["rows_learned"] and "profile.statistics.mean" not in old:
            raise RuntimeError("the probe's state lacks the statistics that its weights need")
        current_state(old, Training(learner))
    return "profile.measured" in state


def current_state(old: dict[str, Any], training: Training) -> dict[str, Any]:
    """A learner's state of version 2 in today's form. It is also loaded into `training`."""
    state, method = training.state_dict(), training.learner.method
    parts = "weights.", "parameters.", "momenta.", "pocket", "stopping."
    same = "batches", "longest_batch", "rows_learned", "profile.standardizes"
    state = {
        k: v for k, v in state.items() if not k.startswith(("weights.", "profile.standardizer"))
    }
    state |= {k: v for k, v in old.items() if k.startswith(parts) or k in same}
    state |= {"moves_bias": False} | prefixed("profile", _current_profile(old, training.learner))
    if method.is_automatic:  # Its stopping went by another measure.
        state |= {"stopping.lowest": math.inf, "stopping.stale_epochs": 0}
    training.load_state_dict(state)
    kept = training.own_kept()
    if temperature := _temperature(old, float(_output_weight(kept).norm()) or 1.0, kept):
        state["stored_factor"] = training.learner.stored_factor = size_of(kept) / temperature
    return state


def _current_profile(old: dict[str, Any], learner: Learner) -> dict[str, Any]:
    profile, statistics = learner.profile, under("profile.statistics", old)
    if not (statistics or old["rows_learned"]):
        return profile.state_dict()
    columns, weight = max(2, profile.units), old["profile.mean_row_weight"]
    shares = old.get("profile.class_shares", torch.full((columns,), 1 / columns)).cpu()
    shares = torch.cat([shares, shares.new_ones(1)])
    squares = weight**2 * old["profile.weight_spread"]
    sizes = [1.0, 1.0] if profile.class_weight else [weight, squares]
    current = {
        "weight_moments": shares * torch.tensor(sizes)[:, None],
        "rows": old["rows_learned"] and max(old["profile.rows"], profile.first_rows_kept),
        "measures": old["profile.measures_rows"],
        "row_length": old.get("profile.lengths.typical", float(profile.features)),
        "row_values": float(profile.features),
    }
    if not statistics:
        return current | {"standardizes": False, "is_surveyed": True}

    mean, deviation, frequency = (statistics[k] for k in ("mean", "deviation", "frequency"))
    is_always = frequency == 1
    size = deviation if profile.centres else torch.hypot(deviation, mean)
    varies = torch.where(is_always, size > 0, frequency > 0)
    size = torch.where(size < 16 * torch.finfo(size.dtype).eps * mean.abs(), mean.abs(), size)
    typical = (statistics["log_size"] / frequency).exp2().nan_to_num(0)
    size = torch.where(is_always, size, typical / (1 - frequency.log()).sqrt())
    values = max(1.0, float(frequency.sum()))
    shrinking = min(1.0, LONGEST_ROW / values) ** 0.5 if profile.longest < math.inf else 1.0
    return current | {
        "standardizer.center": mean * is_always * profile.centres,
        "standardizer.scale": torch.where(varies, shrinking / size, 1),
        "standardizer.limit": CLIP * shrinking,
        "moments.filled": frequency,
        "moments.mean": torch.where(is_always, mean, typical * frequency),
        "moments.deviation": torch.where(is_always, deviation, typical * frequency.sqrt()),
        "row_values": values,
        # Today's scaling of mostly-zero rows is too different for a stream to drift over to it.
        "is_surveyed": old["profile.is_surveyed"] or statistics["is_mostly_zeros"],
    }


def _temperature(old: dict[str, Any], size: float, kept: Sequence[Tensor]) -> float | None:
    """A geometric mean of those of rows scored before and after they were learned."""
    found = [_least_loss(**each) for name in ("unseen", "seen") if (each := under(name, old))]
    if len(found) < 2:
        return size * found[0] if found else None
    weights = sum(tensor.numel() for tensor in kept) / len(_output_weight(kept))
    share = min(0.5, 5 * weights / max(1, old["profile.rows"]))
    return size * found[0] ** share * found[1] ** (1 - share)


def _least_loss(scores: Tensor, targets: Tensor, row_weights: Tensor | None = None) -> float:
    weights = torch.ones_like(scores[:, 0]) if row_weights is None else row_weights
    if targets.dim() == 2:  # Each sign is a case of two classes.
        weights, scores = weights[:, None].expand_as(scores).flatten(), scores.reshape(-1, 1)
        scores, targets = torch.cat([-scores, scores], 1) / 2, targets.flatten() > 0
    scores, weights = scores - scores.mean(dim=1, keepdim=True), weights / weights.sum()
    sizes = scores.square().mean(dim=1, keepdim=True).sqrt()
    usual = float(sizes.flatten().sort().values[len(sizes) * 3 // 4]) or float(sizes.max())
    if usual == 0:
        return 1.0
    scores = scores / (sizes / 4).clamp(min=usual)
    true = (scores.gather(1, targets.long()[:, None])[:, 0] * weights).sum()
    true *= 1 - 1 / (len(scores) + 1)
    low, high = -6.0, 10.0
    for _ in range(12):
        middle = (low + high) / 2
        expected = ((scores * 2**middle).softmax(dim=1) * scores).sum(dim=1)
        low, high = (low, middle) if (expected * weights).sum() > true else (middle, high)
    return usual / 2 ** ((low + high) / 2)


def _output_weight(parameters: Sequence[Tensor]) -> Tensor:
    return [tensor for tensor in parameters if tensor.dim() == 2][-1]


def version_2_of(learner: Learner, weights: Weights | None, margin: float | None) -> dict[str, Any]:
    """What version 1 knew. Its automatic margin was one update of a typical row."""
    rows = max(1, weights.seen if weights else 1)
    profile = {"rows": rows, "mean_row_weight": 1.0, "weight_spread": 1.0}
    profile |= {"standardizes": False, "measures_rows": learner.profile.measures}
    if margin and isinstance(learner.method, RuleMethod):
        profile["lengths.typical"] = margin / (2 * learner.method.lr)
    state = prefixed("weights", weights.named() | {"seen": weights.seen}) if weights else {}
    return state | prefixed("profile", profile) | {"rows_learned": rows}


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
