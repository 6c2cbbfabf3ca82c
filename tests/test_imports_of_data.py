import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported_by(path):
    """Imports inside functions and for type checkers count too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_the_modules_that_read_data_form_no_circle():
    graph = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): set(imported_by(path))
        for folder in ("data", "saved", "output")
        for path in ROOT.glob(f"perceptron_torch/{folder}/**/*.py")
    }
    order = list(TopologicalSorter(graph).static_order())  # A circle raises an error that names it.
    assert order.index("perceptron_torch.data.raw") < order.index("perceptron_torch.data.dataset")
