"""Run by `test_processes.py` on two ranks."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from problems import Problem, assert_same_bits

from perceptron_torch.data.dataset import load_dataset
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.training import fitting
from perceptron_torch.training.settings import ModelSettings


def from_both(value):
    dist.all_gather_object(both := [None, None], value)
    return both


def check_models():
    dataset = load_dataset(DataSettings(validation_fraction=0.101))
    assert len(dataset.train) % 2 == len(dataset.validation) % 2 == 1  # Uneven shards.
    for settings in [
        ModelSettings(mix_rows=100),
        ModelSettings(mix_rows=100, keep="best"),
        ModelSettings("sigmoid", batch_size=32),
        ModelSettings("mlp", batch_size=32, keep="best"),
    ]:
        options = {"accelerator": "cpu", "max_epochs": 6}
        options |= {"enable_checkpointing": False, "enable_progress_bar": False}
        trainer = fitting.make_trainer(dataset, settings, options)
        fit = fitting.prepare(dataset, settings, trainer, seed=0)(None)
        assert_same_bits(*from_both(fit.model.layer.state_dict()))
        assert fit.judge(dataset.test)[0].accuracy > 0.9
        alone = fit.judge(dataset.validation)[0].confusion
        assert torch.equal(trainer.lightning_module.quality["val"].confusion, alone)


def check_the_rule_in_a_users_own_job(rank):
    problem = Problem(rows=(40, 10)[rank], seed=rank, dtype=torch.float64)
    x, y, _, _ = problem.data()
    (layer, rule), (own, own_rule) = problem.learner(), problem.learner(mix_every=None)
    rule.step(inputs=x, targets=y)
    own_rule.step(inputs=x, targets=y)
    assert_same_bits(layer.weight.data, sum(from_both(own.weight.data)) / 2)
    first, second = from_both(own_rule.averaged_parameters()[0])
    torch.testing.assert_close(rule.averaged_parameters()[0], 0.8 * first + 0.2 * second)
    assert_same_bits(*from_both(rule.averaged_parameters()))

    before = layer.weight.data.clone()
    with pytest.raises(ValueError, match=("another rank", "contains NaN")[rank]):
        rule.step(inputs=x * (1, torch.nan)[rank], targets=y)
    assert_same_bits(layer.weight.data, before)


if __name__ == "__main__":
    with fitting.quiet_lightning():
        check_models()
    check_the_rule_in_a_users_own_job(dist.get_rank())
    Path(f"rank{dist.get_rank()}.ok").touch()
