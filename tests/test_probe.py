import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hosts import Host, host_batches
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning_setup import trainer
from problems import assert_same_bits
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from perceptron_torch import Probe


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


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("count", [10, 1500])
def test_a_sharded_checkpoint_fills_a_new_probe(tmp_path, count):
    x, y = activations()
    host, new = (nn.ModuleDict({"layer": nn.Linear(1, 1), "probe": Probe(24, 6)}) for _ in range(2))
    streamed(x[:count], y[:count], host.probe)
    dcp.save(get_model_state_dict(host), checkpoint_id=tmp_path)
    dcp.load(state := get_model_state_dict(new), checkpoint_id=tmp_path)
    new.load_state_dict(state)
    assert_same_bits(*(streamed(x, y, each.probe).predict_proba(x) for each in (host, new)))
    assert not any(value.dtype == torch.float64 for value in state.values())  # MPS has none.
    with pytest.raises(RuntimeError, match="Missing key"):
        new.load_state_dict({k: v for k, v in state.items() if k.startswith("layer")})


def test_a_probe_that_was_built_on_the_meta_device():
    """As Hugging Face's `from_pretrained` builds it, and then fills it or leaves it."""
    x, y = activations()
    with torch.device("meta"):
        filled, left = Probe(24, 6), Probe(24, 6)
        assert list(left.state_dict()) == ["_extra_state"]
    filled.set_extra_state(streamed(x, y).state_dict()["_extra_state"])
    assert_same_bits(filled.scores(x), streamed(x, y, left).scores(x))


class Averaged(Host):
    def __init__(self):
        super().__init__()
        self.probe = Probe(16, 8)

    def training_step(self, batch):
        self.probe.update(self.body(batch[0]), batch[1])
        return super().training_step(batch)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_a_checkpoint_of_averaged_weights_has_the_probe(tmp_path):
    def fit(epochs, checkpoint=None):
        host, fitter = Averaged(), trainer(epochs, callbacks=[EMAWeightAveraging(decay=0.9)])
        snapshot = copy.deepcopy(host)
        fitter.fit(host, host_batches(), ckpt_path=checkpoint)
        fitter.save_checkpoint(path := tmp_path / f"{epochs}.ckpt")
        restored = Averaged.load_from_checkpoint(path)
        assert_same_bits(restored.probe.state_dict(), host.probe.state_dict())
        assert restored.probe.rows_seen == 400 * epochs
        assert_same_bits(snapshot.probe.state_dict(), Probe(16, 8).state_dict())
        return path

    fit(2, fit(1))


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


@pytest.mark.parametrize("batch", [4, 200])
def test_a_feature_that_falls_silent_can_return(batch):
    x, y = activations(400 * batch)
    x = (x - x.mean(dim=0)).relu()
    quiet = x.clone()
    quiet[300:, 0] = 0
    assert accuracy(streamed(quiet, y, Probe(24, 6, memory=500), batch), x, y) > 0.9
