"""The train command, in this process."""

import errno
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from birds import birds
from PIL import Image
from problems import assert_same_bits

from perceptron_torch import PerceptronClassifier, load
from perceptron_torch.data.dataset import load_dataset
from perceptron_torch.data.settings import DataSettings


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("config", ["rule", "sigmoid", "mlp"])
def test_shipped_configs_learn_digits(cli, device, config):
    printed = cli(f"train --config {config} --trainer.accelerator {device}")
    assert "1,797 rows, 64 features" in printed and f"runs/{config}" in printed
    result = metrics(f"runs/{config}")
    assert result["test_accuracy"] > 0.93 and result["classes"] == list(range(10))
    assert sum(result["rows"].values()) == 1797
    expected = {
        "config.yaml",
        "model.safetensors",
        "epochs.csv",
        "weights.png",
        "confusion_matrix.png",
    }
    assert expected < set(contents(f"runs/{config}"))
    assert torch.load(f"runs/{config}/checkpoint.ckpt", weights_only=True)["global_step"] > 0


def test_xor_needs_the_hidden_layer(cli):
    cli("train --config xor --output deep")
    assert metrics("deep")["test_accuracy"] == 1
    cli("train --config xor --model.kind perceptron --output flat")
    assert not metrics("flat")["converged"] and metrics("flat")["test_accuracy"] < 1


def test_textbook_converges_and_animates(cli):
    cli("train --config textbook --output run --animate true")
    assert metrics("run")["stop_reason"] == "converged" and metrics("run")["train_accuracy"] == 1
    updates = np.loadtxt("run/epochs.csv", delimiter=",", skiprows=1)[:, 2].sum()
    with Image.open("run/updates.gif") as animation:
        assert animation.n_frames == 1 + updates


def test_an_earlier_run_is_never_overwritten_and_its_config_repeats_it(cli):
    Path("mine.yaml").write_text("data: {source: iris}\nmodel: {lr: 1e-4, margin: null}\n")
    cli("train --config mine.yaml")
    before = contents("runs/mine")
    assert "not empty" in cli("train --config runs/mine/config.yaml", status=1)
    cli("train --config runs/mine/config.yaml --output again")
    assert "runs/mine-2" in cli("train --config mine.yaml --seed 1")
    assert contents("runs/mine") == before and metrics("again")["lr"] == 0.0001
    assert contents("again")["model.safetensors"] == before["model.safetensors"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data.sauce iris", "data.sauce"),
        ("--config typo.yaml", "modle"),
        ("--config absent.yaml", "no config file absent.yaml"),
        ("--data.source absent.csv", "absent.csv: no such file"),
        ("--data.source iris --data.label colour", "no column 'colour'"),
        ("--model.lr -1", "lr must be"),
        ("--model.kind sigmoid --model.noise 1", "model.noise=1.0 has no effect"),
        ("--config rule --model.weight_decay 10", "model.weight_decay=10.0 has no effect"),
        ("--config mlp --model.kind sigmoid --model.activation relu", "has no effect"),
        ("--data.source iris --model.initial_weights [1,2]", "4 weights and then the bias"),
        ("--trainer.accelerator abacus", "abacus"),
        ("--output typo.yaml/run", "typo.yaml/run"),
        ("--resume true", "needs output"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_folder(cli, arguments, message):
    Path("typo.yaml").write_text("modle: {kind: mlp}\n")
    is_usage = message in ("data.sauce", "modle")
    printed = cli(f"train {arguments}", status=2 if is_usage else 1)
    assert message in printed and printed.count("\n") == 1
    assert os.listdir() == ["typo.yaml"]


def test_test_rows_choose_nothing(cli):
    birds().to_csv("train.csv", index=False)
    for name, frame in ("a", birds(60)), ("b", birds(60).assign(mass=1, species="Auk")):
        frame.to_csv(f"{name}.csv", index=False)
        cli(
            f"train --data.source train.csv --data.test_source {name}.csv "
            f"--model.keep best --output {name}"
        )
    assert contents("a")["model.safetensors"] == contents("b")["model.safetensors"]


@pytest.mark.parametrize(
    "options", ["", "--model.keep best", "--model.kind mlp --model.schedule constant"]
)
def test_five_epochs_resumed_for_five_more_equal_ten(cli, options):
    line = f"train --data.source moons --model.patience null {options} --trainer.max_epochs"
    cli(f"{line} 10 --output whole")
    cli(f"{line} 5 --output halves")
    for _ in range(2):  # Resuming a finished run changes nothing.
        cli(f"{line} 10 --output halves --resume true")
        assert contents("halves")["model.safetensors"] == contents("whole")["model.safetensors"]
        assert metrics("halves")["epochs"] == 10


@pytest.mark.parametrize(("config", "rows"), [("rule", 600), ("rule", 6000), ("mlp", 600)])
def test_a_run_with_held_out_rows_resumes_to_the_same_bits(cli, config, rows):
    random = np.random.default_rng(0)
    y = np.arange(rows) % 3
    np.savez("rows.npz", x=random.normal(size=(rows, 8)) + 4 * np.eye(8)[y], y=y)
    line = (
        f"train --config {config} --data.source rows.npz --data.test_fraction 0 --resume --output"
    )
    cli(f"{line} whole --trainer.max_epochs 7")
    for epochs in 2, 4, 7, 7:
        cli(f"{line} parts --trainer.max_epochs {epochs}")
    assert contents("parts")["model.safetensors"] == contents("whole")["model.safetensors"]
    assert metrics("parts")["validation_accuracy"] > 0.98


def test_resuming_something_else_is_refused(cli):
    birds(900).to_csv("data.csv", index=False)
    line = "train --config rule --data.source data.csv --output run --resume true"
    cli(line)
    epochs = metrics("run")["epochs"]
    cli(f"{line} --trainer.max_epochs 500")
    assert metrics("run")["epochs"] == epochs < 400  # It had stopped for a reason.
    before = contents("run")
    assert "model.kind was 'perceptron', not 'mlp'" in cli(f"{line} --model.kind mlp", status=1)
    birds(900).assign(mass=lambda frame: frame.mass[::-1].values).to_csv("data.csv", index=False)
    assert "the data" in cli(line, status=1)
    assert contents("run") == before


def test_a_full_disk_is_named_and_destroys_nothing(cli):
    line = "train --data.source moons --model.patience null --output run --resume true"
    line += " --trainer.max_epochs"
    cli(f"{line} 2")
    before = contents("run")
    with mock.patch(
        "os.fsync", side_effect=[None, OSError(errno.ENOSPC, "No space left on device")]
    ):
        assert "checkpoint.ckpt: No space left" in cli(f"{line} 4", status=1)
    assert contents("run") | {"config.yaml": b""} == before | {"config.yaml": b""}


@pytest.mark.parametrize("kind", ["perceptron", "sigmoid", "mlp", "class_means"])
def test_sparse_files_and_rows_on_disk_train_every_model(cli, kind):
    random = np.random.default_rng(0)
    y = np.arange(600) // 200
    x = (random.normal(size=(600, 5)) + 5 * np.eye(5)[y]).astype(np.float32)
    np.save("x.npy", x)
    np.save("y.npy", y)
    Path("rows").write_text("".join(f"{k} {k + 1}:1 {9 + i % 7}:2\n" for i, k in enumerate(y)))
    line = f"train --model.kind {kind} --trainer.max_epochs 4 --data.source"
    cli(f"{line} rows --output sparse")
    cli(f"{line} x.npy --data.label y.npy --data.memory_map true --output disk")
    assert (load("sparse").predict("rows") == y).all()
    assert (load("disk").predict(x) == y).mean() > 0.97 and metrics("disk")["test_accuracy"] > 0.97


def test_train_gives_the_estimators_model(cli):
    cli("train --config rule --seed 3 --output run --trainer.accelerator cpu")
    train = load_dataset(DataSettings(validation_fraction=0), seed=3).train
    expected = PerceptronClassifier(random_state=3).fit(train.x, train.y)
    assert_same_bits(load("run").layer.state_dict(), expected.layer_.state_dict())
    assert load("run").temperature == pytest.approx(expected.temperature_)


def test_a_damaged_checkpoint_is_refused(cli):
    line = "train --data.source iris --output run --resume true"
    cli(line)
    path = Path("run/checkpoint.ckpt")
    weight = torch.load(path)["state_dict"]["layer.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    assert "damaged" in cli(line, status=1)


def test_a_logger_writes_inside_the_runs_folder(cli):
    cli("train --data.source iris --trainer.logger true --trainer.max_epochs 2 --output run")
    assert os.listdir() == ["run"]
    assert "margin: auto" in next(Path("run").rglob("hparams.yaml")).read_text()


def test_accumulated_gradients_and_max_steps(cli):
    line = "train --config sigmoid --data.source iris --trainer.accumulate_grad_batches 2"
    cli(f"{line} --trainer.max_steps 50 --output run")
    assert torch.load("run/checkpoint.ckpt")["global_step"] == 50
    assert metrics("run")["train_accuracy"] > 0.8


@pytest.mark.parametrize("precision", ["64-true", "bf16-true"])
@pytest.mark.parametrize("config", ["rule", "mlp"])
def test_other_precisions(cli, config, precision):
    line = f"train --config {config} --data.source wine --trainer.max_epochs 5 --output run"
    cli(f"{line} --trainer.precision {precision}")
    assert metrics("run")["train_accuracy"] > 0.95


@pytest.mark.parametrize(
    ("options", "epochs"),
    [
        ("", 400),
        ("--model.kind mlp", 400),
        ("--model.margin 1", 100),
        ("--config sigmoid --model.lr 0.1", 100),
    ],
)
def test_only_runs_that_stop_by_themselves_get_more_epochs(cli, options, epochs):
    cli(f"train --data.source and {options} --trainer.max_steps 1 --output run")
    assert f"max_epochs: {epochs}\n" in Path("run/config.yaml").read_text()


def test_lightnings_quick_check_needs_no_validation_split(cli):
    cli("train --config rule --trainer.fast_dev_run true --output quick")
    assert metrics("quick")["epochs"] == 1 and metrics("quick")["rows"]["validation"] == 0
