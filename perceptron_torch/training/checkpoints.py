"""What a module's checkpoint says of its layer, and whether the file is whole."""

import zipfile
from pathlib import Path
from typing import Any

from perceptron_torch.earlier_formats.states import described_layer
from perceptron_torch.layers import KINDS, Layer, describe
from perceptron_torch.learning.states import under

CHECKPOINT_VERSION = 3


def require_undamaged(path: Path) -> None:
    """A checkpoint is a zip file with a checksum for each tensor, which torch does not look at."""
    try:
        with zipfile.ZipFile(path) as archive:
            is_whole = archive.testzip() is None
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError, ValueError, EOFError):
        is_whole = False
    if not is_whole:
        raise ValueError(f"{path} is damaged, or not a checkpoint")


def require_readable(version: int, name: str | Path) -> None:
    if version > CHECKPOINT_VERSION:
        raise ValueError(f"{name} is from a newer release; upgrade perceptron_torch")


def require_layer(checkpoint: dict[str, Any], layer: Layer) -> None:
    own = describe(layer)
    if (described := described_layer(checkpoint, own)) != own:
        raise ValueError(f"the checkpoint holds the layer {described}, but the module has {own}")


def layer_in(checkpoint: dict[str, Any]) -> Layer:
    """A new layer with the checkpoint's weights."""
    arguments = dict(described_layer(checkpoint, None))
    layer = KINDS[arguments.pop("kind")](**arguments, device="meta")
    state = under("layer", checkpoint["state_dict"])
    layer.load_state_dict({name: value.clone() for name, value in state.items()}, assign=True)
    return layer
