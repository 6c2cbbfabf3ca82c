"""The Triton kernels without a GPU. `test_triton.py` runs each half in a process of its own,
because Triton reads TRITON_INTERPRET as it is imported."""

import itertools
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from problems import Problem, assert_same_bits
from test_fixed_point import train, workspace_bytes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from perceptron_torch.kernels import Rule
from perceptron_torch.kernels.triton import backend, requirements

MODES = [(1, "ovr"), (5, "ovr"), (3, "multilabel"), (5, "joint")]


def check(problem, **options):
    actual = problem.train(backend="triton", epochs=1, **options)
    assert_same_bits(actual, problem.train(backend="reference", epochs=1))


def interpret():
    check(Problem(backend.LONGEST_BLOCK + 1, 3, 1, "ovr"))

    # Small blocks, one or two of them in a slab, and a search for the rival in several tiles.
    with mock.patch.multiple(backend, LONGEST_BLOCK=32, SLAB_BYTES=2048, MAX_SEARCH_TILE=8):
        sizes = itertools.cycle([(31, 1), (32, 33), (33, 65), (65, 7), (97, 32)])
        for (units, mode), margin, extras in itertools.product(
            MODES, [None, 0, 2.5], [True, False]
        ):
            options = {"average": extras, "weighted": extras, "bias": extras or margin is None}
            options["noise"] = 4 * (margin == 2.5)
            check(Problem(*next(sizes), units, mode, margin, **options))
        for mode in "joint", "ovr":
            problem = Problem(40, 9, 3, mode)
            check(replace(problem, units=17), batch=33)
            check(problem, prepare=lambda x: x.T.contiguous().T)
            check(replace(problem, dtype=torch.float64, row_dtype=torch.float64))
            for row_dtype in torch.float16, torch.bfloat16, torch.int8:
                check(replace(problem, row_dtype=row_dtype))
            check_bad_numbers(problem)
            with torch.autocast("cpu"):  # bfloat16 would round these products.
                actual = problem.train(backend="triton", prepare=lambda x: 129 * x)
            assert_same_bits(actual, problem.train(prepare=lambda x: 129 * x))
        for units, mode in MODES:
            x, y, _, _ = Problem(40, 9, units, mode).data()
            job = x, y, units, Rule(0.25, 2, "ovr" if mode == "ovr" else "joint", noise=4)
            assert_same_bits(train(*job, "triton"), train(*job, "reference"))  # With the leads.
        check_that_no_argmax_sees_nan()

    # A row past element 2^31. Only the pages that are touched take memory.
    far = torch.empty(2**31 + 8, dtype=torch.float16).as_strided((3, 7), (2**30, 1))
    check(Problem(rows=3), prepare=far.copy_)


def check_bad_numbers(problem):
    with pytest.raises(ValueError, match="overflowed"):
        check(problem, prepare=lambda x: x * 1e30)
    with pytest.raises(ValueError, match="row 35 contains NaN"):
        check(problem, prepare=lambda x: x.index_fill(0, torch.tensor(35), torch.nan))


def check_that_no_argmax_sees_nan():
    """On a GPU its threads would disagree. The interpreter has one thread, so watch its input."""
    usual_max, saw_nan = tl.max, []

    def watched_max(values, *args, return_indices=False):
        if return_indices:
            saw_nan.append(np.isnan(values.handle.data).any())
        return usual_max(values, *args, return_indices=return_indices)

    # An infinite feature makes these units score -inf, NaN and +inf.
    layer, rule = Problem(features=1, units=3).learner(backend="triton")
    layer.weight.data = torch.tensor([[-1.0], [0.0], [1.0]])
    with mock.patch.object(tl, "max", watched_max), pytest.raises(ValueError, match="infinity"):
        rule.step(inputs=torch.tensor([[torch.inf]]), targets=torch.tensor([0]))
    assert saw_nan == [False]


def compile_launches():
    """Compile exactly the launches that training makes, as Triton would specialise them."""
    typical = Problem(40, 768, 1000, "joint", 1.0, weighted=True, row_dtype=torch.bfloat16)
    ptx = compiled(typical, 90)
    ptx |= compiled(Problem(1, 1, 1, "ovr", average=False, bias=False), 80)
    assert set(ptx) == {"scan_joint", "scan_independent"}

    # With so many classes a block has fewer rows than the scan has threads.
    many_classes = Problem(4, 3, 50_000, row_dtype=torch.float64, dtype=torch.float64)
    scan = compiled(many_classes, 80)["scan_joint"]
    first_store = scan.index("st.global")
    assert "bar.sync" in scan[scan.rindex("ld.global", 0, first_store) : first_store]
    check_workspace()


def check_workspace():
    """Of torch's operations around the scans, which allocate nothing themselves."""
    with mock.patch.object(JITFunction, "run"):
        for shape in (9000, 1024, 1024), (70, 1_000_000, 2), (70, 2, 100_000):
            assert 1 << 20 < workspace_bytes(*shape, Rule(0.5, noise=1), "triton") < 512 << 20


def compiled(problem, capability):
    """The PTX of each kernel that training on `problem` launches."""
    target, ptx = GPUTarget("cuda", capability, 32), {}
    compiler = make_backend(target)

    def compile_instead(kernel, *args, grid, warmup, **options):
        bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
        options, *signature = kernel._pack_args(compiler, options, *bind(*args, **options))
        binary = triton.compile(ASTSource(kernel, *signature), target, options.__dict__)
        assert binary.asm["cubin"] and "tf32" not in binary.asm["ptx"]
        assert binary.metadata.shared <= 99 * 1024  # The least that an sm_80 or newer card has.
        ptx[kernel.__name__] = binary.asm["ptx"]

    with mock.patch.object(JITFunction, "run", compile_instead):
        problem.train(epochs=1, backend="triton")
    return ptx


if __name__ == "__main__":
    with mock.patch.object(requirements, "obstacle", return_value=None):
        {"interpret": interpret, "compile": compile_launches}[sys.argv[1]]()
