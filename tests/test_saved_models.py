import csv
import io
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
import torch
from birds import birds
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from trained import fit

from perceptron_torch import Perceptron, load
from perceptron_torch.inputs import rows
from perceptron_torch.saved.model import Model

VERSION_1 = Path(__file__).with_name("fixtures") / "birds_v1.safetensors"


def predictions(printed):
    return [row["prediction"] for row in csv.DictReader(io.StringIO(printed))]


@pytest.mark.parametrize("config", ["rule", "sigmoid", "mlp"])
def test_a_new_process_and_onnx_repeat_the_runs_predictions(cli, config):
    birds(300).to_csv("birds.csv", index=False)
    cli(f"train --config {config} --data.source birds.csv --output run")
    program = """
import sys
from perceptron_torch.cli import main
assert main("predict --model run --data birds.csv --output out.csv".split()) == 0
assert not {"lightning", "torchmetrics"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    written, own = pd.read_csv("out.csv"), pd.read_csv("run/test_predictions.csv")
    assert len(written) == 300 and written.prediction[own.row].tolist() == own.prediction.tolist()

    cli("export --model run --output model.onnx")
    model = load("run")
    scores, indices = onnxruntime.InferenceSession("model.onnx").run(
        ["scores", "class_index"], {"features": model.encode(birds(300))}
    )
    np.testing.assert_allclose(scores, written.iloc[:, 1:], atol=1e-3)
    assert np.array(model.classes)[indices].tolist() == written.prediction.tolist()


def test_a_version_1_file_opens_whole():
    model, frame = load(VERSION_1), birds()
    assert (model.kind, model.classes) == ("perceptron", ["Auk", "Pétrel", "Tern"])
    assert model.preprocessing.feature_names[2:4] == ["island=Île Sud", "wing mm"]
    np.testing.assert_allclose(
        model.scores(frame.iloc[[4]]), [[-9.243131, 13.836029, -4.592882]], rtol=1e-5
    )
    assert torch.equal(
        model.layer.predict(model.transform(frame)), torch.tensor(model.scores(frame).argmax(1))
    )


def test_data_in_any_form_and_order():
    model, frame = load(VERSION_1), birds()
    expected = model.scores(frame)
    shuffled = (
        frame.drop(columns="species").iloc[:, ::-1].rename(columns=str.upper).assign(extra="x")
    )
    for data in (
        shuffled,
        pa.table(frame),
        frame.to_dict("list"),
        frame.to_numpy(),
        frame.to_numpy()[:, :4],
    ):
        np.testing.assert_array_equal(model.scores(data), expected)
    assert len(model.predict(frame[:0])) == 0
    with pytest.warns(UserWarning, match="unknown categories"):
        unknown = model.scores(frame.assign(island="Mars"))
    np.testing.assert_array_equal(unknown, model.scores(frame.assign(island=None)))
    with pytest.raises(ValueError, match=r"lacks the column\(s\) mass"):
        model.predict(frame.drop(columns="mass"))


@pytest.mark.parametrize(
    "content",
    [
        "bill,mass,island,wing mm\n22.5,3800,Reef,118\n",
        "Reef,118,3800,22.5\n",
        "Reef;118;3800;22,5;?\n",
    ],
)
def test_a_file_of_one_row(cli, content):
    Path("one.csv").write_text(content)
    assert predictions(cli(f"predict --model {VERSION_1} --data one.csv")) == ["Tern"]


def test_predictions_stream_in_order_and_an_error_keeps_the_old_output(cli):
    frame, slabs = birds(), rows.slabs
    frame.to_csv("in.csv", index=False)
    line = f"predict --model {VERSION_1} --data in.csv --output"
    with mock.patch.object(rows, "slabs", lambda count, *_: slabs(count, 1, 7)):
        cli(f"{line} out.csv")
        frame.astype(object).assign(mass=lambda f: f.mass.where(f.index != 80, "heavy")).to_csv(
            "in.csv", index=False
        )
        assert "data row 81: 'heavy'" in cli(f"{line} out.csv", status=1)
    assert predictions(Path("out.csv").read_text()) == load(VERSION_1).predict(frame).tolist()
    assert "overwrite the input" in cli(f"{line} in.csv", status=1)


@pytest.mark.parametrize("bias", [True, False])
def test_units_scored_a_few_at_a_time_give_the_whole_product(bias):
    layer, x, slabs = Perceptron(5, 7, bias), torch.randn(9, 5).relu(), rows.slabs
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    model = Model.for_arrays(layer, range(7), None)
    with mock.patch.object(rows, "slabs", lambda count, *_: slabs(count, 1, 3)):
        both = list(model.score_slabs([x, rows.as_rows(x.to_sparse())]))
    for scores in both:
        torch.testing.assert_close(scores, layer.double().scores(x), rtol=0, atol=1e-12)


def test_evaluate(cli):
    frame = birds()
    frame.to_csv("in.csv", index=False)
    printed = cli(f"evaluate --model {VERSION_1} --data in.csv --output out.json")
    result, guess = json.loads(Path("out.json").read_text()), load(VERSION_1).predict(frame)
    assert result["confusion_matrix"] == pd.crosstab(frame.species, guess).values.tolist()
    assert f"accuracy {(guess == frame.species).mean():.4f}" in printed and "Pétrel" in printed
    assert result["per_class"][1]["recall"] == (guess[1::3] == "Pétrel").mean()


def test_labels_stay_text(cli):
    labels = ["=1+cmd|x", "$\\frac{$ [b]\x1b[2J", "-1"]
    birds().assign(species=labels * 30).to_csv("in.csv", index=False)
    printed = cli("train --data.source in.csv --output run") + cli(
        "evaluate --model run --data in.csv"
    )
    assert "\x1b" not in printed and "[b]" in printed
    assert set(predictions(cli("predict --model run --data in.csv"))) == {"'=1+cmd|x", *labels[1:]}
    assert set(load("run").predict("in.csv")) == set(labels)


def test_files_that_are_not_whole_models(tmp_path):
    with safe_open(VERSION_1, "pt") as file:
        (key, description), tensors = *file.metadata().items(), load_file(VERSION_1)
    newer = description.replace('"format_version": 1', '"format_version": 4')
    (tmp_path / "truncated").write_bytes(VERSION_1.read_bytes()[:-5])
    save_file(tensors, tmp_path / "not a perceptron_torch model")
    save_file(tensors, tmp_path / "newer", {key: newer})
    save_file(
        tensors | {"layer.weight": torch.zeros(3, 2)}, tmp_path / "damaged", {key: description}
    )
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name} .*{path.name}"):
            load(path)


def test_a_version_2_file_opens_whole():
    model = load(VERSION_1.with_name("notes_v2.safetensors"))
    rows = {"note": ["a free prize for you", "lunch with my friend"], "price": ["1.500", "2,5"]}
    assert model.encode(rows)[:, -1].tolist() == [1500, 2.5]
    assert model.predict(rows).tolist() == ["spam", "ham"]
    np.testing.assert_allclose(model.predict_proba(rows)[:, 1], [0.934367, 0.046525], atol=1e-5)


@pytest.mark.parametrize("offset", [0, 1e4, 1e12])
def test_an_array_scores_as_its_frame_does_in_any_batch(cli, offset):
    frame = birds().drop(columns="island").assign(mass=lambda frame: frame.mass / 500 + offset)
    model, _ = fit(frame.to_csv(index=False))
    x = frame.drop(columns="species").to_numpy(np.float64 if offset > 1e6 else np.float32)
    scores = model.scores(x)
    as_frame = pd.DataFrame(x, columns=frame.columns[:3])
    np.testing.assert_allclose(scores, model.scores(as_frame), atol=1e-4)
    assert model.predict(x).tolist() == model.predict(as_frame).tolist()
    alone = np.vstack([model.scores(row[None]) for row in x])
    np.testing.assert_allclose(alone, scores, rtol=0, atol=1e-12)
