"""Several processes, and processes that are stopped."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

TRAIN = [sys.executable, str(Path(__file__).parents[1] / "scripts" / "train.py")]


def test_two_ranks_agree(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("distributed_checks.py")
    subprocess.run([*launcher, *loopback, script], cwd=tmp_path, check=True, timeout=240)
    assert sorted(path.name for path in tmp_path.glob("*.ok")) == ["rank0.ok", "rank1.ok"]


def test_trainer_devices_writes_one_folder(tmp_path):
    line = "--config sigmoid --data.source wine --trainer.accelerator cpu --trainer.devices 2"
    printed = subprocess.run(
        TRAIN + line.split(), cwd=tmp_path, capture_output=True, text=True, timeout=240
    )
    assert printed.returncode == 0 and printed.stdout.count("Saved in") == 1, printed.stderr
    (run,) = (tmp_path / "runs").iterdir()
    assert json.loads((run / "metrics.json").read_text())["test_accuracy"] > 0.85


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("options", "stop"),
    [
        ("--model.patience null --trainer.max_epochs 150", signal.SIGKILL),
        ("--model.patience null --trainer.max_epochs 150 --model.keep best", signal.SIGINT),
        ("--model.kind mlp --trainer.max_epochs 30", signal.SIGTERM),
    ],
)
def test_a_stopped_run_resumes_to_the_same_bits(cli, options, stop):
    line = f"--data.source moons --trainer.accelerator cpu {options} --resume true --output"
    process = subprocess.Popen(
        [*TRAIN, *line.split(), "stopped"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # Background jobs ignore it.
    )
    while not Path("stopped/checkpoint.ckpt").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    process.send_signal(stop)
    complaint = process.communicate(timeout=60)[1]
    assert process.returncode != 0 and not Path("stopped/model.safetensors").exists()
    assert stop == signal.SIGKILL or "--resume true" in complaint

    assert "Resuming" in cli(f"train {line} stopped")
    cli(f"train {line} whole")
    assert (
        Path("stopped/model.safetensors").read_bytes()
        == Path("whole/model.safetensors").read_bytes()
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_ranks_hand_their_parent_the_label_style_and_the_history(tmp_path):
    program = """
import torch
from lightning_setup import X, loader, trainer
from perceptron_torch import Perceptron, PerceptronModule

y, module = (X[:, 0] > 0).long(), PerceptronModule(Perceptron(7, 1))
trainer(10, devices=2, strategy="ddp_fork").fit(module, loader(y=y))
predicted = torch.cat(trainer(1).predict(module, loader(y=y)))
assert predicted.unique().tolist() == [0, 1] and (predicted == y).float().mean() > 0.85
assert [epoch["epoch"] for epoch in module.history] == [*range(1, 11)]
"""
    find_helpers = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})"
    command = [sys.executable, "-c", find_helpers + program]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_fitting_in_a_forked_pool_after_fitting_here():
    program = """
import multiprocessing, numpy as np
from perceptron_torch import PerceptronClassifier

def fit(seed):
    x = np.random.default_rng(seed).standard_normal((100_000, 20), np.float32)
    return PerceptronClassifier().fit(x, x[:, 0] > 0).score(x, x[:, 0] > 0)

here = fit(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map_async(fit, [0]).get(60) == [here]
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_train_draws_without_scikit_learn(tmp_path):
    (tmp_path / "in.csv").write_text("a,b,y\n9,-2,no\n11,2,yes\n")
    program = """
import sys
from perceptron_torch.cli import main

assert main("train --data.source in.csv --model.kind class_means --output run".split()) == 0
assert "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=120)
    assert (tmp_path / "run" / "confusion_matrix.png").exists()
