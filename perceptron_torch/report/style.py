"""What the pictures share: colours, users' text, and figures that need no display."""

import io
import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps, font_manager
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.text import Text

from perceptron_torch.output import text

# The palette of Okabe and Ito, then two of Paul Tol's: all told apart with colour blindness.
_PALETTE = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #000000 #999933 #882255 #332288".split()  # noqa: SIM905
FOR, AGAINST = "#B2182B", "#2166AC"
MARKERS = "os^Dv<>PX*"
_WIDE_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans CJK SC",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
)


def colours(count: int) -> list[tuple[float, ...]]:
    if count <= len(_PALETTE):
        return [to_rgb(colour) for colour in _PALETTE[:count]]
    return [to_rgb(colormaps["viridis"](index / (count - 1))) for index in range(count)]


def label(value: Any, longest: int = 24) -> str:
    """Users' text for a plot: short, and never read as mathematics."""
    return text.printable(value, longest).replace("$", r"\$")


@cache
def fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in _WIDE_FONTS if name in installed)]


def first_weight(source: Any) -> np.ndarray:
    """The weight (units, features) itself, or the first one of a layer or a fitted estimator."""
    source = getattr(source, "layer_", source)
    weight = next(source.parameters()) if isinstance(source, torch.nn.Module) else source
    return torch.as_tensor(weight).detach().cpu().float().numpy()


class _NotebookFigure(Figure):
    """A notebook shows only pyplot's figures, unless an object offers an image of its own."""

    def _repr_png_(self) -> bytes:
        return png(self)


class _NotebookAxes(Axes):
    def _repr_png_(self) -> bytes:
        return png(self)


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (6.4, 4.4)) -> Axes:
    return ax or _NotebookFigure(size, layout="constrained").add_subplot(axes_class=_NotebookAxes)


def finished(ax: Axes) -> Axes:
    """With all its text in fonts that also have Chinese, Japanese and Korean."""
    for item in ax.findobj(Text):
        item.set_fontfamily(fonts())
    return ax


def png(picture: Any, dpi: int = 120) -> bytes:
    """Of a Figure, or of the figure of an Axes."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # No installed font has it.
        picture.figure.savefig(content := io.BytesIO(), format="png", dpi=dpi)
    return content.getvalue()
