import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from birds import birds

from perceptron_torch import Perceptron
from perceptron_torch.data.scaling import Scaling
from perceptron_torch.report import pictures, style
from perceptron_torch.report.comparison import CompareSettings, compare

CONFIG = """
data: {source: birds.csv}
seeds: [0, 1]
devices: [cpu]
contenders:
  - {name: "=rule <script>", max_epochs: 5}
  - {name: means, model: {kind: class_means}}
  - {name: broken, model: {kind: sigmoid, keep: average}}
  - name: searched
    model: {kind: sigmoid, weight_decay: 0.01}
    max_epochs: 3
    lr_grid: [1e-9, 0.1, 1e30]
"""


def test_compare_repeats_itself_and_outlives_a_failure(cli):
    birds(200).to_csv("birds.csv", index=False)
    Path("mine.yaml").write_text(CONFIG)
    assert "broken failed on cpu: keep='average'" in cli(
        "compare --config mine.yaml --output report"
    )
    rows = json.loads(Path("report/results.json").read_text())["rows"]
    assert [row["error"] is None for row in rows] == [True, True, False, True]
    assert rows[3]["lr"] == "0.1" and rows[3]["search_seconds"] > rows[3]["seconds"]
    again = compare("mine.yaml").rows
    assert [row.get("test_accuracy") for row in again] == [row.get("test_accuracy") for row in rows]

    page = Path("report/report.html").read_text()
    assert (
        "<script>" not in page
        and "=rule &lt;script&gt;" in page
        and "http" not in page.split("base64")[0]
    )
    assert page.count("<img") == page.count('src="data:image/png') == 5
    assert pd.read_csv("report/results.csv").contender[0] == "'=rule <script>"

    cli("train --data.source birds.csv --trainer.max_epochs 5 --seed 1 --output run")
    runs = json.loads(Path("report/results.json").read_text())["runs"]
    assert (
        runs[4]["test_accuracy"]
        == json.loads(Path("run/metrics.json").read_text())["test_accuracy"]
    )


def test_the_shipped_comparison_runs():
    settings = CompareSettings.from_config("compare")
    settings.data.source, settings.seeds = "iris", [0]
    rows = compare(settings).rows
    assert len(rows) == 6 and all(row["test_accuracy"] > 0.7 for row in rows)


@pytest.mark.parametrize("labels", [(-1, 1), (99, 100), ("no", "yes")])
def test_a_region_has_its_classs_colour(labels):
    x = torch.tensor([[-1.0, 0], [1, 1]])
    ax = pictures.decision_regions(Perceptron.from_means(x), x, np.array(labels))
    image = ax.images[0].get_array()
    for corner, points in zip((image[0, 0], image[-1, -1]), ax.collections, strict=True):
        np.testing.assert_allclose(1 - 4 * (1 - corner), points.get_facecolor()[0, :3], atol=1e-6)
    assert [text.get_text() for text in ax.get_legend().texts] == list(map(str, labels))


def test_the_equation_is_in_the_original_units():
    x = torch.tensor([[-1.0, -1], [1, 1]])
    scaling = Scaling(torch.tensor([10.0, 0]).double(), torch.tensor([1.0, 2]).double())
    ax = pictures.decision_regions(Perceptron.from_means(x), x, [0, 1], scaling=scaling)
    assert ax.get_title() == "x2 = -2 · x1 + 20"


def test_a_thousand_classes_and_a_million_rows_make_few_artists():
    layer, classes = Perceptron.from_means(torch.randn(1000, 2)), range(1000)
    for ax in [
        pictures.confusion_matrix(torch.eye(1000).long(), classes),
        pictures.weight_images(torch.randn(1000, 64), (8, 8), classes),
        pictures.decision_regions(
            layer, torch.randn(10**6, 2), torch.randint(1000, (10**6,)), classes
        ),
    ]:
        assert len(ax.get_children()) < 100
        assert all(len(points.get_offsets()) <= 3000 for points in ax.collections)
        assert style.png(lambda ax=ax: ax).startswith(b"\x89PNG")
