"""The batches and loaders that the module takes."""

import copy

import pytest
import torch
from lightning_setup import KINDS, X, Y, loader, trained, trainer
from problems import assert_same_bits
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from perceptron_torch import (
    Perceptron,
    PerceptronModule,
    SigmoidPerceptron,
)

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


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


@pytest.mark.parametrize("kind", [Perceptron, SigmoidPerceptron])
def test_multi_label_targets(kind):
    signs = torch.where(X[:, :2] > 0, 1, -1)
    module = PerceptronModule(kind(7, 2), keep="best")
    trainer(10).fit(module, loader(y=signs), loader(y=signs))
    assert module.quality["val"].accuracy > 0.95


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


@pytest.mark.parametrize("kind", [Perceptron, SigmoidPerceptron])
def test_a_nan_is_named_and_leaves_the_layer_alone(kind):
    x, layer = X.clone(), kind(7, 3)
    before, x[37, 1] = copy.deepcopy(layer.state_dict()), torch.nan
    with pytest.raises(ValueError, match="row 5 contains NaN"):
        trainer(2).fit(PerceptronModule(layer), loader(x))
    assert_same_bits(layer.state_dict(), before)


def test_the_pocket_refuses_an_iterator_at_the_start():
    with pytest.raises(ValueError, match="reads the rows again"):
        trained(Perceptron(7, 3), iter(list(loader())), keep="best")
