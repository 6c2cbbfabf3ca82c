"""`backend="triton"` as far as it can be checked without a GPU, and which back end is chosen."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from problems import Problem

from perceptron_torch.inputs import rows
from perceptron_torch.kernels import dispatch
from perceptron_torch.kernels.triton import requirements

CUDA = torch.device("cuda", 0)
DENSE = torch.eye(2)
SPARSE = rows.as_rows(DENSE.to_sparse())


@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
@pytest.mark.parametrize("check", ["interpret", "compile"])
def test_kernels(check):
    script = Path(__file__).with_name("triton_checks.py")
    environment = os.environ | {"TRITON_INTERPRET": str(int(check == "interpret"))}
    subprocess.run([sys.executable, script, check], env=environment, check=True)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine with all that Triton needs, and weights on its GPU."""
    (tmp_path / "Python.h").touch()
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(requirements, "find_spec", lambda name: object())
    monkeypatch.setattr(requirements, "which", lambda name: name)
    monkeypatch.setattr(requirements, "get_path", lambda name: tmp_path)
    requirements.obstacle.cache_clear()
    yield mock.Mock(device=CUDA, is_cpu=False)
    requirements.obstacle.cache_clear()


def test_triton_is_never_chosen_unasked(machine):
    assert requirements.obstacle(CUDA) is None
    assert dispatch.choose("auto", DENSE, machine) == "fixed_point"


def test_sparse_rows_go_to_the_cpu_kernel_unless_a_back_end_is_named(machine):
    assert dispatch.choose("auto", SPARSE, machine) == dispatch.CPU_KERNEL
    assert dispatch.choose("torch", SPARSE, machine) == "fixed_point"
    with pytest.raises(ValueError, match="backend='triton' takes only dense rows"):
        dispatch.choose("triton", SPARSE, machine)


@pytest.mark.parametrize(
    ("owner", "name", "answer", "message"),
    [
        (requirements, "find_spec", None, "the triton package"),
        (requirements, "which", None, "a C compiler"),
        (requirements, "get_path", Path(__file__).parent, "Python's C headers"),
        (torch.cuda, "get_device_capability", (7, 5), "8.0 or more, but this GPU has 7.5"),
    ],
)
def test_what_is_missing_is_named(machine, monkeypatch, owner, name, answer, message):
    monkeypatch.setattr(owner, name, lambda _: answer)
    with pytest.raises(ValueError, match=f"backend='triton' needs .*{message}.*backend='auto'"):
        dispatch.choose("triton", DENSE, machine)


def test_triton_refuses_weights_on_the_cpu():
    with pytest.raises(ValueError, match="needs an NVIDIA GPU, but the weights are on cpu"):
        Problem().train(backend="triton")
