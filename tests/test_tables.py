"""A table as people save it gives the clean table's tensors, or an error that names the cause."""

import gzip

import numpy as np
import pandas as pd
import pytest
import torch
from birds import birds

from perceptron_torch.data.dataset import load_dataset
from perceptron_torch.data.settings import DataSettings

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
        (with_line(30, "Reef,inf,2,3,Auk"), "data row 29 is infinity"),
        (with_line(30, "Reef,1,2,3,"), "no label in 1 row.*data row 29"),
        (with_line(30, "NA,NA,NA,NA,NA"), "no label in 1 row"),
        (FRAME.iloc[:, :4].dropna().to_csv(index=False), "looks continuous.*data.label"),
        (FRAME.assign(species="Auk").to_csv(index=False), "only one class"),
        (FRAME.assign(species=list("aAb") * 30).to_csv(index=False), "data.match_case"),
        ("a;y\n" + "1,234;u\n950;v\n" * 9, "data.decimal"),
        (CLEAN.encode("cp1252"), "not UTF-8.*data.encoding"),
        (CLEAN.replace("bill", "mass"), "2 columns named 'mass'"),
        ("a,y\n-,-\n" + "1,1\n2,0\n" * 9, "data row 1 has '-'"),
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
