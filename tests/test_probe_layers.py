import tempfile

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score
from torch import nn

from perceptron_torch import PerceptronClassifier, probe_layers
from perceptron_torch.probe import store
from perceptron_torch.report.pictures import accuracy_by_depth

RANDOM = torch.Generator().manual_seed(0)
Y = torch.arange(900) % 3
X = torch.randn(900, 8, generator=RANDOM) + 2.5 * torch.eye(8)[Y] + 5
PLAIN = nn.Sequential(nn.Identity())


def in_batches(*columns):
    return list(zip(*(column.split(100) for column in columns), strict=True))


def study(x=X, y=Y, *more, model=PLAIN, **options):
    batches = in_batches(x, y, *more)
    loaders = {"train_loader": batches[:6], "test_loader": batches[6:]}
    return probe_layers(model, "*", **loaders, progress=False, **options)


def test_the_figures_are_those_of_the_estimator():
    y = (Y == 0).long()
    found, fitted = study(X, y), PerceptronClassifier().fit(X[:600], y[:600])
    accuracy, chances = fitted.score(X[600:], y[600:]), fitted.predict_proba(X[600:])[:, 1]
    (record,) = found.records
    assert found == {"0": pytest.approx(accuracy)} and accuracy > 0.9
    assert record["baseline"] == pytest.approx(2 / 3) and record["rows"] == 300
    assert record["log_loss"] == pytest.approx(log_loss(y[600:], chances), rel=1e-4)
    assert record["roc_auc"] == pytest.approx(roc_auc_score(y[600:], chances), rel=1e-4)
    for end in record["low"], record["high"]:  # Wilson's ends are 1.96 of their own errors away.
        assert abs(end - accuracy) == pytest.approx(1.96 * (end * (1 - end) / 300) ** 0.5, rel=1e-3)
    assert record["low"] < accuracy < record["high"]
    probe = found.probes["0"]
    torch.testing.assert_close(
        X @ probe.weight[0] + probe.bias,
        torch.tensor(fitted.decision_function(X)),
        rtol=1e-3,
        atol=0.01,
    )


def test_label_sets_test_loaders_and_controls_share_one_pass():
    model, calls = nn.Sequential(nn.Identity(), nn.Sequential(nn.Linear(8, 1))), []
    model.register_forward_hook(lambda *_: calls.append(1))
    partial = (Y == 0).long().where(torch.arange(900) % 5 > 0, -100)
    batches = in_batches(X, Y, partial)
    tests = {"same": batches[6:], "moved": [(x.flip(1), *rest) for x, *rest in batches[6:]]}
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), np.random.get_state()[2]
    labels = {"class": 1, "first": lambda batch: batch[2]}
    found = probe_layers(model, "*", iter(batches[:6]), tests, labels=labels, control=True)
    assert len(calls) == 12 and torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all() and np.random.get_state()[2] == before[2]
    table = pd.DataFrame(found.records).set_index(["layer", "labels", "test"])
    assert len(table) == 8 and list(found) == ["0", "1"]
    assert found["0"] == table.accuracy["0", "class", "same"] > 0.9
    assert table.accuracy["0", "first", "same"] > 0.9 and table.rows["0", "first", "same"] == 240
    assert table.accuracy["0", "class", "moved"] < 0.5
    assert (table.control_accuracy < table.baseline + 0.08).all()
    assert (
        found.probes["0"] is found.probes["0", "class"] and found.probes["0", "first"].classes == 2
    )
    named = study(X, Y, partial, labels=labels, control="first")
    (record,) = named.records
    assert record["control_accuracy"] == table.accuracy["0", "first", "same"]

    ax = accuracy_by_depth(found)
    legend = [entry.get_text() for entry in ax.get_legend().get_texts()]
    assert legend[0] == "class, same" and legend[4:] == ["control", "most frequent class"]
    assert len(ax.collections) == 4 and list(ax.lines[0].get_ydata()) == list(found.values())


def test_two_studies_on_one_axis_are_told_apart():
    ax = accuracy_by_depth({"b": 0.5, "c": 0.7}, accuracy_by_depth({"a": 0.9, "b": 0.8}))
    assert ax.lines[0].get_color() != ax.lines[1].get_color()
    assert len({entry.get_text() for entry in ax.get_legend().get_texts()}) == 2
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["a", "b", "c"]


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.dropout, self.calls = nn.Embedding(5, 16), nn.Dropout(0.9), 0

    def forward(self, input_ids, attention_mask):
        self.calls += 1
        return self.dropout(self.embedding(input_ids))


@pytest.mark.parametrize("pool", ["mean", "max", "first", "last"])
def test_tokens_are_pooled_by_the_mask_unless_they_have_labels(pool):
    y, mask = torch.arange(400) % 5, torch.tensor([0, 1, 1, 0, 0, 0]).expand(400, 6)
    tokens = torch.where(mask > 0, y[:, None], torch.randint(5, (400, 6)))
    keys = "input_ids", "attention_mask", "topic", "tags"
    columns = tokens, mask, y, tokens.where(mask > 0, -100)
    batches = [dict(zip(keys, batch, strict=True)) for batch in in_batches(*columns)]
    model, names = Reader(), ["embedding", "dropout"]
    labels = {"topic": "topic", "tags": "tags"}
    found = probe_layers(
        model, names, 5, batches[:3], batches[3:], epochs=2, pool=pool, labels=labels
    )
    assert [(r["accuracy"], r["rows"]) for r in found.records] == [(1, 100), (1, 200)] * 2
    assert model.calls == 2 * 3 + 1 and model.training and model.dropout.training


def test_a_compiled_model_that_has_run():
    model = torch.compile(nn.Sequential(nn.Identity(), nn.Tanh()).eval(), backend="eager")
    with torch.no_grad():
        model(X[:100])
    assert study(model=model)["0"] == study()["0"]


@pytest.mark.parametrize("known", [2, 3])
def test_classes_that_training_lacks_count_as_wrong(known):
    y = 2 * Y.clamp(max=known - 1)
    y[-30:], y[-60:-30] = 7, 1
    found = study(X, y)
    (record,), probe = found.records, found.probes["0"]
    assert 0.72 < record["accuracy"] <= 0.8 and 1 < record["log_loss"] < 20
    assert record["accuracy"] == pytest.approx((probe.predict(X) == y)[600:].float().mean())
    expected = PerceptronClassifier().fit(X[:600], y[:600]).predict_proba(X)
    assert np.allclose(probe.predict_proba(X)[:, : 2 * known : 2], expected, atol=1e-4)
    probe.update(X, y)
    assert (probe.predict(X) == y).float().mean() > 0.8


@pytest.mark.parametrize(("count", "classes"), [(2, None), (4, None), (3, 3)])
def test_several_labels_a_row_even_beside_as_many_tokens(count, classes):
    y = (X[:, :count] > 5.5).long()
    found = study(X[:, None].expand(-1, 3, -1), y, classes=classes) if classes else study(X, y)
    (record,) = found.records
    assert record["micro_f1"] > 0.9 and record["rows"] == 300
    assert record["accuracy"] == pytest.approx(
        (found.probes["0"].predict(X) == y)[600:].float().mean()
    )


def test_narrow_labels_and_a_numpy_count():
    assert study(X, (100 * Y).byte(), classes=np.int64(300)) == study()


@pytest.fixture
def files(monkeypatch):
    opened, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: opened.append(make()) or opened[-1])
    return opened


@pytest.mark.parametrize("scale", [1, 1e5, 1e-9])
def test_features_in_a_file_give_the_same_accuracy(files, scale):
    expected = study(X * scale)["0"]
    assert not files
    found = study(X * scale, memory_share=20_000 / store.machine_bytes())
    assert found["0"] == pytest.approx(expected, abs=0.02) and expected > 0.9
    assert files and all(file.closed for file in files)


def test_a_file_is_in_half_precision_until_a_value_would_overflow():
    kept = store.FeatureStore(memory_share=0)
    kept.append("layer", X)
    assert kept.read("layer").dtype == np.float16
    kept.append("layer", X * 1e5)
    assert np.array_equal(kept.read("layer"), torch.cat([X.half().float(), X * 1e5]))
    kept.close()


def test_errors_name_their_cause_and_leave_nothing_behind(files):
    model = nn.Sequential(nn.Identity())
    for y, message in [
        (Y.where(torch.arange(900) < 899, -1), "class indices from 0.* one is -1"),
        (Y + 0.5, "one is 0.5"),
        (Y.where(torch.arange(900) < 600, -100), "the test loader gave no finite rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            study(X, y, model=model, memory_share=0)
    with pytest.raises(ValueError, match="labels='typo' gives no class indices"):
        study(control="typo")
    assert files and all(file.closed for file in files)
    assert model.training and not model[0]._forward_hooks
    model[0].idle = nn.Identity()
    with pytest.raises(ValueError, match="idle did not run"):
        probe_layers(model, "0.*", in_batches(X, Y), in_batches(X, Y))
    with pytest.warns(UserWarning, match="left out 9 rows of 0 that are not finite"):
        assert study(X.where(torch.arange(900)[:, None] % 100 > 0, torch.inf))["0"] > 0.9
