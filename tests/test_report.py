import gc
import json
import re
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from birds import birds
from sklearn.datasets import make_moons
from sklearn.kernel_approximation import Nystroem
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline

from perceptron_torch import (
    MultiLayerPerceptronClassifier,
    Perceptron,
    PerceptronClassifier,
    SigmoidPerceptronClassifier,
    load,
)
from perceptron_torch.data.dataset import Source
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.inputs import rows
from perceptron_torch.report import pictures, style, summaries
from perceptron_torch.report.comparison import CompareSettings, Contender, compare

CONFIG = """
data: {source: birds.csv}
seeds: [0, 1]
devices: [cpu]
contenders:
  - {name: "=rule <script>", max_epochs: 5}
  - {name: means, model: {kind: class_means}}
  - {name: broken, model: {kind: sigmoid, margin: 1}}
  - name: searched
    model: {kind: sigmoid, weight_decay: 0.01}
    max_epochs: 3
    lr_grid: [200, 0.1, 1e30]
"""


def test_compare_repeats_itself_and_outlives_a_failure(cli):
    birds(200).to_csv("birds.csv", index=False)
    Path("mine.yaml").write_text(CONFIG)
    assert "broken failed on cpu: model.margin" in cli("compare --config mine.yaml --output report")
    rows = json.loads(Path("report/results.json").read_text())["rows"]
    assert [row["error"] is None for row in rows] == [True, True, False, True]
    assert rows[3]["lr"] == "0.1" and rows[3]["search_seconds"] > rows[3]["seconds"]
    again = compare("mine.yaml").rows
    assert [row.get("test_accuracy") for row in again] == [row.get("test_accuracy") for row in rows]

    page = Path("report/report.html").read_text()
    assert "<script>" not in page and "=rule &lt;script&gt;" in page
    assert not re.search("http|//|url", re.sub('base64,[^"]*', "", page))
    assert page.count("<img") == page.count('src="data:image/png') == 8
    assert pd.read_csv("report/results.csv").contender[0] == "'=rule <script>"

    cli("train --data.source birds.csv --trainer.max_epochs 5 --seed 1 --output run")
    runs = json.loads(Path("report/results.json").read_text())["runs"]
    assert (
        runs[4]["test_accuracy"]
        == json.loads(Path("run/metrics.json").read_text())["test_accuracy"]
    )


def test_reports_for_several_labels_a_row(cli):
    x = np.random.default_rng(0).normal(size=(300, 2))
    y, labels = x @ [[1, 0, -1], [0, 1, -1]] > 0.3, np.array(["a", "b", "c"])
    cells = [";".join(labels[row]) for row in y]
    pd.DataFrame({"u": x[:, 0], "v": x[:, 1], "tags": cells}).to_csv("in.csv", index=False)
    data = "--data.source in.csv --data.label_separator ';' --data.validation_fraction 0"
    assert "test       micro F1" in cli(f"train {data} --output run")
    written = pd.read_csv("run/test_predictions.csv", keep_default_na=False)
    true, predicted = (
        written[name].str.get_dummies(";")[labels] for name in ("label", "prediction")
    )
    assert (true == y[written.row]).all(axis=None)
    figures = json.loads(Path("run/metrics.json").read_text())
    assert figures["test_micro_f1"] == pytest.approx(f1_score(true, predicted, average="micro"))
    assert figures["test_micro_f1"] > 0.9
    strongest = pd.read_csv("run/weights.csv").groupby("class").nth(1)
    assert strongest.feature.tolist()[:2] == ["u", "v"] and len(strongest) == len(labels)
    assert "300 rows: micro F1" in cli("evaluate --model run --data in.csv")

    assert "test micro F1" in cli(f"compare {data} --contenders '[{{name: a}}]' --output out")
    assert pd.read_csv("out/results.csv").test_micro_average_precision[0] > 0.95
    page = Path("out/report.html").read_text()
    assert "micro AP" in page and "Strongest features" in page and "Confusion" not in page


def shipped_comparison(**data):
    settings = CompareSettings.from_config("compare")
    settings.data, settings.seeds, settings.devices = DataSettings(**data), [0], ["cpu"]
    for contender in settings.contenders:
        contender.max_epochs = 5
    return compare(settings)


def test_the_shipped_comparison_runs():
    rows = shipped_comparison(source="iris").rows
    assert len(rows) == 6 and all(row["test_accuracy"] > 0.7 for row in rows)


def test_two_labels_a_row_are_not_taken_for_two_classes(cli):
    x = np.random.default_rng(0).normal(size=(400, 2))
    np.savez("rows.npz", x=x, y=x > 0)
    cli("train --config rule --data.source rows.npz --trainer.max_epochs 5 --output run")
    assert (load("run").predict(x) == (x > 0)).mean() > 0.95
    results = shipped_comparison(source="rows.npz")
    assert [row["test_micro_f1"] > 0.9 for row in results.rows] == [True] * 5
    assert "“minimum distance” is left out" in results.method


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_row_weights_reach_every_contender_and_a_run(cli, is_on_disk):
    """Most labels are flipped, but those rows weigh next to nothing."""
    x, is_true = np.random.default_rng(0).normal(size=(600, 2)), np.arange(600) % 3 == 0
    np.save("x.npy", x.astype(np.float32))
    np.save("y.npy", (x[:, 0] > 0) == is_true)
    np.save("w.npy", np.where(is_true, 1, 0.001))
    data = {"source": "x.npy", "label": "y.npy", "weight": "w.npy", "memory_map": is_on_disk}
    options = " ".join(f"--data.{key} {str(value).lower()}" for key, value in data.items())
    cli(f"train --config rule {options} --trainer.max_epochs 5 --output run")
    models = [load("run"), *(fit.model for fit, _ in shipped_comparison(**data).examples.values())]
    assert [(model.predict(x) == (x[:, 0] > 0)).mean() > 0.85 for model in models] == [True] * 7


@pytest.mark.parametrize("source", ["xor", "iris"])
def test_folds_leave_no_column_empty(source):
    contenders = [Contender("rule", max_epochs=3)]
    results = compare(CompareSettings(DataSettings(source=source), contenders, folds=3))
    assert [run["fold"] for run in results.runs] == [0, 1, 2]
    assert results.rows[0]["test_accuracy"] == pytest.approx(
        np.mean([r["test_accuracy"] for r in results.runs])
    )
    for heading, line in summaries.comparison_tables(results):
        assert len(heading) > 4 and "-" not in line


def test_finished_fits_let_go_of_their_rows():
    alive, split = [], Source.split

    def watched(source, seed):
        dataset = split(source, seed)
        alive.append(weakref.ref(dataset.train.x.untyped_storage()))
        return dataset

    settings = CompareSettings(DataSettings(source="iris"), [Contender("rule", max_epochs=2)])
    gc.disable()
    try:
        with mock.patch.object(Source, "split", watched):
            results = compare(settings)
        assert [each() is not None for each in alive] == [True, False, False] and results.dataset
    finally:
        gc.enable()


def test_memory_that_torch_has_cached_counts_as_free():
    cached = {"memory_reserved": lambda _: 10_000, "memory_allocated": lambda _: 1000}
    with mock.patch.multiple(torch.cuda, mem_get_info=lambda _: (0, 10_000), **cached):
        fits = [rows.fits_on(torch.zeros(n, 1), torch.device("cuda")) for n in (1000, 2000)]
    assert fits == [True, False]


@pytest.mark.parametrize(
    "kind", [PerceptronClassifier, SigmoidPerceptronClassifier, MultiLayerPerceptronClassifier]
)
def test_estimators_in_pictures_that_a_notebook_shows(kind):
    frame = birds().dropna()
    x, y = frame[["wing mm", "mass"]], frame.species
    model = kind(max_iter=3).fit(x, y)
    regions = pictures.decision_regions(model, x, y)
    assert [text.get_text() for text in regions.get_legend().texts] == ["Auk", "Pétrel", "Tern"]
    curves = pictures.learning_curves({"mine": model})
    assert len(curves.lines[0].get_xdata()) == model.n_iter_
    assert curves._repr_png_()[:4] == curves.figure._repr_png_()[:4] == b"\x89PNG"
    assert pictures.weight_images(model, (1, 2)).images
    if hasattr(model, "coef_"):
        assert {"Tern", "wing mm"} < {
            text.get_text() for text in pictures.strongest_features(model).texts
        }


@pytest.mark.parametrize("labels", [(-1, 1), (99, 100), ("no", "yes")])
def test_a_region_has_its_classs_colour(labels):
    x = torch.tensor([[-1.0, 0], [1, 1]])
    ax = pictures.decision_regions(Perceptron.from_means(x), x, np.array(labels))
    image = ax.images[0].get_array()
    for corner, points in zip((image[0, 0], image[-1, -1]), ax.collections, strict=True):
        np.testing.assert_allclose(1 - 4 * (1 - corner), points.get_facecolor()[0, :3], atol=1e-6)
    assert [text.get_text() for text in ax.get_legend().texts] == list(map(str, labels))


def test_pictures_and_weights_are_in_the_files_units(cli):
    Path("in.csv").write_text("a,b,y\n9,-2,no\n11,2,yes\n")
    with mock.patch.object(style, "png", wraps=style.png) as png:
        cli("train --data.source in.csv --model.kind class_means --output run")
    assert "b = -2 · a + 20" in [call.args[0].get_title() for call in png.call_args_list]
    weights = pd.read_csv("run/weights.csv", index_col="feature")
    assert weights.weight.to_dict() == {"(bias)": -20, "a": 2, "b": 1}
    assert weights.effect.to_dict() == pytest.approx({"(bias)": 0, "a": 2, "b": 2})
    assert Path("run/strongest_features.png").exists()


def test_a_run_leaves_out_what_nobody_reads(cli):
    np.savez("rows.npz", x=torch.randn(40, 5), y=np.arange(40) % 2)
    cli("train --data.source rows.npz --trainer.max_epochs 2 --output run")
    drawn = {path.stem for path in Path("run").glob("*.png")}
    assert drawn == {"confusion_matrix", "learning_by_epoch"}


def test_a_pipeline_and_a_second_model_share_an_axis():
    x, y = make_moons(200, noise=0.1, random_state=0)
    curved = make_pipeline(Nystroem(gamma=2, random_state=0), PerceptronClassifier()).fit(x, y)
    ax = pictures.decision_regions(curved, x, y, label="curved")
    boundary = ax.lines[0].get_xydata()
    assert (
        np.abs(curved.decision_function(boundary)).mean() < 0.2 * curved.decision_function(x).std()
    )
    pictures.decision_regions(PerceptronClassifier().fit(x, y), x, y, ax=ax)
    assert ax.lines[0].get_color() != ax.lines[1].get_color() and len(ax.images) == 1
    names = [text.get_text().partition(" = ")[0] for text in ax.get_legend().texts]
    assert names == ["curved", "model 2: x2"]


def test_the_confusion_matrix_shows_counts_shaded_by_share():
    ax = pictures.confusion_matrix([[90, 10], [0, 2]], ["common", "$rare$"])
    assert [text.get_text() for text in ax.texts] == ["90", "10", "", "2"]
    assert ax.images[0].get_array().tolist() == [[0.9, 0.1], [0, 1]]


def test_a_curve_passes_over_epochs_without_its_measure():
    history = [{"epoch": n, "mistakes": 9} for n in (1, 2, 3, 4)]
    history[0]["validation_accuracy"], history[2]["validation_accuracy"] = 0.5, 0.75
    (line,) = pictures.learning_curves({"rule": history}).lines
    assert line.get_xydata().tolist() == [[1, 0.5], [3, 0.75]]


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
        assert style.png(ax).startswith(b"\x89PNG")
