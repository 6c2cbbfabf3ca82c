"""`backend="torch"` on the CPU, where it makes the very calls that it would make on a GPU."""

import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import Problem, assert_same_bits
from sklearn.datasets import load_digits
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from perceptron_torch import kernels
from perceptron_torch.functional import class_indices
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Rule, Standardizer, Weights
from perceptron_torch.kernels import fixed_point as backend
from perceptron_torch.kernels.precision import full_precision

problems = st.builds(
    Problem,
    rows=st.sampled_from([1, 2, 7, 8, 9, 17, 33, 70]),
    features=st.sampled_from([1, 2, 7, 33]),
    units=st.sampled_from([1, 2, 3, 10, backend.FEW_UNITS, backend.FEW_UNITS + 1]),
    mode=st.sampled_from(["joint", "joint", "ovr", "multilabel"]),
    margin=st.sampled_from([None, 0, 1.5, 8]),
    average=st.booleans(),
    bias=st.booleans(),
    weighted=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    row_dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int8]),
    seed=st.integers(0, 1000),
    noise=st.sampled_from([0, 0, 3, 8]),
)

# Limits so low that small problems cross block boundaries and leave blocks unsettled.
limits = st.fixed_dictionaries(
    {
        "GRAM_BYTES": st.sampled_from([8, 4 * 8**2, 4 * 16**2, backend.GRAM_BYTES]),
        "MATRIX_BYTES": st.sampled_from([2048, backend.MATRIX_BYTES]),
        "ROUNDS_PER_CHECK": st.sampled_from([1, backend.ROUNDS_PER_CHECK]),
        "CHECKS_PER_BLOCK": st.sampled_from([1, 2, backend.CHECKS_PER_BLOCK]),
    }
)


def sparse(x):
    return rows.as_rows(x.float().to_sparse())


def zero_weights(units, features, device="cpu"):
    shapes = [(units, features), (units,)] * 2
    return Weights(*(torch.zeros(shape, device=device) for shape in shapes))


def train(x, y, units, rule, name, row_weights=None, epochs=1, device="cpu"):
    """The flags and leads of the last epoch, then the weights and their lags."""
    weights = zero_weights(units, x.shape[1], device)
    batch = Batch.checked(x, y, row_weights, features=x.shape[1], units=units)
    for _ in range(epochs):
        updated, leads, _ = kernels.run(batch, weights, rule, name)
    return [tensor.cpu() for tensor in (updated, leads, *weights.named().values())]


@settings(max_examples=200)
@given(problems, limits, st.sampled_from([5, None]), st.booleans())
def test_equals_the_reference(device, problem, limits, batch, is_sparse):
    prepare = sparse if is_sparse else (lambda x: x)
    with mock.patch.multiple(backend, **limits):
        actual = problem.train(device, batch, prepare=prepare, backend="torch")
    assert_same_bits(actual, problem.train(backend="reference"))


@settings(max_examples=60)
@given(problems, limits, st.booleans(), st.booleans())
def test_standardised_rows_equal_the_reference(device, problem, limits, is_sparse, keeps_zeros):
    x, y, row_weights, _ = replace(problem, row_dtype=torch.float32).data()
    random = torch.Generator().manual_seed(problem.seed)
    scale = 2.0 ** torch.randint(-1, 2, (problem.features,), generator=random)
    center = torch.randint(-2, 3, (problem.features,), generator=random).float() * (not keeps_zeros)
    standardizer = Standardizer(center, scale, limit=4.0)
    multiclass = "ovr" if problem.mode == "ovr" else "joint"
    rule = Rule(0.25, problem.margin, multiclass, standardizer, problem.noise, problem.seed)
    job = sparse(x) if is_sparse else x, y, problem.units

    with mock.patch.multiple(backend, **limits):
        on_device = replace(rule, standardizer=standardizer.to(torch.device(device)))
        actual = train(*job, on_device, "torch", row_weights, device=device)
    assert_same_bits(actual, train(*job, rule, "reference", row_weights))
    assert_same_bits(actual, train(*job, rule, "auto", row_weights))  # The CPU kernel's own way.


@pytest.mark.parametrize(("units", "mode"), [(1, "ovr"), (3, "joint"), (130, "joint")])
def test_more_rows_than_the_longest_block(device, units, mode):
    problem = Problem(4097, 40, units, mode, average=False, weighted=True)
    assert_same_bits(problem.train(device, epochs=1, backend="torch"), problem.train(epochs=1))


@pytest.mark.parametrize("prepare", [lambda x: x, sparse, lambda x: x.half().T.contiguous().T])
@pytest.mark.parametrize("units", [1, 13])
def test_scores_and_classes(device, prepare, units):
    x, weight = Problem(301, 19).data()[0], torch.randint(-5, 6, (units, 19)).float()
    bias = torch.arange(float(units))
    given, expected = (
        (prepare(x).to(device), weight.to(device), bias.to(device)),
        x @ weight.T + bias,
    )
    slabs = rows.slabs
    with mock.patch.object(rows, "slabs", lambda count, *_: slabs(count, 1, 13)):
        assert_same_bits(kernels.scores(*given).cpu(), expected)
        assert_same_bits(kernels.scores(*given, classify=True).cpu(), class_indices(expected))


def test_real_rows_reach_the_accuracy_of_the_cpu_kernel():
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    z = ((x - x.mean(dim=0)) / x.std(dim=0).clamp(min=1e-9)).float()
    rule = Rule(0.01, margin=0.08 * float(z.square().sum(dim=1).mean()))

    def accuracy(name):
        _, _, *tensors = train(z[:1000], y[:1000], 10, rule, name, epochs=3)
        predicted = kernels.scores(z[1000:], *Weights(*tensors, seen=3000).averaged()).argmax(1)
        return float((predicted == y[1000:]).float().mean())

    assert accuracy("auto") > 0.9
    assert accuracy("torch") == pytest.approx(accuracy("auto"), abs=0.002)


def test_few_calls_waits_and_block_sizes_on_a_noisy_table(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    from benchmarks.calls import calls
    from benchmarks.measuring import Bench

    bench = Bench(repeats=1, scale=0.5, device="cpu", fashion=None, data=None)
    ((_, counts),) = calls(bench)
    assert 0 < counts["calls a row"] <= 0.25 and 0 < counts["waits a row"] <= 0.02
    assert counts["block sizes"] <= 8 and counts["accuracy"] == counts["with the CPU kernel"]


def test_standardised_rows_arrive_in_slabs_that_fill_the_longest_block():
    rule = Rule(0.5, standardizer=Standardizer(torch.zeros(768), torch.ones(768)))
    with mock.patch.object(backend, "run", wraps=backend.run) as run:
        train(torch.ones(4096, 768), torch.ones(4096), 1, rule, "torch")
    assert run.call_count == 1


def test_rows_that_each_undo_the_last_still_end_and_shrink_the_block():
    x, y = torch.ones(600, 1), torch.arange(600) % 2 == 0
    with mock.patch.object(backend, "_settle", wraps=backend._settle) as settle:
        actual = train(x, y, 1, Rule(0.5), "torch")
    assert actual[0].all()
    assert_same_bits(actual, train(x, y, 1, Rule(0.5), "reference"))
    first, *later = (len(call.args[0]) for call in settle.call_args_list)
    assert first == 1024 and max(later) <= 128


@pytest.mark.parametrize(("units", "mode"), [(1, "ovr"), (3, "joint"), (130, "joint")])
def test_bad_numbers_end_in_an_error(device, units, mode):
    problem = Problem(100, 9, units, mode)
    for value, name in (torch.nan, "NaN"), (torch.inf, "infinity"):
        row = torch.tensor(35, device=device)
        with pytest.raises(ValueError, match=f"row 35 contains {name}"):
            problem.train(
                device, prepare=lambda x, v=value, r=row: x.index_fill(0, r, v), backend="torch"
            )
    with pytest.raises(ValueError, match="overflowed"):
        problem.train(device, prepare=lambda x: x * 1e30, backend="torch")


@pytest.mark.parametrize("name", ["auto", "torch"])
def test_weights_with_other_strides_are_copied_there_and_back(name):
    problem = Problem()
    (x, y, _, order), (layer, rule) = problem.data(), problem.learner(backend=name)
    layer.weight.data = layer.weight.data.T.contiguous().T
    rule.step(inputs=x, targets=y, order=order)
    expected = problem.train(epochs=1, backend="reference")
    assert_same_bits([layer.weight.data, rule.state[layer.weight]["lag"]], expected[1::2])


def test_a_rate_of_zero_still_counts_mistakes():
    x, y, _, _ = Problem().data()
    assert_same_bits(train(x, y, 3, Rule(0), "torch"), train(x, y, 3, Rule(0), "reference"))


@pytest.mark.parametrize("units", [5, 70])
def test_autocast_and_deterministic_mode_change_nothing(device, units):
    def result():
        return Problem(300, 70, units).train(device, prepare=lambda x: x * 1.2345, backend="torch")

    expected = result()
    with torch.autocast(device):
        assert_same_bits(result(), expected)
        assert torch.is_autocast_enabled(device)
    torch.use_deterministic_algorithms(True)
    try:
        assert_same_bits(result(), expected)
    finally:
        torch.use_deterministic_algorithms(False)


CUDA, MKLDNN = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
WAYS_TO_ALLOW_ROUNDING = {
    "older": lambda: torch.set_float32_matmul_precision("medium"),
    "oldest": lambda: setattr(CUDA, "allow_tf32", True),
    "newer": lambda: setattr(CUDA, "fp32_precision", "tf32"),
    "newer, for all": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "mixed": lambda: (
        torch.set_float32_matmul_precision("high"),
        setattr(MKLDNN, "fp32_precision", "bf16"),
    ),
}


@contextmanager
def rounding_allowed(way):
    try:
        WAYS_TO_ALLOW_ROUNDING[way]()
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.fp32_precision = CUDA.fp32_precision = MKLDNN.fp32_precision = "none"


def precision_settings():
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:
        older = "unreadable"
    return CUDA.fp32_precision, MKLDNN.fp32_precision, older


@pytest.mark.parametrize("way", WAYS_TO_ALLOW_ROUNDING)
def test_tf32_is_off_for_every_product_and_the_settings_come_back(device, way):
    def result():
        return Problem(200, 70).train(device, prepare=lambda x: x * 1.2345, backend="torch")

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation is torch.ops.aten.mm.default and args[0].is_floating_point():
                during.add(precision_settings()[:2])
            return operation(*args, **kwargs or {})

    expected, during = result(), set()
    with rounding_allowed(way), Watch():
        before = precision_settings()
        assert_same_bits(result(), expected)
        with pytest.raises(KeyboardInterrupt), full_precision(torch.device(device)):
            raise KeyboardInterrupt
        assert precision_settings() == before
    assert during == {("ieee", "ieee")}


def test_flags_that_followed_the_general_one_go_on_following_it():
    with rounding_allowed("newer, for all"):
        Problem().train(backend="torch")
        torch.backends.fp32_precision = "ieee"
        assert precision_settings()[:2] == ("ieee", "ieee")


def test_tf32_stays_off_until_the_last_thread_is_done():
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with full_precision(torch.device("cpu")):
            entered.set()
            may_leave.wait(30)

    thread = threading.Thread(target=other)
    with rounding_allowed("oldest"):
        thread.start()
        entered.wait(30)
        with full_precision(torch.device("cpu")):
            may_leave.set()
            thread.join()
            assert not CUDA.allow_tf32
        assert CUDA.allow_tf32


LARGE_SHAPES = [
    (4096, 1024, 1024, "joint"),
    (1100, 8, 4096, "ovr"),
    (9, 2, 1_000_000, "joint"),
    (20, 1_000_000, 2, "joint"),
    (9, 2, 1_000_000, "ovr"),
    (4, 8192, 8192, "joint"),
]


def workspace_bytes(count, features, units, rule, name):
    x, y = torch.randn(count, features), torch.randint(units, (count,))
    weights = zero_weights(units, features)
    batch = Batch.checked(x, y, features=features, units=units)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        kernels.run(batch, weights, rule, name)
    changes = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    in_use = torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())])
    return in_use.cumsum(0).max()


@pytest.mark.parametrize(("count", "features", "units", "multiclass"), LARGE_SHAPES)
def test_workspace_is_bounded(count, features, units, multiclass):
    used = workspace_bytes(count, features, units, Rule(0, None, multiclass), "torch")
    assert 1 << 20 < used < 256 << 20
