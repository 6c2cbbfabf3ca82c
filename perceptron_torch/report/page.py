"""A comparison as CSV, JSON, pictures and one self-contained HTML page."""

import base64
from functools import partial
from pathlib import Path

from jinja2 import Environment, PackageLoader

from perceptron_torch.output import files
from perceptron_torch.report import gallery, pictures, style, summaries
from perceptron_torch.report.comparison import Comparison


def save(comparison: Comparison, folder: str | Path) -> None:
    folder = Path(folder)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    files.write_records(folder / "results.csv", comparison.rows)
    keys = "rows", "runs", "common_accuracy", "method", "summary", "environment"
    files.write_json(folder / "results.json", {key: getattr(comparison, key) for key in keys})

    # Files are numbered, since a contender's name is users' text.
    sections: dict[str, list[tuple[str, str, object]]] = {}
    if comparison.examples and len(comparison.dataset.validation):
        histories = {name: fit.history for name, (fit, _) in comparison.examples.items()}
        sections["learning_curves"] = [
            (f"by {by}", f"learning_by_{by}", partial(pictures.learning_curves, histories, by))
            for by in ("epoch", "seconds")
        ]
    for number, (name, (fit, quality)) in enumerate(comparison.examples.items(), 1):
        for kind, draw in gallery.drawings_for(fit, quality, comparison.dataset).items():
            sections.setdefault(kind, []).append((name, f"{kind}_{number}", draw))

    shown: dict[str, list[tuple[str, str]]] = {}
    for kind, drawings in sections.items():
        for caption, stem, drawing in drawings:
            image = style.png(drawing)  # type: ignore[arg-type]
            files.write(folder / "pictures" / f"{stem}.png", image)
            shown.setdefault(kind.replace("_", " ").capitalize(), []).append(
                (caption, base64.b64encode(image).decode())
            )

    template = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template(
        "page.html"
    )
    tables = summaries.comparison_tables(comparison)
    files.write(
        folder / "report.html",
        template.render(comparison=comparison, tables=tables, sections=shown),
    )
