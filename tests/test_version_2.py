"""What format version 2 stored gives the same predictions, and can be trained further."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hosts import Host, host_batches
from lightning_setup import X, Y, loader, trainer

from perceptron_torch import (
    Perceptron,
    PerceptronModule,
    PerceptronRule,
    Probe,
    ProbeCallback,
    load,
)

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

FOLDER = Path(__file__).with_name("fixtures") / "version_2"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
RAW = X * torch.logspace(-2, 2, 7) + 30
WORDS = torch.cat([X * (X.abs() == 3), torch.zeros(200, 90)], dim=1)


def assert_expected(values, name, tolerance=1e-3):
    np.testing.assert_allclose(torch.as_tensor(values).detach(), EXPECTED[name], atol=tolerance)


@pytest.mark.parametrize("name", ["rule", "binary", "exact", "words", "sigmoid", "mlp"])
def test_a_pickled_estimator(name):
    x, y = {"exact": X, "words": WORDS}.get(name, RAW), Y == 1 if name == "binary" else Y
    model = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    for each in model, pickle.loads(pickle.dumps(model)):
        assert_expected(each.predict_proba(x[:20]), name)
    before = model.set_params(class_weight=None).predict(x)
    if name == "exact":
        assert_expected(model.partial_fit(x, y).coef_, "exact_after_partial_fit")
    else:
        assert (model.partial_fit(x[:1], y[:1]).predict(x) == before).mean() > 0.95
        assert model.partial_fit(x, y).score(x, y) > (before == y.numpy()).mean() - 0.05


def test_an_estimators_model_file():
    assert_expected(load(FOLDER / "rule.safetensors").predict_proba(RAW[:20]), "rule")


@pytest.mark.parametrize(
    ("name", "x"), [("probe", RAW), ("words_probe", WORDS)], ids=["raw", "words"]
)
def test_a_probes_state(name, x):
    probe, again = Probe(x.shape[1], 3), Probe(x.shape[1], 3)
    probe.load_state_dict(torch.load(FOLDER / f"{name}.pt"))
    again.load_state_dict(probe.state_dict())
    for each in probe, again:
        assert_expected(each.predict_proba(x[:20]), name)
    before = probe.predict(x)
    probe.update(x[:1], Y[:1])
    assert probe.rows_seen == 201 and (probe.predict(x) == before).float().mean() > 0.95


def test_a_pickled_probe():
    probe = pickle.loads((FOLDER / "probe.pickle").read_bytes())
    assert_expected(probe.predict_proba(RAW[:20]), "probe")
    probe.update(RAW[:1], Y[:1])
    Probe(7, 3).load_state_dict(probe.state_dict())
    assert probe.rows_seen == 201


def test_a_probes_state_without_its_statistics_is_refused():
    state = {k: v for k, v in torch.load(FOLDER / "probe.pt").items() if "statistics" not in k}
    with pytest.raises(RuntimeError, match="lacks the statistics"):
        Probe(7, 3).load_state_dict(state)


def test_an_optimizers_state():
    saved, layer = torch.load(FOLDER / "optimizer.pt"), Perceptron(7, 3)
    rule = PerceptronRule(layer.parameters())
    layer.load_state_dict(saved["layer"])
    rule.load_state_dict(saved["rule"])
    assert_expected(rule.averaged_parameters()[0], "optimizer", 1e-6)
    assert 0 < rule.step(inputs=X, targets=Y) < 200


@pytest.mark.parametrize("name", ["perceptron", "sigmoid"])
def test_a_modules_checkpoint(name):
    module, y = PerceptronModule.load_from_checkpoint(FOLDER / f"{name}.ckpt"), (Y == 1).long()
    assert_expected(module.layer.weight, f"{name}_module", 1e-6)
    trainer(4).fit(module, loader(RAW, y), ckpt_path=FOLDER / f"{name}.ckpt")
    predicted = torch.cat(trainer(1).predict(module, loader(RAW, y)))
    assert len(module.history) == 4 and (predicted == y).float().mean() > 0.85


def test_a_callbacks_checkpoint():
    validator = trainer(1, callbacks=[ProbeCallback("body", 8)])
    validator.validate(Host(), host_batches(seed=1), FOLDER / "callback.ckpt", verbose=False)
    assert_expected(validator.callback_metrics["probe/body/val_accuracy"], "callback", 1e-6)


@pytest.mark.parametrize("name", ["rule_run", "sparse_run", "mlp_run"])
def test_a_runs_folder(cli, name):
    shutil.copytree(FOLDER, ".", dirs_exist_ok=True)
    source = "rows" if name == "sparse_run" else "birds.csv"
    assert_expected(load(name).predict_proba(source)[:20], name)
    for epochs in 3, 4:
        line = f"--config {name}/config.yaml --resume true --trainer.max_epochs {epochs}"
        assert "Resuming" in cli(f"train {line}")
    if name == "rule_run":  # The shipped config has changed since.
        assert "Resuming" in cli(
            f"train --config rule --data.source {source} --output {name} --resume"
        )
        assert "max_epochs: 4\n" in Path(name, "config.yaml").read_text()
