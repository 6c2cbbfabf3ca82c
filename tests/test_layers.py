import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from perceptron_torch import MultiLayerPerceptron, Perceptron, SigmoidPerceptron, functional


@pytest.fixture(params=["step", "sigmoid", "mlp"])
def layer(request):
    if request.param == "mlp":
        return MultiLayerPerceptron(4, [5, 6], 3, activation="relu")
    layer = (Perceptron if request.param == "step" else SigmoidPerceptron)(4, 3)
    layer.load_state_dict(nn.Linear(4, 3).state_dict())
    return layer


def test_leading_dimensions_dtypes_and_copies(layer, device):
    x, layer = torch.randn(2, 5, 4, device=device), layer.to(device)
    assert layer(x).shape == layer.scores(x).shape == (2, 5, 3)
    assert torch.equal(layer.predict(x.double()), layer.scores(x).argmax(-1))
    assert torch.equal(layer(x.double().cpu().numpy()), layer(x))
    assert layer.predict(x[0, 0]).shape == ()
    assert layer(x.half()).dtype == torch.float32
    assert copy.deepcopy(layer).double()(x).dtype == torch.float64
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16


def test_compiles_and_exports_as_one_graph(layer):
    x, y = torch.randn(7, 4), torch.randint(3, (7,))

    def run(x):
        return layer(x), layer.predict(x), functional.squared_error(layer(x), y)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), run(x))
    torch.testing.assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_layers_before_it_get_a_gradient(layer):
    model = nn.Sequential(nn.Linear(2, 4), layer)
    functional.squared_error(model(torch.randn(8, 2)), torch.randint(3, (8,))).backward()
    assert model[0].weight.grad.abs().sum() > 0


def test_bad_rows_are_named(layer):
    with pytest.raises(ValueError, match=r"4 features, got \(2, 5\)"):
        layer(torch.zeros(2, 5))
    with pytest.raises(ValueError, match="row 1 contains NaN in feature 2"):
        layer.predict(torch.tensor([[0, 0, 0, 0], [0, 0, torch.nan, 0]]))


def test_zero_weights_give_minus_one_and_the_first_class():
    assert Perceptron(2, 1)(torch.ones(1, 2)).item() == -1
    assert Perceptron(2, 3).predict(torch.ones(1, 2)).item() == 0


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("sparse", [False, True])
def test_minimum_distance_picks_the_nearest_mean(classes, sparse):
    x, y = torch.randn(200, 3, dtype=torch.float64), torch.arange(200) % classes
    nearest = torch.cdist(x, torch.stack([x[y == k].mean(0) for k in range(classes)])).argmin(1)
    layer = Perceptron.from_class_means(x.to_sparse() if sparse else x, y)
    assert torch.equal(layer.predict(x).clamp(min=0), nearest)


def test_minimum_distance_needs_rows_of_every_class():
    with pytest.raises(ValueError, match="class 0 has no rows"):
        Perceptron.from_class_means(torch.randn(3, 2), torch.ones(3))


def test_the_layer_and_optimizer_load_nothing_heavy():
    program = """
import sys
from perceptron_torch import Perceptron, PerceptronRule
PerceptronRule(Perceptron(2, 1).parameters())
assert not {"lightning", "sklearn", "numba", "torch._dynamo"} & set(sys.modules)
from perceptron_torch import PerceptronClassifier
PerceptronClassifier().fit([[0.0], [1.0]], [0, 1])
assert not {"lightning", "torchmetrics", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
