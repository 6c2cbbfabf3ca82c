"""A comparison as CSV, JSON, pictures and one self-contained HTML page."""

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader
from matplotlib.axes import Axes

from perceptron_torch.output import files
from perceptron_torch.report import pictures, run_files, style, summaries
from perceptron_torch.report.comparison import Comparison


def save(comparison: Comparison, folder: str | Path) -> None:
    """Writes results.csv, results.json, pictures/ and report.html: `save(compare(), "out")`."""
    folder = Path(folder)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    files.write_records(folder / "results.csv", comparison.rows)
    keys = "rows", "runs", "common_accuracy", "method", "summary", "environment"
    files.write_json(folder / "results.json", {key: getattr(comparison, key) for key in keys})

    sections: dict[str, list[tuple[str, str]]] = {}

    def show(section: str, caption: str, stem: str, ax: Axes) -> None:
        files.write(folder / "pictures" / f"{stem}.png", image := style.png(ax))
        sections.setdefault(section, []).append((caption, base64.b64encode(image).decode()))

    histories = {name: fit.history for name, (fit, _) in comparison.examples.items()}
    if any("validation_accuracy" in epoch for history in histories.values() for epoch in history):
        for by in "epoch", "seconds":
            curves = pictures.learning_curves(histories, by)
            show("Learning curves", f"by {by}", f"learning_by_{by}", curves)
    # Files are numbered, since a contender's name is users' text.
    for number, (name, (fit, quality)) in enumerate(comparison.examples.items(), 1):
        for kind, ax in run_files.drawings(fit.model, quality, comparison.dataset):
            show(kind.replace("_", " ").capitalize(), name, f"{kind}_{number}", ax)

    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    template, tables = templates.get_template("page.html"), summaries.comparison_tables(comparison)
    page = template.render(comparison=comparison, tables=tables, sections=sections)
    files.write(folder / "report.html", page)
