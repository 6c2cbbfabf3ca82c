"""The module among Lightning's own features."""

import copy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.core import LightningDataModule
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning_setup import X, Y, loader, trained, trainer
from problems import assert_same_bits
from sklearn.datasets import load_digits

from perceptron_torch import (
    MultiLayerPerceptron,
    Perceptron,
    PerceptronModule,
    PerceptronRule,
    SigmoidPerceptron,
)

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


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


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "bf16-mixed"])
def test_half_precision_learns_digits_as_float32_does(precision):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    batches, module = (
        loader(x.float(), y, batch_size=512),
        PerceptronModule(SigmoidPerceptron(64, 10), batch_size=16),
    )
    options = {"precision": precision}
    if precision == "bf16-mixed":  # Lightning turns the cache off, but other plugins do not.

        class Caching(MixedPrecision):
            def autocast_context_manager(self):
                return torch.autocast("cpu", torch.bfloat16, cache_enabled=True)

        options = {"plugins": [Caching(precision, "cpu")]}
    trainer(10, **options).fit(module, batches)
    assert module.layer.weight.dtype == torch.float32
    assert (module.layer.predict(x.float()) == y).float().mean() > 0.96


def test_the_rule_steps_after_fabrics_setup():
    layer, expected = Perceptron(7, 3), Perceptron(7, 3)
    _, rule = Fabric(accelerator="cpu", devices=1).setup(layer, PerceptronRule(layer.parameters()))
    mistakes = rule.optimizer.step(inputs=X, targets=Y)
    assert mistakes == PerceptronRule(expected.parameters()).step(inputs=X, targets=Y) > 0
    assert_same_bits(layer.state_dict(), expected.state_dict())
