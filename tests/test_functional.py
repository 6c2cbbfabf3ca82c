import math

import pytest
import torch

from perceptron_torch import functional as F


def test_sigmoid_and_its_derivative_equal_the_formulas():
    f = torch.linspace(-12, 12, 101, dtype=torch.float64, requires_grad=True)
    sigma = F.bipolar_sigmoid(f)
    torch.testing.assert_close(sigma, 2 / (1 + torch.exp(-f)) - 1)
    (slope,) = torch.autograd.grad(sigma.sum(), f)
    torch.testing.assert_close(slope, 0.5 * (sigma + 1) * (1 - sigma))


def test_step_is_exactly_one_or_minus_one_with_the_sigmoids_slope():
    f = torch.tensor([-math.inf, -1e-30, 0.0, 1e-30, 0.3, math.inf], requires_grad=True)
    assert F.step(f).tolist() == [-1, -1, -1, 1, 1, 1]
    slopes = [torch.autograd.grad(g(f).sum(), f)[0] for g in (F.step, F.bipolar_sigmoid)]
    assert torch.equal(*slopes)


def test_every_form_of_target_gives_the_same_error():
    outputs, truth = torch.rand(100, 1) * 2 - 1, torch.rand(100) > 0.5
    signs = truth.float() * 2 - 1
    expected = ((outputs[:, 0] - signs) ** 2).mean()
    for targets in signs, signs[:, None], truth, truth.long(), truth.to(torch.uint8):
        torch.testing.assert_close(F.squared_error(outputs, targets), expected)
    torch.testing.assert_close(F.squared_error(outputs[:, 0], signs[:, None]), expected)


def test_class_indices_stand_for_a_sign_matrix():
    outputs = torch.tensor([[0.5, -1.0, 0.0]])
    assert F.squared_error(outputs, torch.tensor([0])) == 1.25
    assert F.squared_error(outputs, torch.tensor([[1, -1, -1]]), "sum") == 1.25


@pytest.mark.parametrize(
    ("units", "targets", "message"),
    [
        (1, [1, 2, 1], "row 1 has 2"),
        (1, [1, -1, 0], "row 2 has 0"),
        (1, [1, math.nan, 1], "row 1 has nan"),
        (3, [0, 3, 1], "row 1 has 3"),
        (3, [0, 1, -1], "row 2 has -1"),
        (3, [0, 1.5, 1], "row 1 has 1.5"),
        (3, [0, 2**32, 1], "row 1 has 4294967296"),
        (2, [[1, -1], [1, 0], [1, 1]], "row 1 has 0"),
        (3, [0, 1], r"shape \(2,\)"),
    ],
)
def test_invalid_targets_are_named(units, targets, message):
    with pytest.raises(ValueError, match=message):
        F.squared_error(torch.zeros(3, units), torch.tensor(targets))


def test_decision_lines():
    assert F.decision_line(torch.tensor([[2.0, 4.0]]), torch.tensor([-8.0])) == (-0.5, 2)
    assert F.decision_line(torch.tensor([2.0, 0.0]), -3) == (math.inf, 1.5)
    with pytest.raises(ValueError, match="no decision line"):
        F.decision_line(torch.zeros(2), 1)
