"""Traces, and the configs for homework."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from problems import Problem

from perceptron_torch import MultiLayerPerceptron, Perceptron, SigmoidPerceptron, load, trace
from perceptron_torch.functional import squared_error
from perceptron_torch.report import style


def test_the_worked_examples_trace(cli):
    layer = Perceptron(2, 1)
    layer.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)})
    (visit,) = visits = trace(layer, [[2.0, 3.0]], [-1], lr=0.01)
    assert (visit.score, visit.output, visit.target, visit.update) == (6, 1, -1, -0.02)
    assert (visit.weights, visit.bias, layer.bias.item()) == ((0.96, 0.94), 0.98, 1)
    assert "<td>0.96</td>" in visits._repr_html_()
    assert "0.96  0.94  0.98" in cli("train --config worked_example --output run")
    assert pd.read_csv("run/updates.csv").iloc[-1][["w1", "w2", "b"]].tolist() == [0.96, 0.94, 0.98]


@pytest.mark.parametrize("mode", ["joint", "ovr", "multilabel"])
def test_a_trace_ends_where_the_rule_does(mode):
    problem = Problem(rows=20, mode=mode, margin=1)
    (x, y, _, _), (layer, rule) = problem.data(), problem.learner()
    visits = trace(layer, x, y, 0.25, 2, 1, rule.defaults["multiclass"])
    updates = rule.step(inputs=x, targets=y) + rule.step(inputs=x, targets=y)
    assert torch.equal(torch.tensor(visits[-1].weights), layer.weight)
    assert torch.equal(torch.tensor([visit.update for visit in visits]).sum(0), layer.bias)
    assert sum(any(visit.update) for visit in visits) == updates


def test_the_trace_of_a_default_run_has_its_updates(cli):
    cli("train --data.source iris --trace --trainer.max_epochs 2 --output run")
    lines = pd.read_csv("run/updates.csv")
    updates = lines.filter(like="update").any(axis=1).groupby(lines.epoch).sum()
    assert updates.tolist() == pd.read_csv("run/epochs.csv").mistakes.tolist()
    visited = lines.groupby("epoch").row.agg(set)
    trained = json.loads(Path("run/metrics.json").read_text())["rows"]["train"]
    assert (
        visited[1] == visited[2] and trained / 2 < len(visited[1]) < trained
    )  # Some are held out.
    assert "trace needs" in cli("train --config mlp --trace true", status=1)


def test_the_worked_examples_trace_for_a_sigmoid():
    layer = SigmoidPerceptron(2, 1)
    layer.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)})
    (visit,) = trace(layer, [[2.0, 3.0]], [-1], lr=0.01)
    expected = 0.995055, 0.004933, -0.00019683
    assert (visit.output, visit.slope, visit.update) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="no effect on a sigmoid"):
        trace(layer, [[2.0, 3.0]], [-1], margin=1)
    with pytest.raises(ValueError, match="trace needs a Perceptron"):
        trace(MultiLayerPerceptron(2, 3, 1), [[2.0, 3.0]], [-1])


@pytest.mark.parametrize(("units", "bias"), [(1, True), (3, True), (3, False)])
def test_a_sigmoids_trace_ends_where_autograd_does(units, bias):
    layer, x, y = SigmoidPerceptron(4, units, bias), torch.randn(6, 4), torch.arange(6) % 2
    visits, sgd = trace(layer, x, y, lr=0.3, epochs=2), torch.optim.SGD(layer.parameters(), 0.3)
    for row in [*range(6)] * 2:
        sgd.zero_grad()
        squared_error(layer(x[[row]]), y[[row]]).backward()
        sgd.step()
    torch.testing.assert_close(torch.tensor(visits[-1].weights), layer.weight.squeeze(0))


def test_the_worked_example_leads_with_its_trace_and_shows_both_lines(cli):
    with mock.patch.object(style, "png", wraps=style.png) as png:
        printed = cli("train --config worked_example --animate --output run")
    assert printed.index("0.96  0.94  0.98") < printed.index("Stopped after")
    assert not any(word in printed for word in ("log loss", "AUC", "Warning"))
    ax = next(call.args[0] for call in png.call_args_list if call.args[0].get_xlabel() == "x1")
    after, before = ax.lines
    assert before.get_label() == "before: x2 = -1 · x1 − 1"
    assert after.get_label() == "after training: x2 = -1.021 · x1 − 1.043"
    bottom, top = ax.get_ylim()
    assert all(
        np.mean((bottom < y) & (y < top)) > 0.3 for y in (before.get_ydata(), after.get_ydata())
    )
    with Image.open("run/updates.gif") as animation:
        assert animation.n_frames == 2


def test_the_textbook_config_learns_every_row_of_a_truth_table(cli):
    Path("and.csv").write_text("a,b,y\n0,0,0\n0,1,0\n1,0,0\n1,1,1\n")
    assert "4 train" in cli("train --config textbook --data.source and.csv --output run")
    assert load("run").predict("and.csv").tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("kind", [Perceptron, SigmoidPerceptron])
def test_a_trace_names_the_row_that_holds_nan(kind):
    with pytest.raises(ValueError, match="row 2 contains NaN"):
        trace(kind(1, 1), [[1.0], [2.0], [torch.nan]], [1, 0, 1])
