"""What format version 1 stored opens with the same weights, and can be trained further."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning_setup import X, Y, loader, trainer

from perceptron_torch import Perceptron, PerceptronModule, PerceptronRule, SigmoidPerceptron, load

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

FOLDER = Path(__file__).with_name("fixtures") / "version_1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def assert_expected(weight, name, tolerance=2e-4):
    np.testing.assert_allclose(torch.as_tensor(weight).detach(), EXPECTED[name], atol=tolerance)


def assert_goes_on(weight, name):
    """Today's defaults lead nearly the way that version 1 went."""
    both = torch.as_tensor(weight).detach().flatten(), torch.tensor(EXPECTED[name]).flatten()
    assert torch.cosine_similarity(*both, dim=0) > 0.9


def test_a_pickled_estimator():
    model = pickle.loads((FOLDER / "estimator.pickle").read_bytes())
    assert_expected(model.coef_, "estimator")
    with pytest.raises(ValueError, match="version 1"):
        model.predict_proba(X)
    assert_goes_on(model.partial_fit(X, Y).coef_, "estimator_after_partial_fit")
    assert model.n_iter_ == 4 and (model.predict_proba(X).argmax(1) == model.predict(X)).all()


def test_an_optimizers_state():
    saved, layer = torch.load(FOLDER / "rule.pt"), Perceptron(7, 3)
    rule = PerceptronRule(layer.parameters())
    rule.load_state_dict(saved["rule"])
    layer.load_state_dict(saved["layer"])
    assert_expected(rule.averaged_parameters()[0], "rule")
    rule.step(inputs=X, targets=Y)
    assert_expected(rule.averaged_parameters()[0], "rule_after_step")


@pytest.mark.parametrize(
    ("name", "kind"), [("perceptron", Perceptron), ("sigmoid", SigmoidPerceptron)]
)
def test_a_modules_checkpoint(name, kind):
    path = FOLDER / f"{name}.ckpt"
    for options in {}, {"layer": kind(7, 3)}:
        module = PerceptronModule.load_from_checkpoint(path, **options)
        assert type(module.layer) is kind
        assert_expected(module.layer.weight, name)
    trainer(4).fit(module, loader(batch_size=50), ckpt_path=path)
    assert_goes_on(module.layer.weight, f"{name}_resumed")


@pytest.mark.parametrize("name", ["rule_run", "mlp_run", "sparse_run"])
def test_a_runs_folder(cli, name):
    shutil.copytree(FOLDER / name, name)
    Path("rows").write_text("".join(f"{i % 3} {1 + i % 4}:1 {5 + i % 3}:2\n" for i in range(60)))
    line = f"train --config {name}/config.yaml --resume true --trainer.max_epochs"
    for key, value in [
        ("model.standardize", "true"),
        ("model.class_weight", "balanced"),
        ("trainer.accumulate_grad_batches", "2"),
    ]:
        assert f"{key} was" in cli(f"{line} 4 --{key} {value}", status=1)
    assert "Resuming" in cli(f"{line} 4")
    assert_goes_on(next(load(name).layer.parameters()), f"{name}_resumed")
    assert load(name).temperature > 0
    assert "Resuming" in cli(f"{line} 5")


def test_a_run_with_a_pocket(cli):
    Path("old").mkdir()
    shutil.copy(FOLDER / "and_run.ckpt", "old/checkpoint.ckpt")
    line = "train --data.source and --model.margin 50 --model.keep best --resume true --output"
    assert "Resuming" in cli(f"{line} old --model.standardize false")
    cli(f"{line} new")
    assert torch.equal(load("old").layer.weight, load("new").layer.weight)
