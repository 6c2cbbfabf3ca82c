"""Which device the commands take, with a pretended GPU."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from perceptron_torch.data.dataset import load_dataset
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.training.settings import ModelSettings
from perceptron_torch.training.trainers import choose_device
from perceptron_torch.training.trials import CompareSettings, TrialPlan


def with_gpu(is_present=True):
    return mock.patch.object(torch.cuda, "is_available", lambda: is_present)


def sized(rows, features):
    """Ten classes, and rows that take no memory."""
    dataset = load_dataset(DataSettings(source="digits"))
    x, y = torch.zeros(1).expand(rows, features), torch.zeros(1).expand(rows)
    dataset.train, dataset.preprocessing.scaling.center = replace(dataset.train, x=x, y=y), x[0]
    return dataset


@pytest.mark.parametrize(
    ("rows", "features", "model", "options", "expected"),
    [
        (1800, 64, {}, {}, "cpu"),
        (10**9, 17, {}, {}, "cpu"),
        (100, 10**5, {}, {}, "cpu"),
        (10**6, 20_000, {}, {}, "cuda"),
        (10**6, 768, {"kind": "sigmoid"}, {}, "cpu"),
        (10**6, 768, {"kind": "mlp", "hidden_sizes": [512]}, {}, "cuda"),
        (10**6, 20_000, {}, {"accelerator": "cpu"}, "cpu"),
        (1800, 64, {}, {"accelerator": "cuda"}, "cuda"),
        (1800, 64, {}, {"accelerator": "auto", "devices": [1]}, "cuda"),
        (1800, 64, {"backend": "triton"}, {}, "cuda"),
    ],
)
def test_the_work_decides_unless_the_user_does(rows, features, model, options, expected):
    arguments = sized(rows, features), ModelSettings(**model), options
    with with_gpu():
        assert choose_device(*arguments).accelerator == expected
    with with_gpu(False):
        assert (choose_device(*arguments).accelerator == "cpu") == ("cuda" not in options.values())


def test_a_run_says_which_device_it_took_and_why(cli):
    with with_gpu():
        printed = cli("train --data.source and --model.kind class_means")
    assert "on cpu, likely the faster for 4 rows and 2 weights" in printed


def test_compare_takes_both_devices_unless_told():
    settings = CompareSettings.from_config("compare")
    with with_gpu():
        assert TrialPlan(settings).devices == ["cpu", "cuda"]
        assert TrialPlan(replace(settings, devices=["cuda"])).devices == ["cuda"]
    with with_gpu(False):
        assert TrialPlan(settings).devices == ["cpu"]
