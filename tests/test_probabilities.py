"""Probabilities of saved models, and models made from an estimator's parts."""

import io
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from torch.autograd.functional import hessian, jacobian

from perceptron_torch import Perceptron, load
from perceptron_torch.functional import class_indices, probabilities
from perceptron_torch.learning.calibration import _log_loss
from perceptron_torch.saved.export import export_onnx
from perceptron_torch.saved.model import Model

VERSION_1 = Path(__file__).with_name("fixtures") / "birds_v1.safetensors"
X = np.random.default_rng(0).normal(size=(40, 4))


def random_layer(classes, **options):
    layer = Perceptron(4, 1 if classes == 2 else classes, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


@pytest.mark.parametrize("scores", [[[1e-30], [0.0], [-1e-30]], [[0.0, 1e-30, 1e-30]]])
def test_the_narrowest_win_is_still_the_most_probable(scores):
    scores = torch.tensor(scores)
    assert torch.equal(probabilities(scores, 3.0).argmax(1), class_indices(scores))


@pytest.mark.parametrize("classes", [["no", "yes"], ["a", "b", "c"]])
def test_python_the_command_and_onnx_give_the_same_probabilities(cli, classes):
    Model.for_arrays(random_layer(len(classes)), classes, 2.5).save("model")
    model = load("model")
    scores = np.pad(model.scores(X), [(0, 0), (len(classes) == 2, 0)])
    expected = softmax(scores / 2.5, axis=1)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-6)

    np.save("x.npy", X)
    written = pd.read_csv(io.StringIO(cli("predict --model model --data x.npy --probabilities")))
    np.testing.assert_allclose(written[[f"probability_{c}" for c in classes]], expected, atol=1e-6)

    cli("export --model model --output model.onnx")
    outputs = onnxruntime.InferenceSession("model.onnx").run(None, {"features": model.encode(X)})
    np.testing.assert_allclose(outputs[2], expected, atol=1e-5)


def test_a_version_1_model_says_why_it_has_none():
    with pytest.raises(ValueError, match=r"no probabilities.*version 1"):
        load(VERSION_1).predict_proba([["Reef", 118, 3800, 22.5]])


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["01", "1"]),
        np.array(["1", "2"], object),
        np.array(["A", "a", "NA"]),
        np.array([False, True]),
        np.array([-1.0, 1.0], np.float32),
        np.array([3, 7, 200], np.uint8),
    ],
    ids=str,
)
def test_an_estimators_labels_come_back_as_they_were(tmp_path, classes):
    layer = random_layer(len(classes), bias=False, dtype=torch.float64)
    Model.for_arrays(layer, classes, 1.0, list("wxyz")).save(tmp_path / "model")
    expected = classes[class_indices(layer.scores(X))].tolist()
    for data in X, pd.DataFrame(X, columns=list("wxyz")).iloc[:, ::-1]:
        predicted = load(tmp_path / "model").predict(data).tolist()
        assert predicted == expected and type(predicted[0]) is type(expected[0])


def test_names_that_differ_only_in_case_and_the_fill_of_missing_values():
    layer, names = random_layer(3), ["x", "X", "Label", " y"]
    model = Model.for_arrays(layer, [0, 1, 2], 1.0, names, fill=X.mean(axis=0))
    frame = pd.DataFrame(X, columns=names)
    frame.iloc[0, 1] = np.nan
    filled = frame.fillna(X[:, 1].mean()).to_numpy()
    for data in frame, frame.iloc[:, ::-1], frame.to_numpy():
        np.testing.assert_allclose(model.scores(data), layer.scores(filled).detach(), atol=1e-5)


def test_exporting_and_opening_the_graph_are_quiet(tmp_path, capfd):
    export_onnx(Model.for_arrays(random_layer(2), [0, 1], 1.0), tmp_path / "model.onnx")
    onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("units, is_joint", [(1, False), (37, False), (37, True)])
def test_the_compiled_log_loss_and_its_derivatives_are_autograds(units, is_joint):
    torch.manual_seed(0)
    scores, prior, weights = 3 * torch.randn(50, units), torch.randn(units), torch.rand(50).double()

    def plain(factors):
        logits = factors[0] * scores.double() + factors[1] * prior.double()
        return weights @ (logits.logsumexp(1) if is_joint else logits.exp().log1p().sum(1))

    at = torch.tensor([1.5, 0.3], dtype=torch.float64)
    curvatures = hessian(plain, at).flatten()[[0, 1, 3]]
    expected = torch.cat([plain(at)[None], jacobian(plain, at), curvatures]).tolist()
    arrays = scores.numpy(), weights.numpy(), prior.numpy()
    assert _log_loss(arrays, is_joint, (0.0, 0.0), 0.0, 1.5, 0.3) == pytest.approx(expected, 2e-3)
