"""What the module logs and predicts."""

import pytest
import torch
from lightning_setup import KINDS, X, Y, loader, trained, trainer
from problems import assert_same_bits
from sklearn.metrics import f1_score

from perceptron_torch import (
    Perceptron,
    PerceptronModule,
    SigmoidPerceptron,
)

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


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
