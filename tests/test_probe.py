import copy
import io
import pickle

import pytest
import torch
from hosts import Host, host_batches
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_setup import trainer
from problems import assert_same_bits
from torch import nn

from perceptron_torch import Probe, ProbeCallback, probe_layers

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def activations(count=1500, classes=6):
    y, random = torch.arange(count) % classes, torch.Generator().manual_seed(0)
    x = torch.randn(count, 24, generator=random) + torch.randn(classes, 24, generator=random)[y]
    return x * torch.logspace(-2, 2, 24) + 20 * torch.logspace(-2, 2, 24), y


def streamed(x, y, probe=None, batch=100):
    probe = probe or Probe(24, int(y.max()) + 1, device=x.device)
    for features, targets in zip(x.split(batch), y.split(batch), strict=True):
        probe.update(features, targets)
    return probe


def accuracy(probe, x, y):
    return float((probe.predict(x) == y).float().mean())


@pytest.mark.parametrize("classes", [2, 6])
def test_it_learns_raw_activations(device, classes):
    x, y = (tensor.to(device) for tensor in activations(classes=classes))
    probe = streamed(x[:1000], y[:1000])
    assert accuracy(probe, x[1000:], y[1000:]) > 0.97
    probabilities = probe.predict_proba(x[1000:].view(5, 100, 24))
    assert probabilities.shape == (5, 100, classes) and probabilities.amax(-1).mean() > 0.9
    assert torch.equal(probabilities.argmax(-1).flatten(), probe.predict(x[1000:]))
    probe.reset()
    assert probe.rows_seen == 0 and not probe.scores(x).any()


def test_padded_tokens_half_precision_and_autocast():
    x, y = activations()
    x, present = x.bfloat16(), torch.arange(1500) % 5 > 0
    expected, probe = streamed(x[present].float(), y[present], batch=80), Probe(24, 6)
    padded = (
        x.where(present[:, None], torch.nan).view(-1, 10, 24),
        y.where(present, -100).view(-1, 10),
    )
    with torch.autocast("cpu"), torch.inference_mode():
        streamed(*padded, probe, batch=10)
        assert probe.update(padded[0][:1], torch.full((1, 10), -100)) == 0
        assert_same_bits(probe.scores(x), expected.scores(x))
    probe.update(x, y)  # Outside inference mode again.


def test_all_state_travels():
    x, y = activations()
    host, twin = (nn.ModuleDict({"probe": Probe(24, 6, memory=300)}) for _ in range(2))
    streamed(x[:700], y[:700], host.probe)
    assert all(isinstance(value, torch.Tensor) for value in host.state_dict().values())
    torch.save(host.state_dict(), file := io.BytesIO())
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies = [twin.half().probe, copy.deepcopy(host.probe), pickle.loads(pickle.dumps(host.probe))]
    expected = streamed(x[700:], y[700:], host.probe).predict_proba(x)
    for probe in copies:
        assert_same_bits(streamed(x[700:], y[700:], probe).predict_proba(x), expected)
    assert host.double().probe.scores(x).dtype == torch.float64
    with pytest.raises(RuntimeError, match="size mismatch"):
        Probe(24, 5).load_state_dict(host.probe.state_dict())


def test_bad_input_changes_nothing():
    x, y = activations()
    probe, spoiled = streamed(x, y), x.clone()
    before, spoiled[1400, 2] = copy.deepcopy(probe.state_dict()), torch.inf
    for arguments, message in [
        ((spoiled, y), "row 1400 contains infinity"),
        ((x, y + 1), "class indices 0 to 5"),
        ((x[:, 1:], y), "24 features"),
    ]:
        with pytest.raises(ValueError, match=message):
            probe.update(*arguments)
    assert_same_bits(probe.state_dict(), before)


@pytest.mark.parametrize("memory", [500, "auto"])
def test_it_can_forget(memory):
    x, y = activations(6000)
    later = 2 * x[:3000], (y[:3000] + 1) % 6
    forgetful, faithful = (
        streamed(*later, streamed(x, y, Probe(24, 6, memory=m))) for m in (memory, None)
    )
    assert accuracy(forgetful, *later) > 0.9 > accuracy(faithful, *later)


def test_a_compiled_host_is_unaffected():
    x, y = activations(200)
    encoder, probe = nn.Linear(24, 24), Probe(24, 6)

    def loss(x, y):
        features = encoder(x)
        probe.update(features, y)
        return features.square().mean()

    random_state = torch.get_rng_state()
    torch.compile(loss, backend="eager")(x, y).backward()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not [*probe.parameters(), *probe.buffers()]
    assert_same_bits(
        encoder.weight.grad, torch.autograd.grad(encoder(x).square().mean(), encoder.weight)[0]
    )
    assert_same_bits(probe.scores(x), streamed(encoder(x), y, batch=200).scores(x))


def fit_host(callbacks, epochs=3, validation=None, **options):
    torch.manual_seed(0)
    host = Host()
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    fitter = trainer(epochs, callbacks=callbacks, enable_checkpointing=saves)
    fitter.fit(host, host_batches(), validation or host_batches(seed=1), **options)
    return host, fitter.callback_metrics


def test_the_callback_logs_each_layer_and_loader_and_leaves_the_host_alone():
    wrong = [(x, (y + 1) % 8) for x, y in host_batches(seed=1)]
    validation = [host_batches(seed=1), torch.utils.data.DataLoader(wrong, batch_size=None)]
    callback, alone = (ProbeCallback(["body.0", "body"], 8) for _ in range(2))
    host, logged = fit_host([callback], validation=validation)
    assert_same_bits(host.state_dict(), fit_host([], validation=validation)[0].state_dict())
    for name in "body.0", "body":
        top1, top5 = (
            logged[f"probe/{name}/val_{k}accuracy/dataloader_idx_0"] for k in ("", "top5_")
        )
        assert 0.9 < top1 <= top5 and logged[f"probe/{name}/val_accuracy/dataloader_idx_1"] < 0.1
    fit_host([alone])  # Other validation rows, the same probes.
    assert_same_bits(callback.state_dict(), alone.state_dict())
    assert not any(module._forward_hooks for module in host.modules())


def test_the_callback_survives_a_resume(tmp_path):
    whole, first, second = (ProbeCallback("body", 8) for _ in range(3))
    fit_host([whole], 4)
    fit_host([first, saver := ModelCheckpoint(tmp_path)], 2)
    fit_host([second], 4, ckpt_path=saver.best_model_path, weights_only=True)
    assert_same_bits(second.state_dict(), whole.state_dict())


def test_the_callback_names_what_is_wrong():
    for callback, message in [
        (ProbeCallback("bodies", 8), "no submodule bodies; it has body, body.0"),
        (ProbeCallback("body", 8, labels=lambda batch: batch[1][:3]), "set pool= or labels="),
        (ProbeCallback("unused", 8), "did not run"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_host([callback])


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.dropout, self.calls = nn.Embedding(5, 16), nn.Dropout(0.9), 0

    def forward(self, input_ids, attention_mask):
        self.calls += 1
        return self.dropout(self.embedding(input_ids))


@pytest.mark.parametrize(
    ("pool", "labels"),
    [("mean", None), ("max", None), ("first", None), ("last", None), ("mean", "tags")],
)
def test_layers_are_probed_from_one_pass_an_epoch_heeding_the_mask(pool, labels):
    y, mask = torch.arange(400) % 5, torch.tensor([0, 1, 1, 0, 0, 0]).expand(400, 6)
    tokens = torch.where(mask > 0, y[:, None], torch.randint(5, (400, 6)))
    columns = {"input_ids": tokens, "attention_mask": mask}
    columns |= {"tags": tokens.where(mask > 0, -100)} if labels else {"labels": y}
    batches = [
        {name: t[start : start + 100] for name, t in columns.items()}
        for start in range(0, 400, 100)
    ]
    model = Reader()
    names = ["embedding", "dropout"]
    found = probe_layers(
        model, names, 5, batches[:3], batches[3:], epochs=2, pool=pool, labels=labels
    )
    assert found == {"embedding": 1, "dropout": 1}
    assert model.calls == 2 * 3 + 1 and model.training and model.dropout.training


@pytest.mark.parametrize("batch", [4, 200])
def test_a_feature_that_falls_silent_can_return(batch):
    x, y = activations(400 * batch)
    x = (x - x.mean(dim=0)).relu()
    quiet = x.clone()
    quiet[300:, 0] = 0
    assert accuracy(streamed(quiet, y, Probe(24, 6, memory=500), batch), x, y) > 0.9
