"""Reading a user's loaders outside Lightning's loop, to measure their rows or to judge by them."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels.mixing import Ranks
from perceptron_torch.learning.judge import sample_of
from perceptron_torch.training.evaluating import EvaluatingModule


def read(module: EvaluatingModule, loader: Any, limit: float) -> Iterator[Batch]:
    """A loader's batches, without a trace on the run's random numbers."""
    with torch.random.fork_rng(devices=[]):
        try:
            for batch in islice(loader, None if math.isinf(limit) else int(limit)):
                batch = module.on_before_batch_transfer(batch, 0)
                batch = module.transfer_batch_to_device(batch, module.device, 0)
                yield module.checked(module.on_after_batch_transfer(batch, 0))
        finally:
            if getattr(loader, "persistent_workers", False):
                iter(loader)  # Rewinds the one iterator that such a loader shares with Lightning.


def can_be_read_again(loader: Any) -> bool:
    if isinstance(loader, DataLoader):
        return not isinstance(loader.dataset, IterableDataset)
    return hasattr(loader, "__len__") and not isinstance(loader, Iterator | IterableDataset)


def validation_sample(module: EvaluatingModule, ranks: Ranks) -> Batch | None:
    """Some rows from all over the first validation loader."""
    trainer = module.trainer
    if not (trainer.enable_validation and trainer.num_val_batches):
        return None
    loader = CombinedLoader(trainer.val_dataloaders, "sequential").flattened[0]
    if not can_be_read_again(loader):
        return None
    return sample_of(read(module, loader, trainer.num_val_batches[0]), ranks)
