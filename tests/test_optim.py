import copy
import io

import numpy as np
import pytest
import torch
from problems import Problem, assert_same_bits
from torch import nn

from perceptron_torch import MultiLayerPerceptron, Perceptron, PerceptronRule


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_worked_example(device, backend):
    layer = Perceptron(2, 1, device=device)
    layer.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)})
    x = torch.tensor([2.0, 3.0], device=device)
    assert (layer.scores(x).item(), layer(x).item()) == (6, 1)
    assert PerceptronRule(layer.parameters(), backend=backend).step(inputs=x, targets=-1) == 1
    assert [*layer.weight[0].tolist(), layer.bias.item()] == pytest.approx([0.96, 0.94, 0.98])


def test_each_row_sees_the_updates_before_it():
    layer = Perceptron(1, 1)
    rule = PerceptronRule(layer.parameters(), lr=0.5)
    assert rule.step(inputs=np.ones((2, 1)), targets=[1, 1]) == 1
    assert (layer.weight.item(), layer.bias.item()) == (1, 1)


def test_the_average_is_the_mean_of_the_weights_after_each_row():
    problem = Problem(dtype=torch.float64)
    (x, y, _, _), (layer, rule) = problem.data(), problem.learner()
    history = []
    for row, target in zip(x, y, strict=True):
        rule.step(inputs=row, targets=target)
        history.append(copy.deepcopy(layer.state_dict()))
    means = {name: torch.stack([state[name] for state in history]).mean(0) for name in history[0]}
    torch.testing.assert_close(rule.averaged_state_dict(), means)


def test_the_average_counts_changes_from_outside_and_loading_it_is_harmless():
    problem = Problem(dtype=torch.float64)
    (x, y, _, _), (layer, rule) = problem.data(), problem.learner()
    history = []
    for place, (row, target) in enumerate(zip(x, y, strict=True)):
        rule.step(inputs=row, targets=target)
        history.append(layer.weight.data.clone())
        if place % 10 == 9:
            layer.load_state_dict(average := rule.averaged_state_dict())
            assert_same_bits(rule.averaged_state_dict(), average)
        if place == 24:
            layer.weight.data *= 3
    torch.testing.assert_close(rule.averaged_parameters()[0], torch.stack(history).mean(0))


@pytest.mark.parametrize("margin", [None, "auto"])
@pytest.mark.parametrize("units", [1, 3])
def test_skipped_rows_are_absent(margin, units):
    problem = Problem(units=units, margin=margin)
    (x, y, _, _), present = problem.data(), torch.arange(50) % 4 > 0
    spoiled, y = x.where(present[:, None], torch.nan), y.flatten()
    averages = []
    for arguments in [
        {"inputs": x[present], "targets": y[present]},
        {"inputs": spoiled, "targets": y.where(present, -100)},
        {"inputs": spoiled, "targets": y, "sample_weight": present},
    ]:
        rule = problem.learner()[1]
        rule.step(**arguments)
        rule.step(inputs=x, targets=y, sample_weight=torch.zeros(50))
        averages.append(rule.averaged_parameters())
    assert_same_bits(averages[1:], [averages[0]] * 2)


def test_the_automatic_margin_follows_the_rows_and_the_rate():
    x, y, _, _ = Problem(rows=200).data()
    x = (x >= 0) * 2.0 - 1  # Each row's squared length is 7, so one update is 2 · lr · 7.
    (layer, rule), (twin, explicit) = (Problem(margin=m).learner() for m in ("auto", 3 * 3.5))
    assert rule.step(inputs=x, targets=y) == explicit.step(inputs=x, targets=y)
    assert_same_bits(layer.weight, twin.weight)


def test_state_survives_saving_and_follows_a_scheduler():
    problem = Problem()
    x, y, _, _ = problem.data()
    (layer, rule), (twin, twin_rule) = problem.learner(), problem.learner()
    scheduler = torch.optim.lr_scheduler.StepLR(rule, 1, gamma=0.5)
    rule.step(inputs=x, targets=y)
    scheduler.step()
    torch.save(rule.state_dict(), file := io.BytesIO())
    twin_rule.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    twin.load_state_dict(layer.state_dict())
    assert twin_rule.param_groups[0]["lr"] == 0.125
    assert rule.step(inputs=x, targets=y) == twin_rule.step(inputs=x, targets=y)
    assert_same_bits(twin_rule.averaged_parameters(), rule.averaged_parameters())
    with pytest.raises(ValueError, match="shape"):
        Problem(features=9).learner()[1].load_state_dict(rule.state_dict())


def test_a_head_leaves_its_encoder_alone_and_a_stale_backward_fails():
    encoder, head = nn.Linear(3, 4), Perceptron(4, 1)
    features = encoder(torch.randn(2, 10, 3))
    stale = head(features).sum()
    assert PerceptronRule(head.parameters()).step(inputs=features, targets=torch.ones(2, 10)) > 0
    assert encoder.weight.grad is None and head.weight.grad is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def spoiled(x, value):
    x = x.clone()
    x[41, 2] = value
    return x


@pytest.mark.parametrize("units", [1, 3])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"inputs": spoiled(x, torch.nan)}, "row 41 contains NaN in feature 2"),
        (lambda x, y: {"inputs": spoiled(x, -torch.inf)}, "row 41 contains infinity"),
        (lambda x, y: {"inputs": spoiled(x, torch.nan).to_sparse()}, "row 41 contains NaN"),
        (lambda x, y: {"inputs": x * 1e30}, "overflowed"),
        (lambda x, y: {"inputs": x[:, 1:]}, "7 features"),
        (lambda x, y: {"inputs": x[:0], "targets": y[:0]}, "no rows"),
        (lambda x, y: {"targets": y + 5}, "row 0 has"),
        (lambda x, y: {"sample_weight": -torch.ones(50)}, "row 0 has -1"),
        (lambda x, y: {"order": torch.tensor([0, 50])}, "row numbers from 0 to 49"),
        (lambda x, y: {"order": torch.tensor([-1])}, "row numbers"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(device, units, change, message):
    problem = Problem(units=units)
    x, y = (tensor.to(device) for tensor in problem.data()[:2])
    layer, rule = problem.learner(device)
    with torch.inference_mode():
        rule.step(inputs=x, targets=y)
    before = copy.deepcopy([layer.state_dict(), rule.state_dict()["state"]])
    with pytest.raises(ValueError, match=message):
        rule.step(**{"inputs": x, "targets": y, **change(x, y)})
    assert_same_bits([layer.state_dict(), rule.state_dict()["state"]], before)


def test_a_few_wide_sparse_rows_are_undone_too():
    layer, x = Perceptron(1000, 3), torch.zeros(2, 1000)
    x[0, 5], x[1, 700] = 1, torch.nan
    with pytest.raises(ValueError, match="row 1 contains NaN in feature 700"):
        PerceptronRule(layer.parameters()).step(inputs=x.to_sparse(), targets=[1, 2])
    assert not layer.weight.any() and not layer.bias.any()


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (MultiLayerPerceptron(2, [3], 1), {}, "one layer's weight"),
        (Perceptron(2, 1), {"lr": -1}, "lr"),
        (Perceptron(2, 1), {"margin": float("nan")}, "margin"),
        (Perceptron(2, 1), {"multiclass": "ovo"}, "multiclass"),
    ],
)
def test_bad_settings(layer, options, message):
    with pytest.raises(ValueError, match=message):
        PerceptronRule(layer.parameters(), **options)
