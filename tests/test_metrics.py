"""The figures, against scikit-learn's."""

import pytest
import torch
from sklearn import metrics

from perceptron_torch.functional import probabilities
from perceptron_torch.metrics import Tally


@pytest.mark.parametrize("classes", [2, 12])
def test_the_figures_equal_scikit_learns(classes):
    y = (torch.rand(500) ** 2 * classes).long()
    wide = torch.randn(500, classes).double() + 1.5 * torch.eye(classes)[y]
    scores = (wide[:, 1:] - wide[:, :1]).round() if classes == 2 else wide
    wide = torch.cat([0 * scores, scores], 1) if classes == 2 else wide
    tally, guess = Tally(classes), wide.argmax(1)
    for part in torch.arange(500).split(77):
        tally.update(scores[part], y[part], temperature=2.0)
    assert tally.compute().figures() == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, guess),
            "baseline_accuracy": float(y.bincount().max()) / 500,
            "balanced_accuracy": metrics.balanced_accuracy_score(y, guess),
            "macro_f1": metrics.f1_score(y, guess, average="macro"),
            "log_loss": metrics.log_loss(y, (wide / 2).softmax(1)),
            "roc_auc": metrics.roc_auc_score(y, scores[:, 0]) if classes == 2 else None,
            "top5_accuracy": None if classes == 2 else metrics.top_k_accuracy_score(y, wide, k=5),
        }
    )


def test_the_figures_for_several_labels_equal_scikit_learns():
    y = torch.rand(300, 7) < torch.linspace(0.05, 0.7, 7)
    scores = 100 * (torch.randn(300, 7) + 2 * y - 1).round(decimals=1)  # Large, with ties.
    tally, shares = (
        Tally(7, is_multi_label=True),
        probabilities(scores.double(), 80.0, is_multi_label=True),
    )
    for part in torch.arange(300).split(299):
        tally.update(scores[part], y[part], temperature=80.0)
    assert tally.compute().figures() == pytest.approx(
        {
            **dict.fromkeys(["balanced_accuracy", "roc_auc", "top5_accuracy"]),
            "micro_f1": metrics.f1_score(y, scores > 0, average="micro"),
            "macro_f1": metrics.f1_score(y, scores > 0, average="macro"),
            "micro_average_precision": metrics.average_precision_score(y, scores, average="micro"),
            "macro_average_precision": metrics.average_precision_score(y, scores),
            "accuracy": 1 - metrics.hamming_loss(y, scores > 0),
            "baseline_accuracy": float((y == y.int().mode(dim=0).values).double().mean()),
            "log_loss": metrics.log_loss(y.flatten(), shares.flatten()),
        }
    )


def test_ties_go_to_the_lowest_class():
    tally = Tally(6, is_brief=True)
    tally.update(torch.zeros(3, 6), torch.tensor([0, 4, 5]))
    tally.update(torch.zeros(0, 6), torch.zeros(0))
    quality = tally.compute()
    assert quality.confusion[:, 0].tolist() == [1, 0, 0, 0, 1, 1]
    assert (quality.accuracy, quality.top5_accuracy) == (1 / 3, 2 / 3)


@pytest.mark.parametrize("classes", [500, 20_000])
def test_counting_allocates_nothing_like_the_square_of_the_classes(classes):
    tally, scores = Tally(classes), torch.eye(8, classes)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            tally.update(scores, torch.arange(8), temperature=1.0)
    finally:
        torch.use_deterministic_algorithms(False)
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    assert 0 < allocated < 100 * scores.numel()
    quality = tally.compute()
    assert quality.accuracy == 1 and (quality.confusion is None) == (classes == 20_000)
