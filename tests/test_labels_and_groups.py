"""Several labels a row, groups that stay whole, and row weights."""

import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import f1_score
from trained import fit

from perceptron_torch import Perceptron, load
from perceptron_torch.data.dataset import Source, load_dataset
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.saved.model import Model

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 3)).round(2)
Y, NAMES = X > 0.2, ["anger", "joy", "love"]
FEATURES = pd.DataFrame(X, columns=list("abc"))
LISTS = [[name for name, has in zip(NAMES, row, strict=True) if has] for row in Y]
LISTED = FEATURES.assign(tags=list(map(",".join, LISTS)))
FLAGGED = FEATURES.join(pd.DataFrame(Y.astype(int), columns=NAMES))
SPEAKERS = FEATURES.assign(
    speaker=np.repeat(list("uvwxyz"), 20), w=np.arange(120) / 4, y=Y[:, 0].astype(int)
)


@pytest.fixture(autouse=True)
def in_empty_folder(cli):
    """The `cli` fixture moves to one."""


def source_of(frame, **settings):
    frame.to_csv("rows.csv", index=False)
    return Source(DataSettings(source="rows.csv", **settings))


SAVED = {
    "commas.csv": (LISTED.to_csv, {"label_separator": ","}),
    "blanks.csv": (
        FEATURES.assign(tags=list(map(" ".join, LISTS))).to_csv,
        {"label_separator": " "},
    ),
    "lists.csv": (FEATURES.assign(tags=LISTS).to_csv, {"label_separator": ","}),
    "lists.parquet": (FEATURES.assign(tags=LISTS).to_parquet, {"label_separator": ","}),
    "commas.xlsx": (LISTED.to_excel, {"label_separator": ","}),
    "flags.csv": (FLAGGED.to_csv, {"label": NAMES}),
    "truths.csv": (FLAGGED.astype(dict.fromkeys(NAMES, bool)).to_csv, {"label": [3, 4, 5]}),
    "rows.svm": (lambda path, index: dump_svmlight_file(X, Y, path, multilabel=True), {}),
    "rows.npz": (lambda path, index: np.savez(path, x=X, y=Y), {}),
    "x.npy": (lambda path, index: (np.save(path, X), np.save("y.npy", Y)), {"label": "y.npy"}),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_form_of_several_labels_gives_the_matrix_in_training_and_later(cli, name):
    save, settings = SAVED[name]
    save(name, index=False)
    model, dataset = fit(None, source=name, **settings)
    assert dataset.preprocessing.features == 3 and dataset.preprocessing.units == 3
    for split in dataset.splits.values():
        assert len(split) and torch.equal(split.y, torch.tensor(Y)[split.source_rows])
    assert model.classes in (NAMES, [0, 1, 2])
    cli(
        f"evaluate --model model --data {name} --output out.json"
        + " --label y.npy" * (name == "x.npy")
    )
    figures = json.loads(Path("out.json").read_text())
    assert figures["micro_f1"] == pytest.approx(f1_score(Y, model.predict(name), average="micro"))


@pytest.mark.parametrize("separator", [",", "; ", "|", " "])
def test_lists_are_never_silently_classes(separator):
    frame = FEATURES.assign(tags=[separator.join(names or ["none"]) for names in LISTS])
    with pytest.raises(ValueError, match=f"data.label_separator to '\\{separator[0]}'"):
        source_of(frame)
    assert len(source_of(frame, categorical="tags").classes.values) == 8


@pytest.mark.parametrize("names", [["good", "very good", "very bad", "bad"], ["0,5", "1,5", "2,5"]])
def test_names_that_share_words_are_classes(names):
    assert len(source_of(FEATURES.assign(y=np.resize(names, 120))).classes.values) == len(names)


def test_the_header_is_found_above_text_and_lists():
    tags = [",".join(RANDOM.choice(list("abcdefghij"), 3, replace=False)) for _ in range(120)]
    frame = pd.DataFrame({"text": [f"say {row} things" for row in range(120)], "tags": tags})
    assert len(source_of(frame, label_separator=",").y) == 120


def test_a_first_row_that_lists_numbers_is_no_header():
    lines = [f"say {row} things\t{row % 3 if row else '0,1,2'}\n" for row in range(60)]
    Path("rows.tsv").write_text("".join(lines))
    with pytest.raises(ValueError, match=r"data\.header"):
        Source(DataSettings(source="rows.tsv", label_separator=","))


def test_two_labels_have_two_units_and_every_way_of_predicting_agrees(cli):
    layer = Perceptron(3, 2)
    torch.nn.init.normal_(layer.weight)
    Model.for_arrays(layer, [0, 1], 2.0, list("abc"), is_multi_label=True).save("model")
    model, scores = load("model"), X @ layer.weight.detach().numpy().T
    for data in X, FEATURES:
        assert model.predict(data).tolist() == (scores > 0).astype(int).tolist()
        np.testing.assert_allclose(model.predict_proba(data), expit(scores / 2), atol=1e-6)

    FEATURES.to_csv("in.csv", index=False)
    printed = cli("predict --model model --data in.csv --no-scores --threshold 0.4")
    written = pd.read_csv(io.StringIO(printed), keep_default_na=False).prediction
    assert [["0" in cell, "1" in cell] for cell in written] == (expit(scores / 2) > 0.4).tolist()

    cli("export --model model --output model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    labels, shares = session.run(["labels", "probabilities"], {"features": model.encode(X)})
    assert labels.tolist() == model.predict(X).tolist()
    np.testing.assert_allclose(shares, expit(scores / 2), atol=1e-5)


@pytest.mark.parametrize(
    ("frame", "settings", "column", "cell", "message"),
    [
        (FLAGGED, {"label": NAMES}, "joy", 2, "'joy', data row 8: '2' is not 0 or 1"),
        (FLAGGED, {"label": NAMES}, "joy", None, "'joy', data row 8: '' is not 0 or 1"),
        (LISTED, {"label_separator": ","}, "tags", "NA", "no label in 1 row.*data row 8"),
        (SPEAKERS, {"weight": "w"}, "w", -1, "'w', data row 8: '-1' is no weight"),
        (SPEAKERS, {"weight": "w"}, "w", None, "'w', data row 8: '' is no weight"),
        (SPEAKERS, {"weight": "w"}, "w", "inf", "'w', data row 8: 'inf' is no weight"),
        (SPEAKERS, {"group": "speaker"}, "speaker", None, "'speaker', data row 8: '' is no group"),
    ],
    ids=range(7),
)
def test_a_bad_cell_is_named(frame, settings, column, cell, message):
    frame = frame.astype(object)
    frame.loc[7, column] = cell
    with pytest.raises(ValueError, match=message):
        source_of(frame, **settings)


@pytest.mark.parametrize("count", [2, 6, 40])
@pytest.mark.parametrize("has_lists", [False, True])
def test_no_group_is_split(count, has_lists):
    groups = RANDOM.permutation(120) % count
    frame = (LISTED if has_lists else SPEAKERS).assign(g=groups)
    source = source_of(frame, group="g", label_separator="," if has_lists else None)
    folds = list(source.folds(2, seed=0))
    for dataset in *map(source.split, range(5)), *folds:
        found = [set(groups[split.source_rows.numpy()]) for split in dataset.splits.values()]
        assert sum(map(len, found)) == count and len(dataset.train) and len(dataset.test)
        assert dataset.train.groups.tolist() == groups[dataset.train.source_rows].tolist()
    assert sorted(torch.cat([fold.test.source_rows for fold in folds]).tolist()) == [*range(120)]


def test_a_group_is_tested_even_if_each_has_a_class_to_itself():
    frame = SPEAKERS.assign(y=SPEAKERS.speaker.where(SPEAKERS.index % 20 < 3, "common"))
    assert len(source_of(frame, group="speaker").split(0).test) == 20


def test_as_many_folds_as_groups_test_one_group_each():
    source = source_of(SPEAKERS, group="speaker")
    tested = [fold.test.groups.unique().tolist() for fold in source.folds(6, seed=0)]
    assert sorted(tested) == [[group] for group in range(6)]
    with pytest.raises(ValueError, match="the 6 groups"):
        source.folds(7, seed=0)


def test_groups_and_weights_are_no_features_and_later_files_need_not_have_them():
    model, dataset = fit(SPEAKERS.to_csv(index=False), group="speaker", weight="w")
    assert model.preprocessing.feature_names == list("abc")
    assert torch.equal(dataset.test.weights, dataset.test.source_rows / 4)
    for kept in list("abc"), list("abcy"), list(SPEAKERS):
        for header in True, False:
            SPEAKERS[kept].to_csv("later.csv", index=False, header=header)
            np.testing.assert_allclose(model.scores("later.csv"), model.scores(SPEAKERS))


def test_an_archives_groups_and_weights_are_its_other_arrays():
    np.savez("rows.npz", x=X, y=Y, who=SPEAKERS.speaker.to_numpy(str))
    np.save("w.npy", SPEAKERS.w)
    test = load_dataset(DataSettings(source="rows.npz", group="who", weight="w.npy")).test
    assert len(test) == 20 and torch.equal(test.groups, test.source_rows // 20)
    assert torch.equal(test.weights, test.source_rows / 4)
