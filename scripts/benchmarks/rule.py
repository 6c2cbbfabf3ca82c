"""The estimator against scikit-learn, mlpack and Vowpal Wabbit."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.datasets import dump_svmlight_file

from benchmarks.measuring import Bench, Rows, Workload, added_megabytes, times
from perceptron_torch import PerceptronClassifier

TEN, HUNDRED = Workload(60_000, 784, 10, 5), Workload(50_000, 768, 100, 2)
SPARSE = Workload(200_000, 50_000, 2, 5, entries=75)

# The last weights of a noisy problem are often poor; here only the time counts.
warnings.filterwarnings("ignore", ".*most frequent class")


def ours(epochs: int, **changes: Any) -> PerceptronClassifier:
    """scikit-learn's rule, for exactly this many epochs."""
    same = {"lr": 0.5, "margin": 0, "multiclass": "ovr", "keep": "last", "patience": None}
    return PerceptronClassifier(max_iter=epochs, **same | changes)  # type: ignore[arg-type]


def theirs(epochs: int, **changes: Any) -> linear_model.Perceptron:
    return linear_model.Perceptron(max_iter=epochs, tol=None, **changes)


def fit(bench: Bench) -> Rows:
    workloads = [
        Workload(208, 60, 2, 200, distance=0.7),
        Workload(400, 30, 2, 200),
        Workload(900_000, 17, 2, 5),
        Workload(1_000_000, 20, 2, 5),
        Workload(200_000, 256, 2, 5),
        TEN,
        HUNDRED,
        Workload(20_000, 768, 1000, 1),
        SPARSE,
        replace(SPARSE, classes=20),
        Workload(50_000, 1_000_000, 2, 5, entries=30),
    ]
    measured = [_against_scikit_learn(bench, workload) for workload in workloads]
    yield from (("fit", fitting) for fitting, _ in measured)
    yield from (("averaging, memory and predict", others) for _, others in measured)
    if bench.data and (bench.data / "sonar.csv").exists():
        yield (
            "raw sonar, unshuffled, to separation",
            _to_separation(bench, bench.data / "sonar.csv"),
        )


def _to_separation(bench: Bench, path: Path) -> dict[str, Any]:
    cells = np.loadtxt(path, str, delimiter=",")
    x, y = cells[:, :-1].astype(float), cells[:, -1]
    we = ours(300_000, shuffle=False).fit(x, y)
    peer = theirs(we.n_iter_, shuffle=False)
    our_time, their_time = bench.time(lambda: we.fit(x, y), lambda: peer.fit(x, y))
    row = {"epochs": f"{we.n_iter_:,}", "ours": our_time, "scikit-learn": their_time}
    return row | {"speed-up": times(their_time, our_time)}


def variants(bench: Bench) -> Rows:
    """Other precisions, error rates and shapes than the kernel was tuned on."""
    cases = {
        "float64": replace(TEN, dtype="float64"),
        "float64 ": Workload(200_000, 256, 2, 5, dtype="float64"),
        "few mistakes": replace(TEN, wrong=0.001, distance=8),
        "many mistakes": replace(TEN, wrong=0.5),
        "many mistakes ": Workload(1_000_000, 20, 2, 5, wrong=0.5),
        "narrow": Workload(500_000, 5, 4, 5),
        "narrow ": Workload(100_000, 37, 300, 1),
        "small": Workload(1500, 50, 7, 20),
        "wide": Workload(3000, 20_011, 6, 3),
        "wide ": Workload(50_000, 1_000_000, 5, 5, entries=30),
    }
    for case, workload in cases.items():
        yield (
            "variants",
            {"case": case.strip(), **_against_scikit_learn(bench, workload, brief=True)[0]},
        )


def _against_scikit_learn(
    bench: Bench, workload: Workload, brief: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    x, y, test_x, test_y = workload.make(bench.scale)
    we, averaging = ours(workload.epochs), ours(workload.epochs, keep="average")
    peers = [
        theirs(workload.epochs, n_jobs=jobs) for jobs in ([1] if workload.classes == 2 else [1, -1])
    ]
    calls = [lambda model=model: model.fit(x, y) for model in (we, averaging, *peers)]
    our_time, averaged, *their_times = bench.time(*calls)
    assert we.n_iter_ == workload.epochs, "the rows were separated early"
    peer, their_time = peers[their_times.index(min(their_times))], min(their_times)
    weight = np.ascontiguousarray(we.coef_)
    product, predict, their_predict = bench.time(
        lambda: x @ weight.T, lambda: we.predict(x), lambda: peer.predict(x)
    )
    name = {"rows × features, classes, epochs": str(workload)}
    fitting = name | {
        "ours": our_time,
        "scikit-learn": their_time,
        "speed-up": times(their_time, our_time),
        "products an epoch": round(our_time / workload.epochs / product, 1),
        "accuracy, ours / theirs": _accuracies(test_y, we.predict(test_x), peer.predict(test_x)),
    }
    if brief:
        return fitting, {}
    size = (x.data.nbytes + x.indices.nbytes if workload.entries else x.nbytes) / 2**20
    added = [added_megabytes(lambda model=model: model.fit(x, y)) for model in (we, peer)]  # type: ignore[misc]
    return fitting, name | {
        "averaging costs": f"{averaged / our_time - 1:+.0%}",
        "averaged accuracy": f"{averaging.score(test_x, test_y):.3f}",
        "MB of data": round(size),
        "MB added, ours / theirs": f"{added[0]:.0f} / {added[1]:.0f}",
        "predict": predict,
        "predict speed-up": times(their_predict, predict),
    }


def _accuracies(true: np.ndarray, *guesses: np.ndarray) -> str:
    return " / ".join(f"{(guess == true).mean():.3f}" for guess in guesses)


def peers(bench: Bench) -> Rows:
    cases = [("mlpack", _mlpack, TEN), ("mlpack", _mlpack, HUNDRED)]
    cases += [("vowpalwabbit", _vowpal_wabbit, replace(SPARSE, classes=k)) for k in (2, 20)]
    for package, measure, workload in cases:
        if find_spec(package) is None:
            print(f'{package} is not installed; see pip install ".[benchmark]"')
            continue
        x, y, test_x, test_y = workload.make(bench.scale)
        we, (our_time, their_time), guesses = measure(bench, workload, x, y, test_x)
        yield (
            "other peers",
            {
                "peer": package,
                "rows × features, classes, epochs": str(workload),
                "ours": our_time,
                "theirs": their_time,
                "speed-up": times(their_time, our_time),
                "accuracy, ours / theirs": _accuracies(test_y, we.predict(test_x), guesses),
            },
        )


def _mlpack(
    bench: Bench, workload: Workload, x: Any, y: Any, test_x: Any
) -> tuple[Any, Iterable[Any], Any]:
    """The joint rule in the rows' own order. mlpack gets the float64 rows it needs ready-made."""
    import mlpack

    we, wide, trained = (
        ours(workload.epochs, multiclass="joint", margin=None, shuffle=False),
        x.astype(float),
        {},
    )

    def train() -> None:
        trained.update(
            mlpack.perceptron(training=wide, labels=y.copy(), max_iterations=workload.epochs)
        )

    seconds = bench.time(lambda: we.fit(x, y), train)
    tested = mlpack.perceptron(input_model=trained["output_model"], test=test_x.astype(float))
    return we, seconds, tested["predictions"]


def _vowpal_wabbit(
    bench: Bench, workload: Workload, x: Any, y: Any, test_x: Any
) -> tuple[Any, Iterable[Any], Any]:
    """Plain SGD on the hinge loss, its nearest to the rule, from a cache built beforehand."""
    from vowpalwabbit import Workspace

    def run(line: str) -> None:
        Workspace(arg_list=[*line.split(), "--quiet"]).finish()

    we, is_binary = ours(workload.epochs, shuffle=False), workload.classes == 2
    with TemporaryDirectory() as folder:
        for name, rows, labels in (
            ("train", x, 2 * y - 1 if is_binary else y + 1),
            ("test", test_x, np.ones(test_x.shape[0])),
        ):
            dump_svmlight_file(rows, labels, f"{folder}/{name}")
            lines = Path(folder, name).read_text().splitlines(keepends=True)
            Path(folder, name).write_text("".join(line.replace(" ", " | ", 1) for line in lines))
        task = "--binary" if is_binary else f"--oaa {workload.classes}"
        line = f"-d {folder}/train --cache_file {folder}/cache -f {folder}/model {task}"
        line += f" -b {17 if is_binary else 21}"
        line += f" --sgd --loss_function hinge --holdout_off --passes {workload.epochs}"
        run(line)
        seconds = bench.time(lambda: we.fit(x, y), lambda: run(line))
        run(f"-t -i {folder}/model -d {folder}/test -p {folder}/guesses")
        guesses = np.loadtxt(f"{folder}/guesses")
    return we, seconds, guesses > 0 if is_binary else guesses - 1
