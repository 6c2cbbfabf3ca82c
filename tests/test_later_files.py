"""A later file is read by the training schema, or refused with a message that names the cause."""

import gzip
import io
import json
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from trained import fit, predict_text, small_blocks

RANDOM = np.random.default_rng(0)
PRICES = RANDOM.integers(2, 20, 200) * 500 + 500
AGES = RANDOM.integers(20, 60, 200)
KINDS = np.where(PRICES > 5600, "dear", "cheap")
GERMAN = "price\tage\ty\n" + "".join(
    f"{price:,}\t{age}\t{kind}\n".replace(",", ".")
    for price, age, kind in zip(PRICES, AGES, KINDS, strict=True)
)
Y = np.arange(120) % 2
X = RANDOM.normal(size=(120, 3)).round(2) + np.outer(Y, [0, 0, 9])


@pytest.fixture(autouse=True)
def in_empty_folder(cli):
    """The `cli` fixture moves to one."""


def as_csv(*columns):
    return "".join(",".join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


def test_the_decimal_mark_is_saved_with_the_model(cli):
    model, _ = fit(GERMAN, decimal=",")
    assert model.encode("train.csv")[:, 0].tolist() == PRICES.tolist()
    assert (model.predict("train.csv") == KINDS).mean() > 0.9
    for rows in "8.500\t30\n", "8.500\t30\n200,50\t30\n":
        Path("later.csv").write_text("price\tage\n" + rows)
        assert model.encode("later.csv")[0, 0] == 8500


@pytest.mark.parametrize(
    ("training", "decimal", "rows"),
    [
        (GERMAN, ",", "8.500\t30\n200.5\t30\n"),
        (GERMAN, ",", "8.500\t30.5\n"),
        (GERMAN, ".", "8.500\t30\n200,50\t30\n"),
        (GERMAN, ".", "8,500\t30\n"),
    ],
    ids=range(4),
)
def test_a_cell_that_other_rows_could_change_is_refused(cli, training, decimal, rows):
    fit(training, decimal=decimal)
    assert "data row 1: '8" in (error := predict_text(cli, "price\tage\n" + rows, status=1))
    assert "--decimal" in error


def test_proof_anywhere_in_a_file_settles_all_of_it():
    model, _ = fit(GERMAN, decimal=".")
    Path("later.csv").write_text("price;age\n" + "8,500;30\n" * 900 + "1;30,5\n")
    with small_blocks(500):
        assert model.encode("later.csv")[[0, -1]].tolist() == [[8.5, 30], [1, 30.5]]


def test_the_delimiter_is_the_one_that_suits_the_columns():
    model, _ = fit("y,a,b\n" + as_csv(Y, X[:, 1], X[:, 2]), label="y")
    Path("later.csv").write_text("3,5;703,25\n")
    assert model.encode("later.csv").tolist() == [[3.5, 703.25]]


def test_an_unknown_category_does_not_hide_the_delimiter():
    model, _ = fit("y,colour,price\n" + as_csv(Y, ["red", "blue"] * 60, X[:, 0]), label="y")
    Path("later.csv").write_text("green|-147,25\n")
    with pytest.warns(UserWarning, match="colour"):
        assert model.encode("later.csv").tolist() == [[0, 0, -147.25]]


def test_a_flag_always_wins(cli):
    model, _ = fit(GERMAN, decimal=",")
    error = predict_text(cli, "price\tage\n8,500\t30\n12,50\t30\n", "--decimal .", status=1)
    assert "data row 2: '12,50'" in error
    assert predict_text(cli, "8.500\t30\n", "--decimal .") == ["cheap"]
    assert predict_text(cli, "8.500\t30\n") == ["dear"]
    with pytest.raises(ValueError, match="'12,50'"):
        fit("a\ty\n" + "8,500\tu\n12,50\tv\n" * 9, decimal=".")
    for mixed in [8.125, "NA"], [8.125, 1.0]:  # A number that is typed as one has no mark to doubt.
        assert model.encode({"price": mixed, "age": [1, 2]})[0, 0] == 8.125


def test_codes_and_labels_keep_their_spelling_in_a_large_file():
    codes = np.array(
        [f"{number}.{end}" for number in range(250, 290) for end in ("1", "10")] * 1500
    )
    labels = np.array(["1.1", "1.10"] * 60_000)
    model, _ = fit("code,y\n" + as_csv(codes, labels), categorical=["code", "y"])
    assert Path("train.csv").stat().st_size > 1 << 20
    assert model.classes == ["1.1", "1.10"] and (model.predict("train.csv") == labels).all()


def test_codes_match_after_a_frame_has_dropped_their_zeros():
    model, _ = fit("code,y\n" + "007,a\n2.50,b\n" * 9, categorical="code")
    assert model.predict({"code": [7, 2.5]}).tolist() == ["a", "b"]


def test_a_label_that_has_moved_is_never_a_feature(cli):
    Path("moved.csv").write_text(as_csv(Y, *X.T))
    _, dataset = fit(as_csv(*X.T, Y), test_source="moved.csv", test_label=0)
    np.testing.assert_allclose(dataset.test.x[dataset.train.source_rows], dataset.train.x)
    np.save("moved.npy", np.column_stack([Y, X]))
    for name in "moved.csv", "moved.npy":
        assert "1.0000" in cli(f"evaluate --model model --data {name} --label 0")
        assert "position as --label" in cli(f"predict --model model --data {name}", status=1)
    fit("a,b,c,y\n" + as_csv(*X.T, Y))
    assert "one of the model's" in cli("evaluate --model model --data train.csv --label a", 1)


@pytest.mark.parametrize("training", ["first.csv", "first.npy"])
def test_text_and_arrays_agree_on_where_the_label_stood(training):
    Path("first.csv").write_text(as_csv(Y, *X.T))
    np.save("first.npy", np.column_stack([Y, X]))
    model, _ = fit(None, source=training, label=0)
    for data in "first.csv", "first.npy", X:
        assert model.predict(data).tolist() == Y.tolist()


def test_a_file_without_its_id_does_not_shift_its_label_into_a_feature(cli):
    fit(as_csv(range(120), *X.T, Y))
    assert "holds only labels" in predict_text(cli, as_csv(*X.T, Y), status=1)
    assert predict_text(cli, as_csv(*X.T, Y), "--label 3") == list(map(str, Y))
    np.save("last.npy", np.column_stack([X, Y]))
    np.save("first.npy", np.column_stack([Y, X]))
    fit(None, source="last.npy")
    assert "label has moved" in cli("predict --model model --data first.npy", status=1)


def test_a_first_row_of_unseen_values_is_not_taken_for_a_header(cli):
    fit("red,big,yes\nblue,small,no\n" * 9, header=False)
    assert "--header" in predict_text(cli, "green,huge\nred,big\n", status=1)
    assert len(predict_text(cli, "green,huge\nred,big\n", "--header false")) == 2
    assert len(predict_text(cli, "green,big\nred,big\n")) == 2


def test_a_first_row_with_gaps_is_not_taken_for_a_title(cli):
    fit(as_csv([f"n{row}" for row in Y.cumsum() + np.arange(120)], *X.T, Y))
    assert len(predict_text(cli, "#1,1.5,,,\nbob,1,2,3,0\n")) == 2
    assert "a title or data" in predict_text(cli, "ann,,,,\nbob,1,2,3,0\n", status=1)
    assert len(predict_text(cli, "ann,,,,\nbob,1,2,3,0\n", "--header false")) == 2


def test_without_a_label_column_empty_cells_are_a_row(cli):
    model, _ = fit("a,b,c,y\n" + as_csv(*X.T, Y))
    assert len(predict_text(cli, "a,b,c\n,,\n1,2,3\n\n,,\n")) == 3
    assert len(predict_text(cli, ",,\n1,2,3\n")) == 2
    with pytest.warns(UserWarning, match="without any usable value"):
        model.predict("later.csv")
    assert len(predict_text(cli, "a,b,c,y\n,,,\n1,2,3,0\n")) == 1


def test_a_single_feature_keeps_its_commas_and_its_gaps(cli):
    model, _ = fit("c;y\n" + as_csv(X[:, 2], Y).replace(",", ";"))
    Path("later.csv").write_text("c\n\n8,5\n\n9,1\n\n\n")
    with pytest.warns(UserWarning, match="without any usable value"):
        np.testing.assert_allclose(model.encode("later.csv")[:, 0], [np.nan, 8.5, np.nan, 9.1])


@pytest.mark.parametrize("other", ["1", "$1", "NA"])
def test_a_missing_code_is_missing_in_any_spelling(other):
    model, _ = fit("a,b,c,y\n" + as_csv(*X.T, Y), missing=["-999", "NA"])
    Path("later.csv").write_text(f"a,b,c\n-999.0,1,1\n{other},1,1\n")
    assert np.isnan(model.encode("later.csv")[0, 0])
    assert (model.scores(np.array([[-999.0, 1, 1]])) == model.scores("later.csv")[0]).all()


def test_booleans_match_zero_and_one_and_python_warns_of_the_unknown():
    model, _ = fit("flag,y\n" + as_csv(Y == 1, Y))
    assert model.predict({"flag": Y}).tolist() == model.predict(Y[:, None]).tolist() == Y.tolist()
    with pytest.warns(UserWarning, match="flag: unknown categories"):
        model.predict({"flag": [2]})
    model, _ = fit("flag,y\n" + as_csv(Y, Y))
    assert model.predict({"flag": ["TRUE", "false"]}).tolist() == [1, 0]


@pytest.mark.parametrize("name", ["long.csv", "long.csv.gz", "quoted.csv"])
def test_a_huge_row_is_refused_alike_in_training_and_predicting(cli, name):
    fit("a,b,c,y\n" + as_csv(*X.T, Y))
    cell = '"' + ("x" * 999 + "\n") * 21_000 + '"' if name == "quoted.csv" else "x" * 17_000_000
    content = f"a,b,c,y\n1,2,3,0\n{cell},2,3,1\n".encode()
    # Members of a gzip file join up, so this one holds a line of 900 MB.
    zipped = gzip.compress(content[:20]) + gzip.compress(b"x" * 9_000_000) * 100
    Path(name).write_bytes(zipped if name.endswith(".gz") else content)
    assert "limit of 16,000,000" in cli(f"predict --model model --data {name}", status=1)
    with pytest.raises(ValueError, match="limit of 16,000,000"):
        fit(None, source=name)


def test_copied_ids_keep_their_spelling_and_stay_text(cli):
    fit("a,b,c,y\n" + as_csv(*X.T, Y))
    Path("in.csv").write_text('Id,a,b,c\n007,0,0,9\n1.50,0,0,0\n=A1,0,0,9\n"x,y",0,0,0\n,0,0,0\n')
    printed = cli("predict --model model --data in.csv --copy id --name Survived --no-scores")
    assert printed == 'Id,Survived\n007,1\n1.50,0\n\'=A1,1\n"x,y",0\n,0\n'
    assert "no column 'key'" in cli("predict --model model --data in.csv --copy key", status=1)
    assert "named 'a'" in cli("predict --model model --data in.csv --copy a --name a", status=1)


def test_a_threshold_is_on_the_second_class(cli):
    fit("a,b,y\n" + as_csv(X[:, 0] + Y, X[:, 1], Y))
    line = "predict --model model --data train.csv --probabilities --threshold"
    written = pd.read_csv(io.StringIO(cli(f"{line} 0.3")))
    assert written.prediction.tolist() == (written.probability_1 > 0.3).tolist()
    assert written.prediction.sum() > (written.score > 0).sum()
    assert "between 0 and 1" in cli(f"{line} 30", status=1)
    fit("a,y\n" + as_csv(X[:, 0], np.arange(120) % 3))
    assert "two classes" in cli(f"{line} 0.3", status=1)


def test_evaluate_takes_the_threshold_as_predict_does(cli):
    fit("a,b,y\n" + as_csv(X[:, 0] + Y, X[:, 1], Y))
    predicted = predict_text(cli, Path("train.csv").read_text(), "--threshold 0.2")
    cli("evaluate --model model --data train.csv --output plain.json")
    cli("evaluate --model model --data train.csv --output low.json --threshold 0.2")
    plain, low = (json.loads(Path(f"{name}.json").read_text()) for name in ("plain", "low"))
    assert low["confusion_matrix"] == pd.crosstab(Y, np.array(predicted)).to_numpy().tolist()
    assert low["accuracy"] != plain["accuracy"] and low["log_loss"] == plain["log_loss"]


def test_percent_signs_that_come_or_go_are_pointed_out(recwarn):
    model, _ = fit("share,y\n" + as_csv([f"{age}%" for age in AGES], AGES > 40))
    assert model.predict({"share": ["20%", "59%"]}).tolist() == [False, True] and not recwarn
    with pytest.warns(UserWarning, match="share: check its % signs"):
        model.predict({"share": [20, 59]})
    model, _ = fit("share,y\n" + as_csv(AGES, AGES > 40))
    with pytest.warns(UserWarning, match="share: check its % signs"):
        model.predict({"share": ["20%", "59%"]})


def test_a_column_is_called_empty_only_if_it_is_in_every_batch(recwarn):
    model, _ = fit("a,b,c,y\n" + as_csv(*X.T, Y))
    Path("later.csv").write_text("a,b,c\n" + "1,,\n" * 500 + "1,2,\n" + "1,,\n" * 500)
    with small_blocks(200):
        model.predict("later.csv")
    assert [str(each.message) for each in recwarn] == ["no usable value in the column(s) c"]


def test_a_fault_in_a_batch_that_was_read_ahead_comes_in_its_turn():
    model, _ = fit("a,b,c,y\n" + as_csv(*X.T, Y))
    rows = ["1,2,3"] * 3000
    rows[2500] = "1,2"
    with small_blocks(200):
        for word, fault in ("3", "line 2,502 has 2 cells"), ("many", "data row 1,801: 'many'"):
            rows[1800] = f"1,2,{word}"
            Path("later.csv").write_text("\n".join(["a,b,c", *rows]))
            with pytest.raises(ValueError, match=fault):
                model.predict("later.csv")


def test_rows_may_be_dicts():
    model, _ = fit("a,b,c,y\n" + as_csv(*X.T, Y))
    assert model.predict({"a": 0, "b": 0.5, "c": "9"}).tolist() == [1]
    assert model.predict([{"a": 0, "b": 0, "c": 0}, {"c": 9, "a": 1}]).tolist() == [0, 1]


def test_predictions_go_to_a_stand_in_for_standard_output(cli):
    fit("a,b,c,y\n" + as_csv(*X.T, Y))
    line = "predict --model model --data train.csv"
    with redirect_stdout(io.StringIO()) as caught:
        cli(line)
    assert caught.getvalue() == cli(line)


def test_a_row_of_totals_is_pointed_out(cli):
    rows = "price,age\n" + as_csv(PRICES, AGES)
    model, _ = fit("price,age,y\n" + as_csv(PRICES, AGES, KINDS))
    Path("plain.csv").write_text(rows)
    Path("summed.csv").write_text(f"{rows}{PRICES.sum()},{AGES.mean()}\n")
    with small_blocks(300), warnings.catch_warnings(action="error"):
        model.predict("plain.csv")
        with pytest.warns(UserWarning, match="last row holds the totals"):
            model.predict("summed.csv")


def test_columns_fitted_on_threads_give_the_same_schema_and_the_first_fault(monkeypatch):
    content = "a,b,c,y\n" + as_csv(*X.T, Y)
    alone = fit(content)[0].preprocessing.describe()
    monkeypatch.setattr("perceptron_torch.kernels.threads._ROWS_FOR_A_THREAD", 1)
    monkeypatch.setattr("perceptron_torch.kernels.threads.available", lambda: 3)
    assert fit(content)[0].preprocessing.describe() == alone
    with pytest.raises(ValueError, match="column 'b', data row 121"):
        fit(content + "1,inf,inf,0\n")


@pytest.mark.parametrize("method", ["predict", "predict_proba", "scores", "encode", "transform"])
def test_a_warning_points_at_the_callers_line(method):
    """Python shows a warning once for each line, so ours would hide all but a program's first."""
    model, _ = fit("colour,label\n" + "red,a\nblue,b\n" * 20)
    with pytest.warns(UserWarning, match="unknown categories") as caught:
        getattr(model, method)({"colour": ["red", "green"]})
    assert {warning.filename for warning in caught} == {__file__}
