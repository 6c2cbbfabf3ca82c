"""Time perceptron_torch beside its peers, and print the figures as Markdown tables."""

import argparse
from importlib import import_module
from pathlib import Path

from benchmarks.measuring import Bench

from perceptron_torch.output import files
from perceptron_torch.report.comparison import environment
from perceptron_torch.training.trainers import quiet_lightning

SUITES = {
    "accuracy": "accuracy",
    "labels": "accuracy",
    "commands": "accuracy",
    "defaults": "default_fits",
    "probes": "probes",
    "fit": "rule",
    "variants": "rule",
    "peers": "rule",
    "interfaces": "interfaces",
    "steps": "interfaces",
    "sgd": "interfaces",
    "cold": "interfaces",
    "csv": "large_files",
    "disk": "large_files",
    "calls": "calls",
    "gpu": "gpu",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)} (default: all but gpu)")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the synthetic rows")
    parser.add_argument("--device", default="cuda", help="for the gpu suite")
    parser.add_argument("--fashion", type=Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument(
        "--data", type=Path, help="the folder of public data; see docs/benchmarks.md"
    )
    parser.add_argument("--cache", type=Path, help="keep the tuned peers' accuracies here")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")

    bench = Bench(
        options.repeats, options.scale, options.device, options.fashion, options.data, options.cache
    )
    machine = environment("scikit-learn", "numpy")
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    for suite in options.suites or [name for name in SUITES if name != "gpu"]:
        with quiet_lightning():
            for title, row in getattr(import_module(f"benchmarks.{SUITES[suite]}"), suite)(bench):
                bench.show(title, row)
                if options.json:  # After each row, so that a run cut short keeps its figures.
                    files.write_json(options.json, {"environment": machine, **bench.tables})


if __name__ == "__main__":
    main()
