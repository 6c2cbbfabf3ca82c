"""Sentences become sparse TF-IDF features."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from trained import fit, predict_text

from perceptron_torch import load
from perceptron_torch.data.dataset import load_dataset
from perceptron_torch.data.schema import fitting, words
from perceptron_torch.data.settings import DataSettings

RANDOM = np.random.default_rng(0)
FILLERS = ["please", "see", "today,", "my", "friend", "can", "you", "now", "Soon", "it's"]
LABELS = np.array(["ham", "spam"] * 50)
MESSAGES = [
    " ".join([*RANDOM.choice(FILLERS, 3), "free prize" if label == "spam" else "lunch meeting"])
    for label in LABELS
]
FRAME = pd.DataFrame(
    {
        "key": [f"AB-{row * 37:04}" for row in range(100)],
        "message": MESSAGES,
        "hour": RANDOM.integers(0, 24, 100),
        "y": LABELS,
    }
)


@pytest.fixture(autouse=True)
def in_empty_folder(cli):
    """The `cli` fixture moves to one."""


def roles(model):
    return [column.role for column in model.preprocessing.columns]


def test_the_features_are_scikit_learns_fitted_on_the_training_rows():
    model, dataset = fit(FRAME.to_csv(index=False))
    assert roles(model) == ["identifier", "text", "number", "label"]
    assert dataset.train.x.is_sparse_csr
    seen = FRAME.message[dataset.train.source_rows.numpy()]
    whole = TfidfVectorizer(token_pattern=r"\b\w+\b", ngram_range=(1, 2), sublinear_tf=True)
    pieces = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 5), sublinear_tf=True)
    expected = np.hstack([v.fit(seen).transform(MESSAGES).toarray() for v in (whole, pieces)])
    np.testing.assert_allclose(model.encode("train.csv")[:, :-1], expected, atol=1e-6)
    np.testing.assert_array_equal(
        model.transform(FRAME)[dataset.test.source_rows], dataset.test.x.to_dense()
    )
    kinds = dict(
        zip(model.preprocessing.feature_names, model.preprocessing.feature_kinds, strict=True)
    )
    assert [kinds[n] for n in ("message: free prize", "message: [_fre]", "hour")] == [
        "word",
        "piece",
        "number",
    ]


def test_full_names_are_not_text():
    names = [
        f"{a} {b}, Mr. {c}"
        for a in ["Al", "Bo", "Cy", "Di", "Ed"]
        for b in ["Ng", "Wu", "Li", "Ho"]
        for c in ["Fox", "Day", "Roe", "Lee", "May"]
    ]
    assert roles(fit(FRAME.assign(key=names).to_csv(index=False))[0])[0] == "identifier"


@pytest.mark.parametrize(
    ("given", "count"), [("false", 0), ("[]", 0), ("0", 1), ("[0,message]", 2)]
)
def test_the_command_takes_each_form_of_the_setting(cli, given, count):
    FRAME.to_csv("in.csv", index=False)
    cli(f"train --data.source in.csv --data.text {given} --trainer.max_epochs 1 --output run")
    assert roles(load("run")).count("text") == count


def test_the_setting_names_the_text_columns():
    content = FRAME.to_csv(index=False)
    for none in False, []:
        assert "text" not in roles(fit(content, text=none)[0])
    assert roles(fit(content, text=0)[0])[0] == "text"


def test_label_tab_message_without_a_header(cli):
    rows = [f"{label}\t{message}\n" for label, message in zip(LABELS, MESSAGES, strict=True)]
    rows[2:2] = 'ham\t"so far, so good\n', 'ham\t"Hi" she said\n', 'ham\tlunch at 5"\n'
    model, _ = fit("".join(rows), label=0)
    assert model.predict("train.csv")[5:].tolist() == LABELS[2:].tolist()
    assert predict_text(cli, "hello, a free prize\nwell, lunch meeting\n") == ["spam", "ham"]
    assert predict_text(cli, "spam\twin 1000 free prize\n") == ["spam"]
    assert len(model.predict([[""], ["!"], [None]])) == 3


def test_a_language_without_spaces():
    topics = {"ham": "午餐会议", "spam": "免费大奖"}
    messages = [
        "".join(RANDOM.choice(list("请今天我你可以现在朋友"), 5)) + topics[y] for y in LABELS
    ]
    model, _ = fit(FRAME.assign(message=messages)[["message", "y"]].to_csv(index=False))
    assert model.predict({"message": ["领取大奖", "明天的会议"]}).tolist() == ["spam", "ham"]


def test_many_classes_of_little_text_get_a_small_model(cli):
    words = ["".join(letters) for letters in RANDOM.choice(list("abcdefghijklmnop"), (20_000, 6))]
    texts = [" ".join(words[start : start + 5]) for start in range(0, 20_000, 5)]
    pd.DataFrame({"text": texts, "y": np.arange(4000) % 500}).to_csv("many.csv", index=False)
    assert load_dataset(DataSettings(source="many.csv")).preprocessing.features == 16_000


def test_the_vocabulary_is_bounded_and_exports(cli, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_TERMS", 40)
    model, _ = fit(FRAME.to_csv(index=False))
    assert model.preprocessing.features == 41
    cli("export --model model --output model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    scores = session.run(["scores"], {"features": model.encode(FRAME)})[0]
    np.testing.assert_allclose(scores, model.scores(FRAME), atol=1e-4)


def test_plain_lines_with_stray_quotes_are_never_merged(cli):
    model, _ = fit(FRAME[["message", "y"]].to_csv(index=False))
    lines = ['"a free prize', "lunch meeting, now", 'a free prize"']
    assert model.predict(lines).tolist() == ["spam", "ham", "spam"]
    assert predict_text(cli, "\n".join(lines[:2])) == ["spam", "ham"]
    assert "--delimiter to none" in predict_text(cli, "\n".join(lines), status=1)
    assert predict_text(cli, "\n".join(lines), "--delimiter none") == ["spam", "ham", "spam"]
    assert predict_text(cli, 'message\n"a free\nprize"\n') == ["spam"]


def test_the_vocabulary_sees_every_class_of_a_rotation(monkeypatch):
    monkeypatch.setattr(words, "MAX_VOCABULARY_CHARACTERS", sum(map(len, MESSAGES)) * 2 // 3)
    model, _ = fit(FRAME.to_csv(index=False), test_fraction=0, validation_fraction=0)
    assert model.preprocessing.columns[1].vocabulary.texts == 50
    assert {"message: prize", "message: lunch"} < set(model.preprocessing.feature_names)


def test_a_text_that_is_cut_is_pointed_out():
    frame = FRAME.assign(message=["long " * 5000, *MESSAGES[1:]])
    model, dataset = fit(frame.to_csv(index=False))
    assert "message: texts are cut at 20,000 characters" in dataset.summary
    with pytest.warns(UserWarning, match="cut at 20,000"):
        model.predict(frame)
