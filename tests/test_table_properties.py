"""Generated tables, in many spellings, are read as the values that they were made from."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from trained import fit, small_blocks

ROWS = 40
WORDS = ["red", "dark, blue", 'say "hi"', "it's", "two\nlines", "#1", "a;b|c", "Île", "x\ry"]
CODES = ["007", "07", "7", "1.1", "1.10", "A1"]


@dataclass
class Spelling:
    delimiter: str
    decimal: str
    groups: bool
    brackets: bool
    gap: str
    line_end: str
    quoting: int
    title: bool
    minus_last: bool

    def cell(self, value):
        if pd.isna(value):
            return self.gap
        if isinstance(value, str):
            return value
        digits = f"{abs(value):,}" if self.groups else str(abs(value))
        digits = digits.translate(str.maketrans(".,", ",.")) if self.decimal == "," else digits
        negative = (
            f"({digits})" if self.brackets else f"{digits}-" if self.minus_last else f"-{digits}"
        )
        return digits if value >= 0 else negative

    def text(self, frame, header=True):
        file = io.StringIO()
        file.write(f"Survey{self.line_end}" * self.title)
        for row in [list(frame)] * header + frame.astype(object).to_numpy().tolist():
            line = io.StringIO()
            csv.writer(line, delimiter=self.delimiter, quoting=self.quoting).writerow(
                map(self.cell, row)
            )
            file.write(line.getvalue().removesuffix("\r\n") + self.line_end)
        return file.getvalue()


spellings = st.builds(
    Spelling,
    delimiter=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    gap=st.sampled_from(["", "NA", "?"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)


@st.composite
def frames(draw):
    random = np.random.default_rng(draw(st.integers(0, 999)))
    makers = {
        "size": lambda: random.integers(1001, 9999, ROWS) / 1000,
        "count": lambda: random.integers(-5000, 5000, ROWS),
        "word": lambda: random.choice(WORDS, ROWS),
        "code": lambda: random.choice(CODES, ROWS),
    }
    kinds = draw(st.lists(st.sampled_from(list(makers)), min_size=1, max_size=4, unique=True))
    frame = pd.DataFrame({kind: makers[kind]() for kind in kinds}).astype(object)
    frame["price"] = random.normal(0, 2000, ROWS).round(2)
    frame = frame.mask(random.random(frame.shape) < 0.1)
    frame.insert(draw(st.sampled_from([0, frame.shape[1]])), "y", (["u", "v", "w"] * ROWS)[:ROWS])
    return frame


def fit_frame(frame, spelling):
    codes = ["code"] if "code" in frame else []
    return fit(spelling.text(frame), label="y", categorical=codes, test_fraction=0.3)


def scores_or_refusal(model, data):
    """`None` where the file is refused for a doubt that a flag settles."""
    try:
        return model.scores(data)
    except ValueError as error:
        assert "set data.decimal" in str(error) or "set data.header" in str(error)
        return None


@settings(max_examples=60)
@given(frames(), spellings, spellings, st.booleans(), st.booleans(), st.integers(1, 300))
def test_a_row_scores_the_same_alone_and_in_any_file(
    cli, recwarn, frame, first, later, has_header, has_label, block
):
    model, _ = fit_frame(frame, first)
    expected, rows = model.scores(frame), frame if has_label else frame.drop(columns="y")
    with small_blocks(block):
        np.testing.assert_allclose(model.scores("train.csv"), expected, atol=1e-9)
        for part in slice(None), slice(0, 1), slice(1, 2), slice(2, 5):
            if rows[part].isna().all(axis=None):
                continue  # Nothing would tell the delimiter, or a title from a header.
            Path("later.csv").write_bytes(later.text(rows[part], has_header).encode())
            scores = scores_or_refusal(model, "later.csv")
            if part == slice(None) and later.decimal == first.decimal and has_header:
                assert scores is not None
            if scores is not None:
                assert len(scores) == len(rows[part])
                np.testing.assert_allclose(scores, expected[part], atol=1e-9)


@settings(max_examples=15)
@given(frames(), spellings)
def test_every_format_scores_as_the_test_rows_did_in_training(cli, recwarn, frame, spelling):
    model, dataset = fit_frame(frame, spelling)
    in_training = next(model.score_slabs(dataset.test.slabs()))
    frame.to_csv("rows.csv", index=False, lineterminator="\r\n")
    frame.to_csv("rows.tsv", index=False, lineterminator="\r\n", sep="\t")
    frame.to_parquet("rows.parquet")
    frame.to_excel("rows.xlsx", index=False)
    formats = "train.csv", "rows.csv", "rows.tsv", "rows.parquet", "rows.xlsx"
    for data in *formats, frame, frame.to_numpy():
        scores = scores_or_refusal(model, data) if spelling.decimal == "," else model.scores(data)
        if scores is not None:
            assert len(scores) == ROWS
            np.testing.assert_allclose(scores[dataset.test.source_rows], in_training, atol=1e-9)


@settings(max_examples=40)
@given(frames(), spellings, st.sampled_from([",", ";", "|", " ", None]), st.randoms())
def test_labels_groups_and_weights_are_read_in_any_spelling_and_place(
    cli, recwarn, frame, spelling, separator, shuffler
):
    random, names = np.random.default_rng(shuffler.randrange(999)), ["p", "q", "r"]
    y, groups = random.random((ROWS, 3)) < 0.5, random.choice(WORDS, ROWS)
    weights = random.integers(0, 500_000, ROWS) / 100
    features = frame.drop(columns=["y", "code"], errors="ignore")
    if separator:
        labels = {"y": [separator.join(np.array(names)[row]) for row in y]}
    else:
        labels = dict(zip(names, y.T.astype(int), strict=True))
    frame = features.assign(**labels, who=groups, w=weights)
    frame = frame[[*shuffler.sample(list(frame), frame.shape[1])]]
    model, dataset = fit(
        spelling.text(frame), label=list(labels), label_separator=separator, group="who", weight="w"
    )
    assert {c.name for c in model.preprocessing.columns if c.is_feature} <= set(features)
    order, seen = [names.index(name) for name in model.classes], []
    for split in dataset.splits.values():
        index = split.source_rows.numpy()
        assert split.y.tolist() == y[index][:, order].tolist()
        np.testing.assert_allclose(split.weights, weights[index], rtol=1e-6)
        seen += set(groups[index])
    assert sorted(seen) == sorted(set(groups))
    np.testing.assert_allclose(model.scores("train.csv"), model.scores(features), atol=1e-9)
