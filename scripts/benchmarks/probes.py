"""The probes' accuracy on real features, still and moving."""

import warnings
from typing import Any

import torch
from lightning import LightningModule, Trainer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from benchmarks import public_sets
from benchmarks.measuring import Bench, Rows
from benchmarks.public_sets import Sample
from perceptron_torch import Probe, ProbeCallback

_BATCH_ROWS = 128


class _Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 64), nn.ReLU()),
        )
        self.head = nn.Linear(64, 10)

    def training_step(self, batch: Any) -> Tensor:
        return nn.functional.cross_entropy(self.head(self.encoder(batch[0])), batch[1])

    validation_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def probes(bench: Bench) -> Rows:
    warnings.simplefilter("ignore")
    for name, sample in public_sets.embeddings(bench.data):
        torch.manual_seed(0)
        x, y, x_test, y_test = map(torch.from_numpy, vars(sample).values())
        probe, restored = (Probe(x.shape[1], int(y.max()) + 1) for _ in range(2))
        for _ in range(8):
            for part in torch.randperm(len(x)).split(_BATCH_ROWS):
                probe.update(x[part], y[part])
        restored.load_state_dict(probe.state_dict())
        accuracy = (restored.predict(x_test) == y_test).float().mean()
        yield "a probe after 8 epochs, reloaded", {"set": name, "accuracy": f"{accuracy:.4f}"}
    if bench.fashion:
        sample = Sample.of(public_sets.raw(bench.fashion).split(0))
        yield from (("the callback on a learning encoder", _moving(sample, n)) for n in (1, 3))


def _moving(sample: Sample, epochs: int) -> dict[str, Any]:
    x, x_test = (torch.from_numpy(pixels) / 255 for pixels in (sample.x, sample.x_test))
    y, y_test = (torch.from_numpy(labels).long() for labels in (sample.y, sample.y_test))

    def trained(*callbacks: Any) -> tuple[_Classifier, Trainer]:
        torch.manual_seed(0)
        dataset = torch.utils.data.TensorDataset
        train = torch.utils.data.DataLoader(dataset(x, y), _BATCH_ROWS, shuffle=True)
        test = torch.utils.data.DataLoader(dataset(x_test, y_test), 1000)
        model = _Classifier()
        quiet: dict[str, Any] = {
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
        }
        trainer = Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            callbacks=list(callbacks),
            enable_model_summary=False,
            **quiet,
        )
        trainer.fit(model, train, test)
        return model.eval().requires_grad_(False), trainer

    (model, trainer), (alone, _) = trained(ProbeCallback("encoder", 10)), trained()
    features = torch.cat([model.encoder(part) for part in x.split(5000)])
    refitted = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300)).fit(features, y)
    pairs = zip(model.state_dict().values(), alone.state_dict().values(), strict=True)
    return {
        "epochs": epochs,
        "the callback": f"{trainer.callback_metrics['probe/encoder/val_accuracy']:.4f}",
        "refitted logistic regression": f"{refitted.score(model.encoder(x_test), y_test):.4f}",
        "same bits without the callback": all(torch.equal(*pair) for pair in pairs),
    }
