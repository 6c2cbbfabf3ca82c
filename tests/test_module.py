import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning_setup import X, Y, loader, trainer
from problems import assert_same_bits
from torch.utils.data import DataLoader

from perceptron_torch import (
    MultiLayerPerceptron,
    Perceptron,
    PerceptronClassifier,
    PerceptronModule,
    SigmoidPerceptron,
)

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


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true", "16-true", "64-true"])
@pytest.mark.parametrize("batch_size", [None, 8])
def test_every_model_learns_in_every_precision(device, precision, batch_size):
    for layer in Perceptron(7, 3), SigmoidPerceptron(7, 3), MultiLayerPerceptron(7, [16], 3):
        settings = {"batch_size": batch_size, "schedule": "one_cycle"}
        module = PerceptronModule(layer, **{} if isinstance(layer, Perceptron) else settings)
        trainer(8, accelerator=device, precision=precision).fit(module, loader())
        assert (layer.predict(X) == Y).float().mean() > 0.8


@pytest.mark.parametrize("batch_size", [None, 8])
def test_a_gradient_scaler_as_on_a_gpu(batch_size):
    """Its scale starts so high that the first steps are skipped."""
    for layer in Perceptron(7, 3), SigmoidPerceptron(7, 3), MultiLayerPerceptron(7, [16], 3):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2**22))
        settings = {} if isinstance(layer, Perceptron) else {"batch_size": batch_size}
        try:
            torch.use_deterministic_algorithms(True)  # Fills uninitialised memory with NaN.
            trainer(8, plugins=[plugin]).fit(PerceptronModule(layer, **settings), loader())
        finally:
            torch.use_deterministic_algorithms(False)
        assert (layer.predict(X) == Y).float().mean() > 0.8


@pytest.mark.parametrize("kind", [Perceptron, SigmoidPerceptron])
def test_multi_label_targets(kind):
    signs = torch.where(X[:, :2] > 0, 1, -1)
    module = PerceptronModule(kind(7, 2), keep="best")
    trainer(10).fit(module, loader(y=signs), loader(y=signs))
    assert module.quality["val"].accuracy > 0.95


@pytest.mark.parametrize("kind", [Perceptron, SigmoidPerceptron])
def test_a_nan_is_named_and_leaves_the_layer_alone(kind):
    x, layer = X.clone(), kind(7, 3)
    before, x[37, 1] = copy.deepcopy(layer.state_dict()), torch.nan
    with pytest.raises(ValueError, match="row 5 contains NaN"):
        trainer(2).fit(PerceptronModule(layer), loader(x))
    assert_same_bits(layer.state_dict(), before)


def test_sgd_that_overflows_is_an_error_and_leaves_the_layer_alone():
    layer = SigmoidPerceptron(7, 3)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match="overflowed"):
        trainer(2).fit(PerceptronModule(layer, lr=1e30, weight_decay=1.0), loader())
    assert_same_bits(layer.state_dict(), before)
