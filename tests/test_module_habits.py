"""The module among Lightning's own features."""

import copy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.core import LightningDataModule
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger
from lightning_setup import X, Y, loader, trainer
from problems import assert_same_bits
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from perceptron_torch import MultiLayerPerceptron, Perceptron, PerceptronModule, SigmoidPerceptron

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
KINDS = [Perceptron, SigmoidPerceptron]


def trained(layer, batches, epochs=3, **settings):
    module = PerceptronModule(copy.deepcopy(layer), **settings)
    trainer(epochs).fit(module, batches)
    return module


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
def test_row_weights_class_weights_and_skipped_rows(kind):
    layer, whole = kind(7, 3), {"batch_size": 200}
    by_class = trained(layer, loader(), class_weight={1: 4.0})
    by_row = trained(layer, loader(X, Y, torch.where(Y == 1, 4.0, 1.0)))
    torch.testing.assert_close(by_class.layer.weight, by_row.layer.weight)
    assert not torch.allclose(by_row.layer.weight, trained(layer, loader()).layer.weight)

    present = torch.arange(200) % 3 > 0
    expected = trained(layer, loader(X[present], Y[present], **whole)).layer.weight
    spoiled = X.where(present[:, None], torch.nan)
    for batch in (spoiled, Y.where(present, -100)), (spoiled, Y, present.float()):
        torch.testing.assert_close(trained(layer, loader(*batch, **whole)).layer.weight, expected)


def test_each_test_loader_has_its_own_figures():
    module = trained(Perceptron(7, 3), loader())
    guess = module.layer.predict(X)
    results = trainer(1).test(module, [loader(y=guess), loader(y=(guess + 1) % 3)], verbose=False)
    assert [results[i][f"test_accuracy/dataloader_idx_{i}"] for i in (0, 1)] == [1, 0]
    assert module.quality["test/dataloader_idx_1"].accuracy == 0


def test_logged_figures():
    module, y = trained(SigmoidPerceptron(7, 3), loader()), Y.where(torch.arange(200) > 60, 0)
    (logged,) = trainer(1).validate(module, loader(y=y), verbose=False)
    guess, outputs = module.layer.predict(X), module.layer(X).detach()
    assert logged["val_macro_f1"] == pytest.approx(f1_score(y, guess, average="macro"))
    assert logged["val_accuracy"] == pytest.approx(f1_score(y, guess, average="micro"))
    assert abs(logged["val_macro_f1"] - logged["val_accuracy"]) > 1e-3
    loss = (outputs - (2 * torch.eye(3)[y] - 1)).square().sum(1).mean()
    assert logged["val_loss"] == pytest.approx(float(loss))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("units", [1, 2])
@pytest.mark.parametrize("write", [lambda y: y, torch.Tensor.long, lambda y: 2 * y.long() - 1])
def test_predictions_are_written_as_the_labels_were(kind, units, write):
    y = write((X[:, :units] > 0).squeeze(1))
    predicted = torch.cat(trainer(1).predict(trained(kind(7, units), loader(y=y), 6), loader(y=y)))
    assert predicted.dtype == y.dtype and (predicted == y).float().mean() > 0.9


def test_deterministic_validation_of_many_classes_needs_little_memory():
    x, y = torch.randn(4096, 4), torch.arange(4096) % 1000
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            validator = trainer(1, deterministic=True)
            validator.validate(PerceptronModule(Perceptron(4, 1000)), loader(x, y, batch_size=4096))
    finally:
        torch.use_deterministic_algorithms(False)
    assert max(event.cpu_memory_usage for event in profile.events()) < 64 << 20


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(Perceptron, {}), (SigmoidPerceptron, {}), (SigmoidPerceptron, {"batch_size": 8})],
)
def test_max_steps(kind, settings):
    module, fitter = PerceptronModule(kind(7, 3), **settings), trainer(9, max_steps=10)
    fitter.fit(module, loader())
    assert fitter.global_step == 10 and module.stop_reason == "epoch_limit"
    assert len(module.history) == (1 if settings else 2)
    assert (module.layer.predict(X) == Y).float().mean() > 0.6


def test_gradient_accumulation_equals_larger_batches():
    layer = SigmoidPerceptron(7, 3)
    module = PerceptronModule(copy.deepcopy(layer), lr=0.1)
    trainer(2, accumulate_grad_batches=4).fit(module, loader(batch_size=10))
    expected = trained(layer, loader(batch_size=40), 2, lr=0.1)
    torch.testing.assert_close(module.layer.weight, expected.layer.weight)


def test_validation_within_an_epoch_sees_the_weights_so_far():
    seen = []

    class Watching(PerceptronModule):
        def on_validation_epoch_start(self):
            seen.append(self.layer.weight.detach().clone())

    module = Watching(Perceptron(7, 3), margin=1)
    trainer(1, val_check_interval=2, num_sanity_val_steps=0).fit(
        module, loader(batch_size=50), loader()
    )
    half = trained(Perceptron(7, 3), loader(X[:100], Y[:100]), 1, margin=1)
    whole = trained(Perceptron(7, 3), loader(), 1, margin=1)
    assert_same_bits(seen, [half.layer.weight.data, whole.layer.weight.data])
    assert len(module.history) == 1


@pytest.mark.parametrize(
    "layer",
    [Perceptron(7, 3, bias=False), SigmoidPerceptron(7, 3), MultiLayerPerceptron(7, 4, 3, "relu")],
)
def test_a_checkpoint_rebuilds_its_layer_and_refuses_another(layer, tmp_path):
    module, saver = PerceptronModule(layer, patience=7), ModelCheckpoint(tmp_path)
    logger = CSVLogger(tmp_path)
    trainer(2, callbacks=[saver], enable_checkpointing=True, logger=logger).fit(module, loader())
    assert "patience: 7" in Path(logger.log_dir, "hparams.yaml").read_text()
    path = Path(saver.best_model_path)
    restored = PerceptronModule.load_from_checkpoint(path, weights_only=True)
    assert repr(restored.layer) == repr(layer) and restored.settings.patience == 7
    assert_same_bits(restored(X), module(X))
    for other in MultiLayerPerceptron(7, 4, 3), Perceptron(7, 3), SigmoidPerceptron(8, 3):
        with pytest.raises(ValueError, match=r"holds the layer|hidden layers"):
            PerceptronModule.load_from_checkpoint(path, layer=other)

    weight = next(layer.parameters()).detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    with pytest.raises(ValueError, match="damaged"):
        PerceptronModule.load_from_checkpoint(path)


def test_dict_batches_through_a_frozen_encoder():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(7, 16), nn.BatchNorm1d(16), nn.Dropout())

        def forward(self, tokens, mask):
            return self.body(tokens * mask), "more"

    encoder = Encoder()
    before = copy.deepcopy(encoder.state_dict())
    rows = [{"tokens": x, "mask": torch.ones(7), "labels": y} for x, y in zip(X, Y, strict=True)]
    module = trained(Perceptron(16, 3), DataLoader(rows, 200), encoder=encoder)
    assert_same_bits(encoder.state_dict(), before)
    features = [{"x": x, "y": y, "id": 0} for x, y in zip(encoder.body(X).detach(), Y, strict=True)]
    expected = trained(Perceptron(16, 3), DataLoader(features, 200))
    assert_same_bits(module.layer.weight, expected.layer.weight)


@pytest.mark.parametrize("kind", KINDS)
def test_a_loader_that_can_be_read_once(kind):
    class Once(IterableDataset):
        rows = zip(X.repeat(5, 1) * 1e-3 + 4, Y.repeat(5), strict=True)

        def __iter__(self):
            return self.rows

    module = trained(kind(7, 3), DataLoader(Once(), 40), epochs=3)
    assert len(module.history) == 1
    assert (module.layer.predict(X * 1e-3 + 4) == Y).float().mean() > 0.85


@pytest.mark.filterwarnings("ignore:.*fork")
def test_reading_ahead_leaves_persistent_workers_their_first_epoch():
    batches = loader(num_workers=1, persistent_workers=True)
    assert_same_bits(
        *(trained(Perceptron(7, 3), each).layer.weight for each in (batches, loader()))
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_layer_is_the_start(kind):
    x = X * 100 + 30
    first = trained(kind(7, 3), loader(x), 10)
    second = trained(first.layer, loader(x[:32], Y[:32]), 1)
    assert torch.cosine_similarity(first.layer.weight, second.layer.weight).min() > 0.97


class Data(LightningDataModule):
    def train_dataloader(self):
        return loader()


def test_lightning_cli(cli):
    arguments = [
        "--model.layer=perceptron_torch.Perceptron",
        "--model.layer.in_features=7",
        "--model.layer.out_features=3",
        "--model.margin=2",
        "--trainer.max_epochs=2",
        "--trainer.accelerator=cpu",
        "--trainer.enable_progress_bar=false",
    ]
    with mock.patch.object(sys, "argv", ["program"]):
        assert LightningCLI(BoringModel, args=[], run=False).model is not None
        ran = LightningCLI(PerceptronModule, Data, args=["fit", *arguments])
    restored = PerceptronModule.load_from_checkpoint(
        ran.trainer.checkpoint_callback.best_model_path
    )
    assert restored.settings.margin == 2
    assert_same_bits(
        restored.layer.weight, trained(Perceptron(7, 3), loader(), 2, margin=2).layer.weight
    )
