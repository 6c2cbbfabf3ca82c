"""The pictures and tables that the train command adds to a run's folder."""

from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from perceptron_torch.learning.replay import most_visits
from perceptron_torch.output import files, text
from perceptron_torch.report import gallery, pictures, regions, style, weights
from perceptron_torch.tracing import Trace
from perceptron_torch.training.recorded_run import RecordedRun
from perceptron_torch.training.settings import RunSettings

_MOST_VISITS_PRINTED, _MOST_COLUMNS_PRINTED = 40, 20


def save(run: RecordedRun, settings: RunSettings) -> list[str]:
    """Returns what there is to tell the user."""
    history, quality = run.trained.history, run.quality.get("test") or run.quality["train"]
    drawings = gallery.drawings_for(run.trained, quality, run.dataset)
    if run.trained.lr is not None:
        for by in "epoch", "seconds":
            drawings[f"learning_by_{by}"] = partial(pictures.learning_curves, {"": history}, by)
    for name, draw in drawings.items():
        files.write(run.folder / f"{name}.png", style.png(draw))
    if weights.has_named_weights(run.trained.model):
        files.write_csv(
            run.folder / "weights.csv", weights.csv_lines(run.trained.model, run.dataset.train)
        )
    return [*(_trace(run) if settings.trace else []), *(_animate(run) if settings.animate else [])]


def _trace(run: RecordedRun) -> list[str]:
    layer = run.trained.model.layer
    limit = most_visits(layer.in_features, layer.out_features)
    visits, file_rows = Trace(islice(run.visits(), limit)), run.dataset.train.source_rows.tolist()
    lines = [visit.columns() | {"row": file_rows[visit.row]} for visit in visits]
    files.write_records(run.folder / "updates.csv", lines)
    total = len(run.dataset.train) * len(run.trained.history)
    notes = [f"updates.csv has {'the first ' * (total > limit)}{len(lines):,} visit(s)"]
    if lines and len(lines[0]) <= _MOST_COLUMNS_PRINTED:
        body = (
            [f"{value:.6g}" for value in line.values()] for line in lines[:_MOST_VISITS_PRINTED]
        )
        notes.append(text.table([list(lines[0]), *body]))
    return notes


def _animate(run: RecordedRun) -> list[str]:
    about, train = run.dataset.preprocessing, run.dataset.train
    is_simple = about.features == 2 and len(about.classes.values) == 2 and train.pending is None
    if run.job.settings.kind != "perceptron" or not is_simple:
        return ["No animation: it needs the perceptron rule, two features and two classes"]
    updates = list(islice(run.visits(only_updates=True, as_raw=True), regions.MOST_FRAMES))
    if not updates:
        return ["No animation: the rule made no update"]
    with TemporaryDirectory() as folder:
        path = Path(folder, "updates.gif")
        looks = about.classes.values, about.feature_names, about.scaling
        regions.animate_updates(path, train.x.to_dense(), train.y, updates, *looks)
        files.write(run.folder / path.name, path.read_bytes())
    return []
