"""What the module learns, and how its settings change that."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_setup import KINDS, X, Y, loader, trained, trainer
from problems import assert_same_bits
from torch.utils.data import DataLoader

from perceptron_torch import (
    MultiLayerPerceptron,
    Perceptron,
    PerceptronClassifier,
    PerceptronModule,
    SigmoidPerceptron,
    SigmoidPerceptronClassifier,
)
from perceptron_torch.layers import is_untrained

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize("keep", ["last", "average", "best"])
def test_the_kept_weights_equal_the_estimators_and_are_the_ones_judged(device, keep, tmp_path):
    options = {"keep": keep, "margin": 2, "patience": 3}
    expected = PerceptronClassifier(**options, shuffle=False).fit(X, Y)
    layer, saver = Perceptron(7, 3), ModelCheckpoint(tmp_path)
    module, fitter = (
        PerceptronModule(layer, **options),
        trainer(100, accelerator=device, callbacks=[saver], enable_checkpointing=True),
    )
    fitter.fit(module, loader(), loader())

    torch.testing.assert_close(layer.weight.detach(), torch.from_numpy(expected.coef_))
    assert layer.weight.requires_grad
    assert module.stop_reason == expected.stop_reason_ == "plateau"
    assert [epoch["mistakes"] for epoch in module.history] == expected.mistakes_.tolist()
    accuracy = pytest.approx(expected.score(X, Y))
    assert module.history[-1]["validation_accuracy"] == accuracy
    assert fitter.test(module, loader(), verbose=False)[0]["test_accuracy"] == accuracy
    assert module.quality["test"].confusion.sum(1).tolist() == Y.bincount().tolist()
    restored = PerceptronModule.load_from_checkpoint(
        saver.best_model_path, "cpu", layer=Perceptron(7, 3), weights_only=True
    )
    assert fitter.global_step > 0 and torch.equal(restored.layer.weight, layer.weight)


@pytest.mark.parametrize("batch_size", [50, 301, 1500])
@pytest.mark.parametrize("classes", [2, 3])
def test_the_default_rule_is_the_estimators_at_any_batch_size(batch_size, classes):
    x, y = torch.randn(1500, 30) * torch.logspace(-2, 2, 30) + 5, torch.arange(1500) % classes
    x[:, 0], x[:, 1], x[77, 1] = x[:, 0] + 0.02 * y, 0, 3  # Feature 1 is filled once.
    expected = PerceptronClassifier(shuffle=False, patience=None, max_iter=6).fit(x, y)
    module = PerceptronModule(Perceptron(30, len(expected.coef_)), patience=None)
    batches = list(zip(x.split(batch_size), y.split(batch_size), strict=True))
    trainer(6).fit(module, DataLoader(batches, batch_size=None))
    assert_same_bits(module.layer.state_dict(), expected.layer_.state_dict())


@pytest.mark.parametrize("kind", [Perceptron, SigmoidPerceptron])
def test_the_validation_loader_ends_training_and_without_one_the_epochs_are_fixed(kind):
    y = torch.arange(6000) % 3
    x = torch.randn(6000, 200) + 0.06 * torch.randn(3, 200)[y]
    training, validation = (
        loader(x[part], y[part], batch_size=200) for part in (slice(4000), slice(4000, None))
    )
    settings = {} if kind is Perceptron else {"batch_size": 16}
    judged, unjudged = (PerceptronModule(kind(200, 3), **settings) for _ in range(2))
    trainer(50).fit(judged, training, [validation, training])
    trainer(50).fit(unjudged, training)
    assert judged.stop_reason == "plateau" and len(judged.history) < 10
    assert (unjudged.stop_reason, len(unjudged.history)) == ("epoch_limit", 10)
    accuracy = (judged.layer.predict(x[4000:]) == y[4000:]).float().mean()
    assert judged.history[-1]["validation_accuracy"] == pytest.approx(float(accuracy))


def test_an_epoch_without_updates_ends_training_with_separating_weights():
    y = X[:, 0] + X[:, 1] > 0.5
    module = PerceptronModule(Perceptron(7, 1), margin=None, patience=None)
    trainer(500).fit(module, loader(y=y))
    assert module.stop_reason == "converged" and torch.equal(module.layer.predict(X) > 0, y)


@pytest.mark.parametrize("kind", [Perceptron, SigmoidPerceptron])
def test_three_epochs_and_three_more_equal_six(kind):
    halves = PerceptronModule(kind(7, 3), patience=None)
    whole = copy.deepcopy(halves)
    trainer(3).fit(halves, loader())
    trainer(3).fit(halves, loader())
    trainer(6).fit(whole, loader())
    assert_same_bits(halves.layer.state_dict(), whole.layer.state_dict())


def test_cutting_batches_into_steps_equals_plain_sgd():
    layer = SigmoidPerceptron(7, 3)
    plain = copy.deepcopy(layer)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9)
    for x, y in loader(batch_size=20):
        optimizer.zero_grad()
        ((plain(x) - (2 * torch.eye(3)[y] - 1)) ** 2).sum(1).mean().backward()
        optimizer.step()
    for cut, batch_size in (None, 20), (20, 100):
        module = PerceptronModule(copy.deepcopy(layer), lr=0.1, batch_size=cut)
        trainer(1).fit(module, loader(batch_size=batch_size))
        torch.testing.assert_close(module.layer.state_dict(), plain.state_dict())


def test_sgd_that_overflows_is_an_error_and_leaves_the_layer_alone():
    layer = SigmoidPerceptron(7, 3)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match="overflowed"):
        trainer(2).fit(PerceptronModule(layer, lr=1e30, weight_decay=1.0), loader())
    assert_same_bits(layer.state_dict(), before)


@pytest.mark.parametrize(
    ("layer", "settings", "message"),
    [
        (Perceptron(7, 3), {"weight_decay": 10}, "weight_decay=10 has no effect on the rule"),
        (Perceptron(7, 3), {"method": "sgd", "margin": 1}, "margin=1 has no effect on SGD"),
        (SigmoidPerceptron(7, 3), {"multiclass": "banana"}, "multiclass must be"),
        (SigmoidPerceptron(7, 3), {"mix_every": 4}, "no effect"),
        (Perceptron(7, 3), {"class_weight": {3: 2}}, "names 3, but the classes are"),
        (MultiLayerPerceptron(7, 4, 3), {"method": "rule"}, "hidden layers"),
    ],
)
def test_a_setting_without_effect_is_an_error(layer, settings, message):
    with pytest.raises(ValueError, match=message):
        PerceptronModule(layer, **settings)


def test_method_chooses_the_learner():
    by_rule = trained(SigmoidPerceptron(7, 3), loader(), method="rule")
    by_sgd = trained(Perceptron(7, 3), loader(), method="sgd")
    assert "mistakes" in by_rule.history[-1] and "loss" in by_sgd.history[-1]
    assert all((each.layer.predict(X) == Y).float().mean() > 0.8 for each in (by_rule, by_sgd))


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_layer_is_the_start(kind):
    x = X * 100 + 30
    first = trained(kind(7, 3), loader(x), 10)
    second = trained(first.layer, loader(x[:32], Y[:32]), 1)
    assert torch.cosine_similarity(first.layer.weight, second.layer.weight).min() > 0.97


@pytest.mark.filterwarnings("ignore:the model is no better")  # When standardised, at this rate.
def test_a_given_rate_takes_the_rows_as_they_are_in_the_estimator_and_the_module():
    x, settings = 3 * X + 1, {"lr": 0.01, "batch_size": 20, "schedule": "constant"}
    start = SigmoidPerceptron(7, 3)
    weight, bias = (tensor.detach().numpy() for tensor in start.parameters())

    def estimators_weight(**more):
        model = SigmoidPerceptronClassifier(**settings, **more, shuffle=False, max_iter=2)
        return torch.from_numpy(model.fit(x, Y, coef_init=weight, intercept_init=bias).coef_)

    as_given = estimators_weight(standardize=False)
    torch.testing.assert_close(estimators_weight(), as_given)
    torch.testing.assert_close(
        trained(start, loader(x, batch_size=100), 2, **settings).layer.weight, as_given
    )
    assert not torch.allclose(estimators_weight(standardize=True), as_given, atol=1e-3)


def test_a_layer_is_untrained_only_while_all_its_first_weights_are():
    layer = SigmoidPerceptron(20, 3)
    assert is_untrained(copy.deepcopy(layer).double())
    layer.weight.data[2, 19] += 0.01  # Pixels that are always 0 leave many weights as they were.
    assert not is_untrained(layer)
