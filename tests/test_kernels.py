"""Every compiled path against the plain reference."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from types import FunctionType
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import Problem, assert_same_bits
from sklearn import linear_model

from perceptron_torch import Perceptron, PerceptronRule, kernels
from perceptron_torch.inputs import rows
from perceptron_torch.kernels import noise, sums
from perceptron_torch.kernels.cpu import backend as cpu
from perceptron_torch.kernels.cpu import team
from perceptron_torch.kernels.cpu.compiling import compiled
from perceptron_torch.learning.orders import Orders

problems = st.builds(
    Problem,
    rows=st.sampled_from([1, 3, 4, 5, 17, 63]),
    features=st.sampled_from([1, 2, 7, 8, 9, 16, 33]),
    units=st.sampled_from([1, 2, 3, 4, 7, 10, 17, 35, 100]),
    mode=st.sampled_from(["joint", "ovr", "multilabel"]),
    margin=st.sampled_from([None, 0, 1.5, 8]),
    average=st.booleans(),
    bias=st.booleans(),
    weighted=st.booleans(),
    seed=st.integers(0, 1000),
    noise=st.sampled_from([0, 0, 3, 8]),
)


@contextmanager
def threads(count):
    """Use `count` threads however small the work is."""
    with (
        mock.patch.object(torch, "get_num_threads", lambda: count),
        mock.patch.multiple(cpu, MIN_WORK_PER_THREAD=1, MIN_BLOCK_WORK_PER_THREAD=1),
    ):
        yield


@settings(max_examples=150)
@given(problems, st.sampled_from([1, 5, 16, None]), st.integers(1, 4), st.booleans())
def test_kernel_equals_reference(device, problem, batch, thread_count, sparse):
    prepare = (lambda x: rows.as_rows(x.to_sparse())) if sparse else (lambda x: x)
    with threads(thread_count):
        actual = problem.train(device, batch, prepare=prepare)
    assert_same_bits(actual, problem.train(backend="reference"))


@pytest.mark.parametrize(
    ("row_dtype", "dtype"),
    [
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.float32),
        (torch.float64, torch.float32),
        (torch.int8, torch.float32),
        (torch.float64, torch.float64),
        (torch.bfloat16, torch.float64),
    ],
)
def test_row_dtypes(device, row_dtype, dtype):
    for mode in "joint", "ovr":
        problem = Problem(300, 21, 5, mode, row_dtype=row_dtype, dtype=dtype)
        assert_same_bits(problem.train(device), problem.train(backend="reference"))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x.T.contiguous().T,
        lambda x: torch.cat([x, x + 1], dim=1)[:, : x.shape[1]],
        lambda x: x.repeat_interleave(2, dim=1)[:, ::2],
        lambda x: rows.as_rows(x.double().to_sparse()),
        lambda x: x.cpu(),
    ],
    ids=["column-major", "row-stride", "column-stride", "sparse-float64", "on-the-host"],
)
def test_layouts_in_several_slabs(device, prepare):
    problem, slabs = Problem(weighted=True), rows.slabs
    with mock.patch.object(rows, "slabs", lambda count, *_: slabs(count, 1, 13)):
        actual = problem.train(device, prepare=prepare)
    assert_same_bits(actual, problem.train(backend="reference"))


@pytest.mark.parametrize(("units", "multiclass"), [(1, "ovr"), (11, "ovr"), (70, "joint")])
def test_real_valued_rows_give_one_result_for_any_batch_threads_and_storage(units, multiclass):
    x = torch.randn(3000, 45) * (torch.rand(3000, 45) < 0.4)
    y = torch.randint(max(2, units), (3000,))

    def train(x, batch, thread_count):
        layer = Perceptron(45, units)
        rule = PerceptronRule(layer.parameters(), lr=0.1, multiclass=multiclass, average=True)
        with threads(thread_count):
            for part in torch.arange(3000).split(batch):
                rule.step(inputs=x, targets=y, order=part)
            return [
                *rule.averaged_parameters(),
                kernels.scores(x, layer.weight.data, layer.bias.data),
            ]

    expected = train(x, 3000, 1)
    assert_same_bits(train(x, 37, 3), expected)
    assert_same_bits(train(rows.as_rows(x.to_sparse()), 1000, 2), expected)


def test_joint_rule_finishes_when_no_helper_turns_up():
    problem = Problem(units=35)
    with threads(3), mock.patch.object(team, "help_score") as absent:
        actual = problem.train()
    assert absent.called
    assert_same_bits(actual, problem.train(backend="reference"))


@pytest.mark.parametrize("units", [1, 4])
def test_equals_scikit_learn(device, units):
    x, y, _, _ = Problem(200, 9, units).data()
    theirs = linear_model.Perceptron(shuffle=False, tol=None, max_iter=5).fit(x, y.flatten())
    layer = Perceptron(9, units, device=device)
    rule = PerceptronRule(layer.parameters(), lr=0.5, margin=0, multiclass="ovr")
    for _ in range(5):
        rule.step(inputs=x.to(device), targets=y.to(device))
    np.testing.assert_array_equal(layer.weight.detach().cpu(), theirs.coef_)
    np.testing.assert_array_equal(layer.bias.detach().cpu(), theirs.intercept_)


@pytest.mark.parametrize("sparse", [False, True])
def test_scores_equal_a_matrix_product(device, sparse):
    x = Problem(301, 19).data()[0]
    weight, bias = torch.randint(-5, 6, (13, 19)).float(), torch.arange(13.0)
    given = rows.as_rows(x.to_sparse()) if sparse else x
    with threads(2):
        scores = kernels.scores(given.to(device), weight.to(device), bias.to(device))
    assert_same_bits(scores.cpu(), x @ weight.T + bias)


def test_shuffles_are_uniform_permutations_fixed_by_seed_and_epoch():
    orders = Orders(1).of(np.arange(3), epoch=0, epochs=6000).view(-1, 3)
    kinds, counts = orders.unique(dim=0, return_counts=True)
    assert kinds.sort().values.tolist() == [[0, 1, 2]] * 6
    assert counts.min() > 900
    assert torch.equal(Orders(1).of(np.arange(3), 17, 5), orders[17:22].flatten())
    assert not torch.equal(*(Orders(seed).numbers(100, 0) for seed in (1, 2)))


def test_wide_vectors_and_no_writable_cache():
    """The AVX-512 tiles, which LLVM splits up on other CPUs, compiled with nowhere to cache."""
    program = """
from numba.core import caching
caching.CacheImpl._locator_classes = []
from perceptron_torch.kernels.cpu import vectors
vectors.VECTOR_BYTES = 64
from problems import Problem, assert_same_bits
problem = Problem(40, 37, 19)
expected = problem.train(backend="reference")
assert_same_bits(problem.train(), expected)
assert_same_bits(problem.train(prepare=lambda x: x.to_sparse()), expected)
"""
    subprocess.run([sys.executable, "-c", program], cwd=os.path.dirname(__file__), check=True)


@pytest.mark.parametrize("trouble", ["truncated index", "truncated data", "full disk"])
def test_trouble_with_the_cache_only_costs_a_compilation(trouble, tmp_path):
    def new_kernel():
        with mock.patch.object(numba.config, "CACHE_DIR", str(tmp_path)):
            return compiled(FunctionType(_double.__code__, {"__name__": __name__}))

    if trouble == "full disk":
        with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "No space left on device")):
            assert new_kernel()(2) == 4
        return
    new_kernel()(1)
    (path,) = tmp_path.rglob("*.nbi" if trouble == "truncated index" else "*.nbc")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert new_kernel()(2) == new_kernel()(2) == 4
    assert path.stat().st_size > len(whole) // 2


def _double(number):
    return 2 * number


@pytest.mark.parametrize("scores", [[0.7], [0.0, 1.0, -0.5]], ids=["sigmoid", "softmax"])
def test_a_noisy_step_is_on_average_the_smooth_function(scores):
    scores = torch.tensor(scores)
    noisy = scores + noise.draws(len(scores) > 1, 5, 0, noise.PERIOD, torch.zeros(len(scores), 1))
    if len(scores) == 1:
        assert (noisy > 0).float().mean() == pytest.approx(scores.sigmoid().item(), abs=0.01)
    else:
        shares = noisy.argmax(dim=1).bincount() / len(noisy)
        torch.testing.assert_close(shares, scores.softmax(dim=0), atol=0.02, rtol=0)


@pytest.mark.parametrize("units", [1, 5])
def test_noise_goes_on_past_the_end_of_its_table_and_follows_the_seed(units):
    problem = Problem(60, 7, units, noise=8, average=False, seed=noise.PERIOD - 20)
    expected = problem.train(backend="reference")
    assert_same_bits(problem.train(batch=7), expected)
    assert not torch.equal(replace(problem, noise=0).train()[1], expected[1])


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize(
    "prepare",
    [torch.clone, torch.Tensor.half, torch.Tensor.long, lambda x: rows.as_rows(x.to_sparse())],
    ids=["float32", "float16", "int64", "sparse"],
)
def test_column_sums_equal_the_plain_ones(device, prepare, clips):
    x, _, _, order = Problem(63, 21).data()
    origin = np.arange(21.0) % 3
    window = sums.Window(origin, origin - 1.5, origin + 1, clips)
    with threads(2):
        actual = sums.column_sums(prepare(x).to(device), order[:50].to(device), window)
    np.testing.assert_array_equal(actual, sums.plain_sums(x[order[:50]], window))
