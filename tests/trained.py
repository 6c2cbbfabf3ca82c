"""A quickly trained model, for the tests of what is read and written around it."""

import csv
import io
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from perceptron_torch import Perceptron, load
from perceptron_torch.data.dataset import load_dataset
from perceptron_torch.data.readers import delimited, lines
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.saved.model import Model


def fit(content, source="train.csv", **settings):
    """The nearest-mean model, as saved in the file "model", and its dataset."""
    if content is not None:
        Path(source).write_bytes(content.encode())
    dataset = load_dataset(DataSettings(source=source, **settings))
    x, y = dataset.train.x, dataset.train.y
    if dataset.preprocessing.is_multi_label:
        units = [Perceptron.from_class_means(x, column).state_dict() for column in y.T]
        layer = Perceptron(x.shape[1], len(units))
        layer.load_state_dict({key: torch.cat([unit[key] for unit in units]) for key in units[0]})
    else:
        layer = Perceptron.from_class_means(x, y)
    Model(layer, dataset.preprocessing, temperature=1.0).save("model")
    return load("model"), dataset


@contextmanager
def small_blocks(characters):
    """Makes a small file take as many batches as a large one."""
    with (
        mock.patch.object(lines, "BLOCK_CHARACTERS", characters),
        mock.patch.multiple(delimited, SAMPLE_CHARACTERS=400, CHARACTERS_A_COLUMN=0),
    ):
        yield


def predict_text(cli, content, options="", status=0):
    """The command's predictions, or its error."""
    Path("later.csv").write_bytes(content.encode())
    printed = cli(f"predict --model model --data later.csv {options}", status)
    return printed if status else [row[0] for row in csv.reader(io.StringIO(printed))][1:]
