"""The library on a simulated accelerator: `pytest tests/second_device_checks.py`."""

import copy
import pickle
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import pytest
import second_device
import torch
import yaml
from lightning import Trainer
from problems import Problem, assert_same_bits
from second_device import DEVICE, recorded
from sklearn.base import clone
from test_fixed_point import sparse, train
from torch.utils.data import DataLoader, TensorDataset

from perceptron_torch import (
    MultiLayerPerceptron,
    MultiLayerPerceptronClassifier,
    Perceptron,
    PerceptronClassifier,
    PerceptronModule,
    Probe,
    SigmoidPerceptron,
    SigmoidPerceptronClassifier,
    functional,
    kernels,
)
from perceptron_torch.inputs import rows
from perceptron_torch.kernels import Rule, Standardizer

ESTIMATORS = [PerceptronClassifier, SigmoidPerceptronClassifier, MultiLayerPerceptronClassifier]
MODES = [(1, "ovr"), (5, "ovr"), (3, "multilabel"), (5, "joint"), (130, "joint")]


@pytest.fixture(autouse=True)
def like_mps():
    with second_device.without_float64():
        yield


def test_the_device_refuses_what_a_real_one_would():
    x = torch.ones(2, 3, device=DEVICE)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2, dtype=torch.float64).to(DEVICE)
    for mix in torch.add, torch.matmul, lambda *both: torch.cat(both):
        with pytest.raises(RuntimeError, match="same device"):
            mix(x.T @ x, torch.ones(3, 3))
    with recorded() as recording:
        assert (x.cpu().sum(), float(x[torch.tensor([1])].sum())) == (6, 3)
    assert recording.to_host == [6, 1]


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(("units", "mode"), MODES)
def test_the_rule_equals_the_cpu(units, mode, backend):
    problem = Problem(20, 7, units, mode, weighted=True, noise=4)
    assert_same_bits(problem.train(DEVICE, backend=backend), problem.train())


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    "prepare",
    [lambda x: x.half(), lambda x: x.cpu().double().numpy(), lambda x: sparse(x.cpu())],
    ids=["float16", "float64 on the host", "sparse on the host"],
)
def test_other_rows(prepare, backend):
    problem = Problem(weighted=True)
    assert_same_bits(problem.train(DEVICE, prepare=prepare, backend=backend), problem.train())


@pytest.mark.parametrize("keeps_zeros", [False, True])
@pytest.mark.parametrize("prepare", [lambda x: x.to(DEVICE), lambda x: x, sparse])
def test_standardised_rows(prepare, keeps_zeros):
    x, y, row_weights, _ = Problem(weighted=True).data()
    center = torch.zeros(7) if keeps_zeros else torch.ones(7)
    standardizer = Standardizer(center, torch.full((7,), 0.5), limit=1.5)
    rule = Rule(0.25, 1, standardizer=standardizer, noise=2)
    on_device = replace(rule, standardizer=standardizer.to(DEVICE))
    actual = train(prepare(x), y, 3, on_device, "torch", row_weights.double(), device=DEVICE)
    assert_same_bits(actual, train(x, y, 3, rule, "reference", row_weights))


def test_a_step_on_rows_of_the_device_moves_only_single_numbers():
    problem = Problem(300, weighted=True)
    x, y, row_weights, order = (tensor.to(DEVICE) for tensor in problem.data())
    layer, rule = problem.learner(DEVICE)
    with recorded() as recording:
        rule.step(inputs=x, targets=y, sample_weight=row_weights, order=order)
        predicted = kernels.scores(x, *rule.averaged_parameters(), classify=True)
        assert predicted.device == layer.predict(x).device == DEVICE
    assert set(recording.to_host + recording.to_device) == {1}


def test_an_error_names_the_row_and_leaves_the_weights():
    x, y, _, _ = Problem().data()
    x[17, 2] = torch.nan
    layer, rule = Problem().learner(DEVICE)
    with pytest.raises(ValueError, match="row 17 contains NaN in feature 2"):
        rule.step(inputs=x.to(DEVICE), targets=y)
    assert not layer.weight.any()


def test_a_rule_goes_on_after_its_layer_has_moved():
    problem = Problem()
    (x, y, _, order), (layer, rule) = problem.data(), problem.learner()
    for device in "cpu", DEVICE, "cpu":
        layer.to(device)
        rule.step(inputs=x, targets=y, order=order)
    assert_same_bits(layer.weight.data, problem.train(epochs=3)[1])


def test_the_torch_back_end_uses_only_repeatable_operations_that_mps_has():
    with recorded() as recording:
        for units, mode in MODES:
            Problem(20, 7, units, mode, weighted=True).train(DEVICE)
        kernels.scores(torch.ones(2, 3), torch.ones(4, 3, device=DEVICE), classify=True)
    used = {operation.name().removeprefix("aten::") for operation in recording.operations}
    assert "_embedding_bag_forward_only" in used
    assert not [name for name in used if name.startswith(("index_add", "scatter", "cumsum"))]

    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    on_mps = {
        entry["func"].partition("(")[0]
        for entry in entries
        if any("MPS" in devices.split(", ") for devices in entry.get("dispatch", {}))
    }
    assert used - on_mps == set()


def test_class_means():
    x, y, _, _ = Problem().data()
    layer = Perceptron.from_class_means(x.to(DEVICE), y)
    assert layer.weight.device == DEVICE
    assert_same_bits(layer.predict(x.numpy()).cpu(), Perceptron.from_class_means(x, y).predict(x))


@pytest.mark.parametrize("make", [SigmoidPerceptron, lambda n, m: MultiLayerPerceptron(n, 5, m)])
def test_gradients_equal_those_on_the_cpu(make):
    x, y, _, _ = Problem().data()
    on_host = make(7, 3)
    on_device = copy.deepcopy(on_host).to(DEVICE)
    functional.squared_error(on_host(x), y).backward()
    functional.squared_error(on_device(x.to(DEVICE)), y.to(DEVICE)).backward()
    for actual, expected in zip(on_device.parameters(), on_host.parameters(), strict=True):
        torch.testing.assert_close(actual.grad.cpu(), expected.grad)


def blobs(count=600, features=200):
    y = torch.arange(count) % 3
    return torch.randn(count, features) + torch.randn(3, features)[y], y


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("options", [{}, {"class_weight": "balanced", "keep": "best"}])
def test_the_estimator_keeps_rows_on_the_device(kind, options):
    x, y = blobs()
    on_device = x.to(DEVICE), y.to(DEVICE)
    with recorded() as recording:
        model = kind(max_iter=2, **options).fit(*on_device)
        predicted = model.predict(on_device[0])
        assert model.predict_proba(on_device[0]).argmax(1).tolist() == y.tolist()
    assert max(recording.to_host) < x.numel() / 4  # The hidden layer's weights are the largest.
    assert torch.as_tensor(predicted).tolist() == y.tolist()


def test_mostly_zeros_and_a_stream_on_the_device():
    x, y = blobs()
    x = (x > 3.5) * x + torch.eye(3, 200)[y]
    fitted = PerceptronClassifier(max_iter=2).fit(x.to(DEVICE), y)
    assert min(fitted.score(x, y), fitted.partial_fit(x.to(DEVICE), y).score(x, y)) > 0.99


def test_the_probe_follows_its_host():
    x, y = blobs()
    probe = Probe(200, 3, memory=200)
    probe.update(x, y)  # A stream's first rows are kept on the host.
    probe.to(DEVICE)
    with recorded() as recording:
        for features, targets in zip(x.to(DEVICE).split(100), y.to(DEVICE).split(100), strict=True):
            probe.update(features, targets)
        probabilities = probe.predict_proba(x.to(DEVICE))
    assert probabilities.device == probe.weight.device == DEVICE
    assert max(recording.to_host) <= 6 * 200  # The features' sums, and never the rows.
    assert probabilities.argmax(1).tolist() == probe.cpu().predict(x).tolist() == y.tolist()


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_the_estimator_takes_float64_rows_to_its_device(kind):
    x, y = blobs()
    x, y = x.double().numpy(), y.numpy()
    with recorded() as recording:
        model = kind(max_iter=2, device=second_device.NAME).fit(x, y)
    assert sum(recording.to_device) >= x.size
    assert pickle.loads(pickle.dumps(model)).score(x, y) == 1


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_sparse_rows_and_float64_weights_reach_a_device_that_has_neither(kind, is_sparse):
    x, y = blobs()
    x, weights = x.to_sparse() if is_sparse else x, torch.rand(len(y)).double().numpy() + 1
    for options in {}, {"standardize": False}:
        model = kind(max_iter=2, device=second_device.NAME, **options).fit(x, y, weights)
        assert model.score(x, y) == 1


@pytest.mark.parametrize(
    "model",
    [
        PerceptronClassifier(),
        PerceptronClassifier(backend="torch"),
        SigmoidPerceptronClassifier(batch_size=64),
        MultiLayerPerceptronClassifier(batch_size=64, hidden_sizes=(4,)),
    ],
    ids=repr,
)
@pytest.mark.parametrize("is_stream", [False, True])
def test_wide_sparse_rows_become_dense_only_a_slab_at_a_time(model, is_stream):
    count, features, y = 1000, 30_000, torch.arange(1000) % 2
    columns = torch.stack([y, torch.randint(2, features, (count,))], dim=1).flatten()
    x = rows.csr(2 * torch.arange(count + 1), columns, torch.ones(2 * count), (count, features))
    model = clone(model).set_params(max_iter=1, device=second_device.NAME)
    with recorded() as recording:
        model.partial_fit(x, y, [0, 1]) if is_stream else model.fit(x, y)
        assert model.score(x, y) > 0.9
    assert 4 * max(recording.to_device) <= rows.SLAB_BYTES < count * features * 4


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("kind", [Perceptron, SigmoidPerceptron])
def test_the_module(kind):
    x, y = blobs()
    loader = DataLoader(TensorDataset(x, y), batch_size=100)
    module = PerceptronModule(kind(200, 3))
    trainer = Trainer(accelerator="sim", strategy="sim", max_epochs=3, barebones=True)
    with recorded() as recording:
        trainer.fit(module, loader, loader)
    assert torch.ops.aten.mm.out in recording.operations
    assert torch.cat(trainer.predict(module, loader)).tolist() == y.tolist()


@pytest.mark.parametrize("config", ["rule", "sigmoid", "mlp"])
def test_train(cli, config):
    line = f"train --config {config} --data.source iris --trainer.max_epochs 3 --output"
    with recorded() as recording:
        cli(f"{line} device --trainer.accelerator sim --trainer.strategy sim")
    assert torch.ops.aten.mm.out in recording.operations
    cli(f"{line} host --trainer.accelerator cpu")
    device, host = (Path(run, "test_predictions.csv").read_text() for run in ("device", "host"))
    assert device == host
