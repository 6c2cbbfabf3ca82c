"""A table as people save it gives the clean table's tensors, or an error that names the cause."""

import gzip
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from birds import birds
from pyarrow import parquet

from perceptron_torch.data.dataset import load_dataset
from perceptron_torch.data.preprocessing import Preprocessing
from perceptron_torch.data.readers.layout import Request
from perceptron_torch.data.readers.sources import read_batches
from perceptron_torch.data.settings import DataSettings, Format
from perceptron_torch.earlier_formats.rows import EarlierSource
from perceptron_torch.inputs import limits

FRAME = birds()
CLEAN = FRAME.to_csv(index=False, na_rep="NA")
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **settings):
        path = tmp_path / name
        if callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(DataSettings(source=str(path), **settings))

    return read


def with_line(number, line):
    lines = CLEAN.splitlines()
    return "\n".join([*lines[: number - 1], line, *lines[number:]])


def roles(dataset):
    return {column.name: column.role for column in dataset.preprocessing.columns}


SAVED = {
    "semicolons": FRAME.to_csv(index=False, sep=";", decimal=","),
    "headerless-semicolons": FRAME.to_csv(index=False, sep=";", decimal=",", header=False),
    "quoted-decimal-commas": FRAME.to_csv(index=False, decimal=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "blanks": FRAME.to_csv(index=False, sep=" ", na_rep="?", quoting=2).replace(" ", " \t "),
    "padded": CLEAN.replace(",", " , "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "headerless-bom": BODY.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "headerless": BODY,
    "title": "Survey of 2024, final\n\n" + CLEAN,
    "padded-title": "Survey,,,,\n,,,,\n" + CLEAN,
    "title-without-header": "Survey\n" + BODY,
    "sep-line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty-rows": "\n" + CLEAN.replace("Auk\n", "Auk\n\n,,,,\n  \n"),
    "trailing-commas": CLEAN.replace("\n", ",\n"),
    "trailing-commas-in-rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "pandas-index": FRAME.to_csv(),
    "numbered-header": FRAME.set_axis(range(5), axis=1).to_csv(index=False),
    "letter-case": CLEAN.replace("Tern", "TERN", 3).replace("Reef", "reef", 4),
    "thousands": FRAME.assign(mass=FRAME.mass.map("{:,}".format)).to_csv(index=False),
    "dates": FRAME.assign(seen="03/04/2024")[["seen", *FRAME]].to_csv(index=False),
    "x.csv.gz": gzip.compress(CLEAN.encode()),
    "x.xlsx": lambda path: FRAME.to_excel(path, index=False, startrow=2, startcol=1),
    "x.parquet": lambda path: (
        FRAME.set_axis(np.arange(90) ** 2).astype({"island": "category"}).to_parquet(path)
    ),
}


@pytest.mark.parametrize("way", SAVED)
def test_ordinary_ways_of_saving(read, way):
    clean, other = read(CLEAN), read(SAVED[way], way if "." in way else "other.csv")
    assert other.preprocessing.classes.values == ["Auk", "Pétrel", "Tern"]
    assert sum(map(len, other.splits.values())) == 90
    for name, split in clean.splits.items():
        assert torch.equal(other.splits[name].x, split.x) and torch.equal(
            other.splits[name].y, split.y
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_line(30, "Reef,1,2,Auk"), "line 30 has 4 cells"),
        (with_line(30, "Reef,1,2,3,4,Auk"), "line 30 has 6 cells"),
        ("Reef,1,2\n" + BODY, "line 1 has 3 cells"),
        (with_line(30, 'Reef,1,2,3,"Auk'), "quote on line 30"),
        (with_line(30, "Reef,tall,2,3,Auk"), "'wing mm', data row 29: 'tall' is not a number"),
        (with_line(30, HEADER), "is not a number"),
        ("Reef,tall,2,3,Auk\n" + BODY, "header or data with a stray word"),
        (with_line(30, "Reef,inf,2,3,Auk"), "data row 29: 'inf' is infinity"),
        (with_line(30, "Reef,1,2,3,"), "no label in 1 row.*data row 29"),
        (with_line(30, "NA,NA,NA,NA,NA"), "no label in 1 row"),
        (FRAME.iloc[:, :4].dropna().to_csv(index=False), "looks continuous.*data.label"),
        (FRAME.assign(species="Auk").to_csv(index=False), "only one class"),
        (FRAME.assign(species=list("aAb") * 30).to_csv(index=False), "data.match_case"),
        ("a;y\n" + "1,234;u\n950;v\n" * 9, "data.decimal"),
        (CLEAN.encode("cp1252"), "not UTF-8.*data.encoding"),
        (CLEAN.replace("bill", "mass"), "2 columns named 'mass'"),
        ("a,y\n-,-\n" + "1,1\n2,0\n" * 9, "data row 1 has '-'"),
        ("a,y\n" + "1,1\n2,0\n" * 9 + "27,9\n", "data row 19 holds the totals"),
        ("a,b,y\n" + "1,3.5,no\n2,,yes\n" * 9 + "27,31.5,Total\n", "data row 19 holds the totals"),
        ("% birds\n@RELATION birds\n@attribute a {u, v}\n@data\n" + BODY, "ARFF or KEEL"),
        (HEADER, "no rows"),
        ("", "no rows"),
    ],
    ids=lambda value: str(value)[-25:].encode("unicode_escape").decode(),
)
def test_errors_name_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_settings_settle_what_is_ambiguous(read):
    assert (
        read(CLEAN.encode("cp1252"), encoding="cp1252").preprocessing.classes.values[1] == "Pétrel"
    )
    cased = FRAME.assign(species=list("aAb") * 30).to_csv(index=False)
    assert read(cased, match_case=True).preprocessing.classes.values == ["A", "a", "b"]
    assert roles(
        read(
            CLEAN,
            label="ISLAND",
            drop=[2, "bill"],
            missing=[],
            categorical="wing mm",
            test_fraction=0,
        )
    ) == {
        "island": "label",
        "wing mm": "category",
        "mass": "dropped",
        "bill": "dropped",
        "species": "category",
    }


def test_columns_that_are_no_features_are_left_out_and_reported(read):
    extras = {
        "tag": [f"B-{i}" for i in range(90)],
        "bird_id": np.arange(90) * 7 + 1000,
        "remark": [f'seen, "twice"\non day {i}' for i in range(90)],
        "year": 2024,
        "doors": ["2", "4", "5more"] * 30,
    }
    dataset = read(pd.concat([pd.DataFrame(extras), FRAME], axis=1).to_csv(index=False))
    assert [roles(dataset)[name] for name in extras] == ["identifier"] * 3 + [
        "constant",
        "category",
    ]
    assert (
        "left out as identifier (see data.text and data.categorical): tag, bird_id, remark"
        in dataset.summary
    )


def test_labels_keep_their_spelling_and_sort_as_numbers(read):
    labels = ["+10", "2", "-1"] * 29 + ["10.0", "2", "-1"]
    assert read(FRAME.assign(species=labels).to_csv(index=False)).preprocessing.classes.values == [
        "-1",
        "2",
        "+10",
    ]


def test_only_training_rows_shape_the_preprocessing(read):
    clean = read(CLEAN)
    changed = FRAME.copy()
    changed.loc[clean.test.source_rows.numpy(), ["mass", "island"]] = 10**6, "Elsewhere"
    assert torch.equal(read(changed.to_csv(index=False)).train.x, clean.train.x)
    torch.testing.assert_close(clean.train.x[:, 3:].mean(0), torch.zeros(3))
    assert clean.test.y.bincount().tolist() == [6, 6, 6]


def test_unseen_test_labels_show_both_spellings(read, tmp_path):
    (tmp_path / "test.csv").write_text(BODY.replace("\n", ".\n"))
    with pytest.raises(ValueError, match=r"never seen in training: 'Auk\.'.*labels are 'Auk'"):
        read(BODY, test_source=str(tmp_path / "test.csv"))


def test_a_parquet_column_of_embeddings(read):
    frame = pd.DataFrame(
        {"embedding": list(np.random.default_rng(0).random((90, 6))), "y": FRAME.species}
    )
    assert read(frame.to_parquet, "x.parquet").train.x.shape[1] == 6


def test_a_parquet_column_of_tensors(read):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(
        np.random.default_rng(0).random((90, 2, 3))
    )
    table = pa.table({"image": tensors, "y": FRAME.species})
    assert read(lambda path: parquet.write_table(table, path), "x.parquet").train.x.shape[1] == 6


def test_labels_with_leading_zeros_are_different_classes(read):
    content = FRAME.assign(species=["007", "07", "7"] * 30).to_csv(index=False)
    assert read(content).preprocessing.classes.values == ["7", "07", "007"]


def test_values_that_differ_by_a_full_stop_are_pointed_out(read):
    summary = read(CLEAN.replace("Reef,", "Reef.,", 9).replace("Auk\n", "Auk.\n", 1)).summary
    assert "island has both 'Reef' and 'Reef.', which count as different" in summary
    assert "the label has both 'Auk' and 'Auk.', which count as different" in summary


@pytest.mark.parametrize("negative", ["({})", "{}-"])
def test_negatives_as_accounts_write_them_are_numbers(read, negative):
    values = np.arange(90) % 20 - 10.5
    spelled = [negative.format(-value) if value < 0 else value for value in values]
    plain, bracketed = (read(FRAME.assign(bill=v).to_csv(index=False)) for v in (values, spelled))
    assert torch.equal(bracketed.train.x, plain.train.x)


def test_mostly_numbers_never_become_categories_silently(read):
    few = FRAME.assign(bill=["2", "4", "more"] * 30).to_csv(index=False)
    assert "bill is mostly numbers, but not read as numbers because of 'more'" in read(few).summary
    units = read(FRAME.assign(bill=[f"{row % 20} mm" for row in range(90)]).to_csv(index=False))
    assert any(line.startswith("bill looks like numbers, but") for line in units.summary)
    many = FRAME.assign(bill=[f"{row} mm" if row % 3 == 0 else row % 40 for row in range(90)])
    with pytest.raises(ValueError, match="'0 mm' is not a number"):
        read(many.to_csv(index=False))


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        (
            'y\tx\nb\t"so far, so good\na\tfine"\nb\t"Hi" she said\n',
            ['"so far, so good', 'fine"', '"Hi" she said'],
        ),
        (
            'y,x\nb,"Hi" she said\na, "one, two" \nb,5" nail\n',
            ['"Hi" she said', "one, two", '5" nail'],
        ),
        ("y,x\n'no','low'\n'no','a, b'\n'no',it's\n'no','tis\n", ["low", "a, b", "it's", "'tis"]),
        ('y\tx\nb\t"two\nlines"\na\t"a ""b"""\n', ["two\nlines", 'a "b"']),
    ],
)
def test_quotes_as_people_type_them(tmp_path, content, cells):
    (tmp_path / "x.txt").write_text(content)
    (table,) = read_batches(str(tmp_path / "x.txt"), Request(Format(header=True)))
    assert table.columns[1].to_pylist() == cells


@pytest.mark.parametrize("first", [1, 1001])
def test_a_row_counter_with_a_gap_is_left_out(read, first):
    frame = FRAME.sort_values("species")
    frame.insert(0, "No", np.delete(np.arange(91), 40) + first)
    assert roles(read(frame.to_csv(index=False)))["No"] == "identifier"


def test_formulas_without_a_stored_value_are_refused(read):
    with pytest.raises(ValueError, match=r"cell C2 .*recalculate and save"):
        read(lambda path: FRAME.assign(mass="=B2*2").to_excel(path, index=False), "x.xlsx")


def test_many_categories_stay_sparse(read, monkeypatch, tmp_path):
    codes = np.random.default_rng(0).integers(0, 250, (4000, 3))
    frame = pd.DataFrame(codes).map("c{}".format).add_prefix("code")
    content = frame.assign(size=codes[:, 0] % 7, y=codes[:, 1] % 2).to_csv(index=False)
    sparse = read(content).train
    assert sparse.x.is_sparse_csr and len(sparse.x.values()) == 4 * len(sparse)
    earlier = EarlierSource(DataSettings(source=str(tmp_path / "table.csv")))
    earlier_sum = earlier.split(0).train.checksum()
    monkeypatch.setattr(Preprocessing, "is_sparse", False)
    dense = read(content).train
    assert torch.equal(sparse.x.to_dense(), dense.x)
    assert earlier.split(0).train.checksum() == earlier_sum


@pytest.mark.parametrize("name", ["x.csv.gz", "x.xlsx", "x.npz", "x.parquet"])
def test_a_small_file_that_unpacks_to_a_huge_one_is_refused(read, monkeypatch, name):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1_000_000)

    def write(path):
        if name == "x.csv.gz":
            path.write_bytes(gzip.compress(b"1,a\n2,b\n" * 1_000_000))
        elif name == "x.parquet":
            pd.DataFrame({"x": ["x" * 10_000] * 1000, "y": [0, 1] * 500}).to_parquet(path)
        else:
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr("member", bytes(8_000_000))

    with pytest.raises(ValueError, match="the limit is 250 times its size"):
        read(write, name)


def test_a_wild_cell_changes_neither_the_scale_nor_the_fill(read):
    x = np.random.default_rng(0).normal(size=(2000, 3))
    frame = pd.DataFrame(x + 1e9, columns=list("abc")).assign(y=x[:, 0] > 0)
    wild = int(read(frame.to_csv(index=False)).train.source_rows[5])
    frame.loc[wild, "a"] = 9999999999
    dataset = read(frame.to_csv(index=False))
    assert dataset.preprocessing.scaling.fill[0] == pytest.approx(1e9, abs=0.1)
    is_tame = dataset.train.source_rows != wild
    expected = x[dataset.train.source_rows[is_tame]]
    np.testing.assert_allclose(dataset.train.x[is_tame], expected, atol=0.2)


def test_each_column_is_measured_on_the_values_that_it_has(read):
    random = np.random.default_rng(0)
    x = random.normal(size=(40, 30)) * np.arange(1, 31) + 100
    frame = pd.DataFrame(x).add_prefix("x").mask(random.random(x.shape) < 0.1)
    dataset = read(frame.assign(y=[0, 1] * 20).to_csv(index=False))
    seen, about = frame.iloc[dataset.train.source_rows.numpy()], dataset.preprocessing
    np.testing.assert_allclose(about.scaling.fill, seen.mean())
    np.testing.assert_allclose(about.scaling.scale, seen.std(ddof=0))


def test_a_mostly_zero_column_keeps_its_zeros_and_is_filled_with_its_mean(read):
    dataset = read(FRAME.assign(bill=[0] * 9 * 9 + [5] * 9).to_csv(index=False))
    filled = (dataset.train.source_rows >= 81).double().mean()
    assert (dataset.train.x[:, -1] != 0).double().mean() == filled
    assert dataset.preprocessing.scaling.fill[-1] == pytest.approx(5 * filled)
