"""What needs a real GPU. Tests that take the `device` fixture also run on it."""

import pytest
import torch
from conftest import needs_cuda
from hypothesis import given, settings
from problems import Problem, assert_same_bits
from test_fixed_point import problems, rounding_allowed

from perceptron_torch import Perceptron, PerceptronRule
from perceptron_torch.kernels.triton import requirements

pytestmark = [pytest.mark.cuda, needs_cuda]


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    if request.param == "triton" and (obstacle := requirements.obstacle(torch.device("cuda"))):
        pytest.skip(f"Triton {obstacle}")
    return request.param


@settings(max_examples=25)  # Triton compiles its kernels again for each shape.
@given(problems)
def test_equals_the_reference(backend, problem):
    assert_same_bits(problem.train("cuda", backend=backend), problem.train(backend="reference"))


@pytest.mark.parametrize("rows", [511, 512, 513, 1500])
@pytest.mark.parametrize(("units", "mode"), [(1, "ovr"), (150, "ovr"), (150, "joint")])
def test_block_boundaries(backend, rows, units, mode):
    problem = Problem(rows, 70, units, mode, margin=1, weighted=True)
    assert_same_bits(problem.train("cuda", backend=backend), problem.train(backend="reference"))


def test_so_many_classes_that_blocks_are_short(backend):
    problem = Problem(300, 8, 50_000, margin=1)
    assert_same_bits(problem.train("cuda", backend=backend), problem.train())


def test_an_infinite_feature_is_reported(backend):
    row = torch.tensor(35, device="cuda")
    with pytest.raises(ValueError, match="row 35 contains infinity"):
        Problem(units=300).train(
            "cuda", prepare=lambda x: x.index_fill(0, row, torch.inf), backend=backend
        )


def test_another_stream_on_the_last_device(backend):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        assert_same_bits(Problem(1500).train(device, backend=backend), Problem(1500).train())


@pytest.mark.parametrize("units", [3, 150])
def test_real_rows_give_the_same_bits_again_whatever_tf32_and_autocast_say(backend, units):
    def train():
        problem = Problem(1500, 70, units)
        return problem.train("cuda", prepare=lambda x: x * 1.2345678, backend=backend)

    expected = train()
    with rounding_allowed("older"), torch.autocast("cuda"):
        assert_same_bits(train(), expected)


def test_more_than_two_billion_elements_in_bounded_memory(backend):
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GB of device memory")
    x = torch.zeros(2**21 + 1, 1024, dtype=torch.float16, device="cuda")
    y = torch.zeros(len(x), dtype=torch.bool, device="cuda")
    x[-1], y[-1] = 1, True
    layer = Perceptron(1024, 1, device="cuda")
    rule = PerceptronRule(layer.parameters(), lr=0.5, backend=backend)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert rule.step(inputs=x, targets=y) == 1
    assert torch.cuda.max_memory_allocated() - before < 512 << 20
    assert (layer.weight == 1).all()
