"""Someone else's LightningModule, for the probes to watch."""

import torch
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Host(LightningModule):
    def __init__(self):
        super().__init__()
        convolution = nn.Conv2d(6, 16, 1), nn.ReLU(inplace=True)
        self.body = nn.Sequential(*convolution, nn.Flatten(), nn.Linear(64, 16))
        self.head, self.unused = nn.Linear(16, 8), nn.Identity()

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.head(self.body(batch[0])), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.body(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def host_batches(seed=0, rows=400):
    means = 2.5 * torch.randn(8, 6, 1, 1, generator=torch.Generator().manual_seed(9))
    random = torch.Generator().manual_seed(seed)
    y = torch.randint(8, (rows,), generator=random)
    return DataLoader(TensorDataset(torch.randn(rows, 6, 2, 2, generator=random) + means[y], y), 50)
