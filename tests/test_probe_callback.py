import copy
import pickle

import pytest
import torch
from hosts import Host, host_batches
from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_setup import trainer
from problems import assert_same_bits
from torch import nn
from torch.utils.data import DataLoader

from perceptron_torch import ProbeCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def fit_host(callbacks, epochs=3, validation=None, kind=Host, train=None, fit=None, **options):
    torch.manual_seed(0)
    host = kind()
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    fitter = trainer(epochs, callbacks=callbacks, enable_checkpointing=saves, **options)
    fitter.fit(host, train or host_batches(), validation or host_batches(seed=1), **fit or {})
    return host, fitter.callback_metrics


def with_wrong_labels():
    return DataLoader([(x, (y + 1) % 8) for x, y in host_batches(seed=1)], batch_size=None)


class WithoutValidation(Host):
    validation_step = LightningModule.validation_step

    def __init__(self):
        super().__init__()
        self.body.extend([nn.BatchNorm1d(16), nn.Dropout(0.1)])


class WithForward(WithoutValidation):
    def forward(self, x):
        return self.head(self.body(x))


@pytest.mark.parametrize("kind", [Host, WithoutValidation, WithForward])
def test_it_logs_each_layer_and_loader_and_leaves_the_host_alone(kind):
    validation = [host_batches(seed=1), with_wrong_labels()]
    layers = ["body.0", "head" if kind is WithForward else "body"]
    callback, alone = (ProbeCallback(layers, 8) for _ in range(2))
    host, logged = fit_host([callback], validation=validation, kind=kind)
    assert_same_bits(host.state_dict(), fit_host([], 3, validation, kind)[0].state_dict())
    for name in layers:
        top1, top5 = (
            logged[f"probe/{name}/val_{k}accuracy/dataloader_idx_0"] for k in ("", "top5_")
        )
        assert 0.9 < top1 <= top5 and logged[f"probe/{name}/val_accuracy/dataloader_idx_1"] < 0.1
        assert logged[f"probe/{name}/train_accuracy"] > 0.85
    assert not any(module._forward_hooks for module in host.modules())
    if kind is Host:
        fit_host([alone])  # Other validation rows, the same probes.
        assert_same_bits(callback.state_dict(), alone.state_dict())


def test_the_training_accuracy_is_of_rows_not_yet_learned_and_logged_within_an_epoch():
    class Reader(Callback):
        def on_train_batch_start(self, trainer, *_):
            seen.append(trainer.callback_metrics.get("probe/body/train_accuracy"))

    def random_labels(batch):
        return torch.randint(8, batch[1].shape)

    seen, few = [], DataLoader(host_batches().dataset, 8)
    callbacks = [ProbeCallback("body", 8, labels=random_labels), Reader()]
    fit_host(callbacks, 1, kind=WithoutValidation, train=few, log_every_n_steps=10)
    assert seen[9] is None and all(accuracy < 0.25 for accuracy in seen[10:])


def test_two_callbacks_on_one_layer_keep_their_figures_apart():
    def callbacks(*names):
        labels = (lambda batch: batch[1] % 2, lambda batch: torch.arange(50) % 3)
        return [ProbeCallback("body", 2 + i, name=names[i], labels=labels[i]) for i in range(2)]

    _, logged = fit_host(callbacks("real", "random"))
    assert logged["probe/real/body/val_accuracy"] > 0.8
    assert logged["probe/random/body/val_accuracy"] < 0.45
    assert not [name for name in logged if "top5" in name]
    for name in "same", None:
        with pytest.raises(ValueError, match="its own name="):
            fit_host(callbacks(name, name))


@pytest.mark.parametrize("count", [2, 3])
def test_several_labels_a_row(count):
    def bits(batch):
        return (batch[1][:, None] >> torch.arange(count) & 1).float()

    callback, restored = (ProbeCallback("body", count, labels=bits) for _ in range(2))
    _, logged = fit_host([callback])
    assert min(logged[f"probe/body/{n}"] for n in ("train_accuracy", "val_micro_f1")) > 0.7
    restored.load_state_dict(callback.state_dict())
    assert restored.probes["body"].predict(torch.ones(5, 16)).shape == (5, count)


class TwoViews(Host):
    def training_step(self, batch):
        x, y = batch
        return super().training_step((torch.cat([x, x + 0.1]), y.repeat(2)))


class BuiltLate(Host):
    def __init__(self):
        LightningModule.__init__(self)

    def configure_model(self):
        self.body, self.head = (host := Host()).body, host.head


class SkipsSteps(Host):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch) if batch_idx % 2 else None


class Compiled(Host):
    def __init__(self):
        super().__init__()
        self.body = torch.compile(self.body, backend="eager", fullgraph=True)


@pytest.mark.parametrize(
    ("kind", "rows"), [(TwoViews, 2400), (BuiltLate, 1200), (SkipsSteps, 600), (Compiled, 1200)]
)
def test_hosts_as_people_write_them(kind, rows):
    _, logged = fit_host([callback := ProbeCallback("body.[03]", 8)], kind=kind)
    assert {layer: probe.rows_seen for layer, probe in callback.probes.items()} == {
        "body.0": rows,
        "body.3": rows,
    }
    assert logged["probe/body.3/val_accuracy"] > 0.9


def test_a_batch_norm_that_is_swapped_after_setup():
    class Swapped(WithoutValidation):
        def configure_optimizers(self):  # Lightning's own swap, which needs GPUs, is just before.
            nn.SyncBatchNorm.convert_sync_batchnorm(self)
            return super().configure_optimizers()

    host, logged = fit_host([ProbeCallback("body.4", 8)], 1, kind=Swapped)
    assert isinstance(host.body[4], nn.SyncBatchNorm) and logged["probe/body.4/val_accuracy"] > 0.9


def test_it_survives_a_resume(tmp_path):
    whole, first, second = (ProbeCallback("body", 8) for _ in range(3))
    assert whole.state_key == "ProbeCallback['body', 8, 'mean']"  # As stored checkpoints have it.
    _, expected = fit_host([whole], 4)
    fit_host([first, saver := ModelCheckpoint(tmp_path)], 2)
    resume = {"ckpt_path": saver.best_model_path, "weights_only": True}
    host, logged = fit_host([second], 4, fit=resume)
    assert_same_bits([second.state_dict(), logged], [whole.state_dict(), expected])
    host.test_step = host.validation_step
    restored = pickle.loads(pickle.dumps(second))
    (tested,) = trainer(1, callbacks=[restored]).test(host, host_batches(seed=1), verbose=False)
    assert tested["probe/body/test_accuracy"] == logged["probe/body/val_accuracy"]


def test_a_copy_of_the_host_feeds_no_probe():
    class WithTeacher(Host):
        def training_step(self, batch):
            copy.deepcopy(self.body)(batch[0][:7])
            return super().training_step(batch)

    fit_host([callback := ProbeCallback("body", 8)], 1, kind=WithTeacher)
    assert callback.probes["body"].rows_seen == 400


def test_wrong_settings_are_an_error_at_once():
    for callback, message in [
        (ProbeCallback("bodies", 8), "no submodule bodies; it has body, body.0"),
        (ProbeCallback("body", 8, labels=lambda batch: batch[1][:3]), "set pool= or labels="),
        (ProbeCallback("body", 5), "class indices from 0, or -100 for none, with classes=5"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_host([callback])
    with pytest.warns(UserWarning, match="unused has no probe"):
        fit_host([ProbeCallback("unused", 8)], 1)


def test_later_trouble_costs_only_its_rows():
    class Unsupervised(Host):
        def training_step(self, batch):
            self.body(batch[0])
            return self.head.weight.square().sum()

    batches = [[x, y] for x, y in host_batches()]
    batches[2][0][:10], batches[3][0][:5] = torch.nan, 1e30
    batches[4][1][0], batches[5] = 8, batches[5][:1]
    callback = ProbeCallback("body", 8)
    with pytest.warns(UserWarning, match="skips batches .* one is 8"):
        _, logged = fit_host([callback], 1, kind=Unsupervised, train=DataLoader(batches, None))
    assert callback.probes["body"].rows_seen == 400 - 15 - 100
    assert logged["probe/body/val_accuracy"] > 0.9
