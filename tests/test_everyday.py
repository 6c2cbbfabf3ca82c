"""Rare classes, what was learned, the figures reported, and homework."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from birds import birds
from problems import Problem

from perceptron_torch import Perceptron, load, trace


@pytest.mark.parametrize("config", ["rule", "sigmoid", "mlp"])
def test_a_rare_class_is_named_and_class_weights_find_it(cli, config):
    random, is_ill = np.random.default_rng(0), np.arange(3000) % 30 == 0
    frame = pd.DataFrame(random.normal(size=(3000, 3)) + 0.8 * is_ill[:, None], columns=list("abc"))
    frame.assign(y=np.where(is_ill, "ill", "well")).to_csv("in.csv", index=False)
    line = f"train --config {config} --data.source in.csv --trainer.max_epochs 4 --output"
    printed = cli(f"{line} plain")
    assert "baseline 0.9667" in printed and "for ill" in printed and "class_weight" in printed
    for name, weight in ("balanced", "balanced"), ("given", "'{ill: 30}'"):
        assert "Warning" not in cli(f"{line} {name} --model.class_weight {weight}")
        assert (load(name).predict(frame[is_ill]) == "ill").mean() > 0.6
    assert "names sick" in cli(f"{line} bad --model.class_weight '{{sick: 3}}'", status=1)


def test_a_run_no_better_than_guessing_says_so(cli):
    assert "no better than always" in cli("train --data.source xor")


def test_weights_by_name_repeat_the_scores(cli):
    frame = birds(300).dropna().drop(columns="island").rename(columns={"mass": "=mass"})
    frame.to_csv("in.csv", index=False)
    cli("train --data.source in.csv --output run")
    lines = pd.read_csv("run/weights.csv")
    weights = lines.pivot(index="feature", columns="class", values="weight")
    scores = (
        frame[["=mass", "bill", "wing mm"]].to_numpy() @ weights.loc[["'=mass", "bill", "wing mm"]]
    )
    np.testing.assert_allclose(scores + weights.loc["(bias)"], load("run").scores(frame), atol=1e-2)
    assert np.allclose(
        (lines.effect / lines.weight)[lines.feature == "bill"], frame.bill.std(), rtol=0.1
    )
    assert Path("run/strongest_features.png").exists()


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
    assert len(lines) == 2 * json.loads(Path("run/metrics.json").read_text())["rows"]["train"]
    assert "trace needs" in cli("train --config mlp --trace true", status=1)
