"""A small problem, its loader and a quiet Trainer."""

import copy

from lightning import Trainer
from problems import Problem
from torch.utils.data import DataLoader, TensorDataset

from perceptron_torch import Perceptron, PerceptronModule, SigmoidPerceptron

KINDS = [Perceptron, SigmoidPerceptron]
X, Y, _, _ = Problem(rows=200).data()


def loader(x=X, y=Y, *more, batch_size=32, **options):
    return DataLoader(TensorDataset(x, y, *more), batch_size, **options)


def trainer(epochs, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "devices": 1, "enable_checkpointing": False}
    return Trainer(max_epochs=epochs, **quiet | defaults | options)


def trained(layer, batches, epochs=3, **settings):
    module = PerceptronModule(copy.deepcopy(layer), **settings)
    trainer(epochs).fit(module, batches)
    return module
