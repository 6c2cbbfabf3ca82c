"""The Triton kernels without a GPU. `test_cuda.py` runs each half in a process of its own,
because Triton reads TRITON_INTERPRET as it is imported."""

import itertools
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
from problems import Problem, assert_same_bits
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from perceptron_torch import kernels
from perceptron_torch.kernels import backends
from perceptron_torch.kernels.triton import backend as cuda

MODES = [(1, "ovr"), (5, "ovr"), (3, "multilabel"), (5, "joint")]


def interpret():
    def check(problem, **options):
        assert_same_bits(problem.train(**options), problem.train(backend="reference"))

    for units, mode in MODES[0], MODES[3]:
        check(Problem(cuda.BLOCK + 1, 3, units, mode))

    # Small blocks, two Gram matrices at once, and a search for the rival in several tiles.
    with mock.patch.multiple(cuda, BLOCK=32, WORKSPACE_BYTES=8192, MAX_SEARCH_TILE=8):
        sizes = itertools.cycle([(31, 1), (32, 33), (33, 65), (65, 7), (97, 32)])
        for (units, mode), margin, extras in itertools.product(
            MODES, [None, 0, 2.5], [True, False]
        ):
            options = {"average": extras, "weighted": extras, "bias": extras or margin is None}
            check(Problem(*next(sizes), units, mode, margin, **options))
        for mode in "joint", "ovr":
            problem = Problem(40, 9, 3, mode)
            check(replace(problem, units=17), batch=33)
            check(problem, prepare=lambda x: x.T.contiguous().T)
            check(replace(problem, dtype=torch.float64, row_dtype=torch.float64))
            for row_dtype in torch.float16, torch.bfloat16, torch.float64, torch.int8:
                check(replace(problem, row_dtype=row_dtype))
            with pytest.raises(ValueError, match="overflowed"):
                problem.train(prepare=lambda x: x * 1e30)
            with pytest.raises(ValueError, match="row 35 contains NaN"):
                problem.train(prepare=lambda x: x.index_fill(0, torch.tensor(35), torch.nan))

    x, weight = Problem(70, 35).data()[0], torch.randint(-5, 6, (130, 35)).float()
    assert_same_bits(kernels.scores(x, weight, weight[:, 0]), x @ weight.T + weight[:, 0])
    assert_same_bits(kernels.classify(x, weight), (x @ weight.T).argmax(1))

    # A row past element 2^31. Only the pages that are touched take memory.
    far = torch.empty(2**31 + 8, dtype=torch.float16).as_strided((3, 7), (2**30, 1))
    check(Problem(rows=3), prepare=far.copy_)


def compile_for(capability):
    """Compile exactly the launches that training makes, as Triton would specialise them."""
    target, built = GPUTarget("cuda", int(capability), 32), set()
    backend = make_backend(target)

    def compile_instead(kernel, *args, grid, warmup, **options):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *signature = kernel._pack_args(backend, options, *bind(*args, **options))
        binary = triton.compile(ASTSource(kernel, *signature), target, options.__dict__)
        assert binary.asm["cubin"] and "tf32" not in binary.asm["ptx"]
        assert binary.metadata.shared <= 99 * 1024  # The least that an sm_80 or newer card has.
        built.add(kernel.__name__)

    with mock.patch.object(JITFunction, "run", compile_instead):
        for problem in [
            Problem(40, 768, 1000, "joint", 1.0, weighted=True, row_dtype=torch.bfloat16),
            Problem(1, 1, 1, "ovr", average=False, bias=False),
            Problem(40, 20, 10, "ovr", row_dtype=torch.float16, dtype=torch.float64),
            Problem(40, 64, 200, "joint", row_dtype=torch.float64, dtype=torch.float64),
        ]:
            problem.train(epochs=1)
    assert built == {"score_rows", "gram_rows", "apply_steps", "scan_joint", "scan_independent"}


def choose(name, x, weight, usual=backends.choose):
    return (cuda, weight.device) if name == "auto" else usual(name, x, weight)


if __name__ == "__main__":
    with mock.patch.object(backends, "choose", choose):
        interpret() if sys.argv[1] == "interpret" else compile_for(sys.argv[1])
