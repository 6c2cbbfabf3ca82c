"""What is particular to CUDA. Tests that take the `device` fixture also run on it."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from conftest import needs_cuda
from problems import Problem, assert_same_bits

from perceptron_torch import Perceptron, PerceptronRule

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")


def on_cuda(test):
    return pytest.mark.cuda(needs_cuda(test))


def run_check(name, **environment):
    script = Path(__file__).with_name("triton_checks.py")
    subprocess.run([sys.executable, script, name], env=os.environ | environment, check=True)


@needs_triton
def test_interpreted_kernels_equal_the_reference():
    run_check("interpret", TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.parametrize("capability", ["80", "90"])
def test_kernels_compile(capability):
    run_check(capability, TRITON_INTERPRET="0")


def test_weights_that_the_kernel_cannot_use_in_place_are_copied_there_and_back():
    """The route that MPS, and CUDA without Triton, take through the CPU kernel."""
    problem = Problem()
    (x, y, _, order), (layer, rule) = problem.data(), problem.learner()
    layer.weight.data = layer.weight.data.T.contiguous().T
    rule.step(inputs=x, targets=y, order=order)
    expected = problem.train(epochs=1, backend="reference")
    assert_same_bits([layer.weight.data, rule.state[layer.weight]["lag"]], expected[1::2])


@on_cuda
@pytest.mark.parametrize("rows", [511, 512, 513, 1500])
@pytest.mark.parametrize(("units", "mode"), [(1, "ovr"), (150, "ovr"), (150, "joint")])
def test_block_boundaries(rows, units, mode):
    problem = Problem(rows, 70, units, mode, margin=1, weighted=True)
    assert_same_bits(problem.train("cuda"), problem.train(backend="reference"))


@on_cuda
def test_another_stream_on_the_last_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        assert_same_bits(Problem(1500).train(device), Problem(1500).train())


@on_cuda
def test_tf32_and_autocast_change_nothing():
    def train():
        return Problem(1500, 70).train("cuda", prepare=lambda x: x * 1.2345678)

    expected, before = train(), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda"):
            assert_same_bits(train(), expected)
    finally:
        torch.set_float32_matmul_precision(before)


@on_cuda
def test_more_than_two_billion_elements_in_bounded_memory():
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GB of device memory")
    x = torch.zeros(2**21 + 1, 1024, dtype=torch.float16, device="cuda")
    y = torch.zeros(len(x), dtype=torch.bool, device="cuda")
    x[-1], y[-1] = 1, True
    layer = Perceptron(1024, 1, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert PerceptronRule(layer.parameters(), lr=0.5).step(inputs=x, targets=y) == 1
    assert torch.cuda.max_memory_allocated() - before < 256 << 20
    assert (layer.weight == 1).all()
