"""Run by `test_processes.py` on two ranks."""

import gc
from pathlib import Path

import lightning_setup
import pytest
import torch
import torch.distributed as dist
from hosts import Host, host_batches
from lightning.pytorch.callbacks import ModelCheckpoint
from problems import Problem, assert_same_bits

from perceptron_torch import Perceptron, PerceptronModule, Probe, ProbeCallback, SigmoidPerceptron
from perceptron_torch.data.dataset import load_dataset
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.training.one_model import ModelJob
from perceptron_torch.training.settings import ModelSettings
from perceptron_torch.training.trainers import make_trainer, quiet_lightning


def from_both(value):
    dist.all_gather_object(both := [None, None], value)
    return both


def check_models():
    dataset = load_dataset(DataSettings(validation_fraction=0.101))
    assert len(dataset.train) % 2 == len(dataset.validation) % 2 == 1  # Uneven shards.
    for settings in [
        ModelSettings(mix_rows=100),
        ModelSettings(mix_rows=100, keep="best"),
        ModelSettings("sigmoid"),
        ModelSettings("sigmoid", batch_size=32, patience=None),
        ModelSettings("mlp", batch_size=32, keep="best"),
    ]:
        options = {"accelerator": "cpu", "max_epochs": 6}
        options |= {"enable_checkpointing": False, "enable_progress_bar": False}
        trainer = make_trainer(dataset, settings, options)
        fit = ModelJob(dataset, settings, trainer, seed=0).run()
        assert_same_bits(*from_both(fit.model.layer.state_dict()))
        assert fit.judge(dataset.test)[0].accuracy > 0.9
        together = trainer.lightning_module.quality["val"].confusion
        assert together.sum() == len(dataset.validation)
        if fit.held_out_accuracy is None:  # Otherwise held-out rows joined after the validation.
            assert torch.equal(together, fit.judge(dataset.validation)[0].confusion)
        else:
            assert from_both(fit.held_out_accuracy)[0] == fit.held_out_accuracy > 0.85


def on_two_ranks(epochs, **options):
    return lightning_setup.trainer(epochs, devices=2, strategy="ddp", **options)


def check_a_users_loader():
    x, y = lightning_setup.X * 0.01 + 3, lightning_setup.Y
    for layer, options in (Perceptron(7, 3), {"mix_every": None}), (SigmoidPerceptron(7, 3), {}):
        module = PerceptronModule(layer, class_weight="balanced", **options)
        on_two_ranks(10).fit(module, lightning_setup.loader(x, y, batch_size=16))
        assert_same_bits(*from_both(layer.state_dict()))
        assert (layer.predict(x) == y).float().mean() > 0.85


def check_a_users_validation_loader_as_the_judge():
    torch.manual_seed(0)
    y = torch.arange(6000) % 3
    x = torch.randn(6000, 200) + 0.06 * torch.randn(3, 200)[y]
    training = lightning_setup.loader(x[:4000], y[:4000], batch_size=200)
    validation = lightning_setup.loader(x[4000:], y[4000:], batch_size=200)
    for layer, options in (Perceptron(200, 3), {}), (SigmoidPerceptron(200, 3), {"batch_size": 20}):
        module = PerceptronModule(layer, **options)
        on_two_ranks(50).fit(module, training, validation)
        assert_same_bits(*from_both([layer.state_dict(), len(module.history)]))
        assert module.stop_reason == "plateau" and len(module.history) < 20
        accuracy = float((layer.predict(x[4000:]) == y[4000:]).float().mean())
        assert module.history[-1]["validation_accuracy"] == pytest.approx(accuracy)
        assert accuracy > 0.5


def check_the_probe_callback():
    def fit(epochs, saver=None, checkpoint=None):
        torch.manual_seed(0)
        callback = ProbeCallback(["body.0", "body"], 8)
        callbacks = [callback, saver] if saver else [callback]
        trainer = on_two_ranks(epochs, callbacks=callbacks, enable_checkpointing=bool(saver))
        trainer.fit(Host(), host_batches(rows=430), host_batches(seed=1), ckpt_path=checkpoint)
        return [callback.state_dict(), trainer.callback_metrics]

    whole, saver = fit(4), ModelCheckpoint("checkpoints")
    assert_same_bits(*from_both(whole))
    assert whole[1]["probe/body/val_accuracy"] > 0.9
    fit(2, saver)
    assert_same_bits(fit(4, checkpoint=saver.best_model_path), whole)

    class SkipsOnOneRank(Host):
        def training_step(self, batch, batch_idx):
            if batch_idx or self.global_rank:
                self.unused(batch[0])
            return super().training_step(batch)

    callback = ProbeCallback("unused", 8)
    on_two_ranks(1, callbacks=[callback]).fit(SkipsOnOneRank(), host_batches())
    assert from_both(callback.probes["unused"].rows_seen) == [300, 300]

    # One rank has no rows, of several labels each.
    probe, x = Probe(4, 3, across_ranks=True), torch.randn(50 * dist.get_rank(), 4)
    probe.update(x, x[:, :3] > 0)
    assert_same_bits(*from_both(probe.state_dict()))
    assert probe.rows_seen == 50 and probe.is_multi_label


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

    own_rule.mix()
    assert_same_bits(own.weight.data, layer.weight.data)
    assert_same_bits(own_rule.averaged_parameters(), rule.averaged_parameters())

    before = layer.weight.data.clone()
    with pytest.raises(ValueError, match=("another rank", "contains NaN")[rank]):
        rule.step(inputs=x * (1, torch.nan)[rank], targets=y)
    assert_same_bits(layer.weight.data, before)


if __name__ == "__main__":
    with quiet_lightning():
        check_models()
        check_a_users_loader()
        check_a_users_validation_loader_as_the_judge()
        check_the_probe_callback()
    check_the_rule_in_a_users_own_job(dist.get_rank())
    Path(f"rank{dist.get_rank()}.ok").touch()
    # Gloo's threads abort the process if they still hold a tensor while Python shuts down.
    dist.barrier()
    gc.collect()
    dist.destroy_process_group()
