"""What a run tells of rare classes, and of what it has learned."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from birds import birds

from perceptron_torch import load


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


def test_only_the_exact_rule_is_said_not_to_converge(cli):
    line = "train --data.source xor --model.patience null --trainer.max_epochs 2"
    assert "converge" not in cli(line) and "did not converge" in cli(f"{line} --model.margin null")
