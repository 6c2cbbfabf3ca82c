"""Reading a large CSV file, and training from a memory-mapped one."""

import io
import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv as arrow_csv

from benchmarks.measuring import Bench, Rows, Seconds, Workload, megabytes, times
from perceptron_torch import Perceptron, load
from perceptron_torch.cli import main
from perceptron_torch.data.dataset import load_dataset
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.saved.model import Model

_MEMORY_OF_READING = """
import sys
from benchmarks.large_files import DataSettings, load_dataset
from benchmarks.measuring import added_megabytes
print(round(added_megabytes(lambda: load_dataset(DataSettings(source=sys.argv[1])))))
"""


def _write_numbers(path: str, rows: int, bench: Bench) -> int:
    x, y, _, _ = Workload(rows, 50, 3, 1, dtype="float64").make(bench.scale)
    columns = {f"x{place}": column for place, column in enumerate(x.round(6).T)}
    arrow_csv.write_csv(pa.table(columns | {"label": y}), path)
    return len(x)


def csv(bench: Bench) -> Rows:
    yield from _reading(bench)
    yield from _predicting(bench)


def _predicting(bench: Bench) -> Rows:
    with TemporaryDirectory() as folder:
        path, saved = f"{folder}/rows.csv", f"{folder}/model.safetensors"
        count = _write_numbers(path, 300_000, bench)
        dataset = load_dataset(DataSettings(source=path))
        model = Model(
            Perceptron.from_class_means(dataset.train.x, dataset.train.y), dataset.preprocessing
        )
        model.save(saved)
        line = ["predict", "--model", saved, "--data", path, "--output", f"{folder}/out.csv"]
        ways: dict[str, Callable[[], object]] = {
            "`load(...).predict`": lambda: load(saved).predict(path),
            "the command, with its scores written": partial(main, line),
        }
        for name, predict in ways.items():
            with redirect_stdout(io.StringIO()):
                we, they = bench.time(predict, partial(pd.read_csv, path))
            yield (
                f"a saved model on a CSV file of {count:,} rows and 50 features",
                {"way": name, "predict": we, "`pandas.read_csv`": they, "speed": times(they, we)},
            )


def _reading(bench: Bench) -> Rows:
    for rows in 100_000, 1_000_000:
        with TemporaryDirectory() as folder:
            path = f"{folder}/rows.csv"
            count = _write_numbers(path, rows, bench)
            we, they = bench.time(
                partial(load_dataset, DataSettings(source=path)), partial(pd.read_csv, path)
            )
            # In a new process, since the readers' allocators keep what they have freed.
            added = subprocess.check_output(
                [sys.executable, "-c", _MEMORY_OF_READING, path], cwd=Path(__file__).parents[1]
            )
        yield (
            f"a CSV file of 50 features, beside pandas {pd.__version__}",
            {
                "rows": f"{count:,}",
                "read and prepare": we,
                "`pandas.read_csv`": they,
                "ours over theirs": times(we, they),
                "MB added": int(added),
            },
        )


def disk(bench: Bench) -> Rows:
    """Rows sorted by class. Linux only, for the memory figure."""
    random, features, classes = np.random.default_rng(0), 768, 100
    means = random.standard_normal((classes, features), np.float32) * np.float32(0.15)
    for rows in 140_000, 1_400_000:
        each = int(rows * bench.scale) // classes
        with TemporaryDirectory() as folder:
            x = np.lib.format.open_memmap(
                f"{folder}/x.npy", "w+", np.float32, (classes * each, features)
            )
            for label, mean in enumerate(means):
                x[label * each :][:each] = mean + random.standard_normal(
                    (each, features), np.float32
                )
            x.flush()
            np.save(f"{folder}/y.npy", np.arange(classes).repeat(each))
            line = f"-m perceptron_torch train --data.source {folder}/x.npy"
            line += f" --data.label {folder}/y.npy"
            line += f" --data.memory_map true --trainer.max_epochs 3 --output {folder}/run"
            began, peak = time.perf_counter(), 0.0
            process = subprocess.Popen([sys.executable, *line.split()], stdout=subprocess.DEVNULL)
            while process.poll() is None:
                peak = max(
                    peak, megabytes(Path(f"/proc/{process.pid}/status").read_text(), "RssAnon")
                )
                time.sleep(0.02)
            whole = time.perf_counter() - began
            metrics = json.loads(Path(folder, "run", "metrics.json").read_text())
        yield (
            "a memory-mapped file sorted by class: 768 features, 100 classes, 3 epochs",
            {
                "rows": f"{len(x):,}",
                "GB": round(x.nbytes / 1e9, 2),
                "training": Seconds.of([metrics["train_seconds"]]),
                "whole command": Seconds.of([whole]),
                "peak anonymous MB": round(peak),
                "test accuracy": f"{metrics['test_accuracy']:.3f}",
            },
        )
