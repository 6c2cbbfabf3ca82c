"""The probes' accuracy on real features: still, moving, and at each block of a language model."""

import time
import warnings
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from benchmarks import public_sets
from benchmarks.measuring import Bench, Rows, Seconds, times
from benchmarks.public_sets import Sample
from perceptron_torch import Probe, ProbeCallback, probe_layers
from perceptron_torch.inputs.loaded import main_output

_BATCH_ROWS = 128
_LANGUAGE_MODEL = "distilbert/distilgpt2"
Sentences = list[tuple[list[str], list[int]]]  # Words and their labels, -100 where there is none.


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
    if bench.data and (bench.data / "larger_than.csv").exists() and find_spec("transformers"):
        for name, (train, test, grid) in _studies(bench.data).items():
            yield "each block of distilgpt2", {"set": name, **_study(train, test, grid)}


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


def _studies(folder: Path) -> dict[str, tuple[Sentences, Sentences, list[float]]]:
    """Training and test sentences, and the values of C to try."""
    import pandas as pd

    table = pd.read_csv(folder / "larger_than.csv").sample(frac=1, random_state=0)
    statements = [
        (words, [-100] * (len(words) - 1) + [label])
        for words, label in zip(table.statement.str.split(), table.label, strict=True)
    ]
    parts = [pd.read_csv(folder / f"ewt-{p}.csv", keep_default_na=False) for p in ("train", "test")]
    tags = pd.Index(sorted({*parts[0].tag, *parts[1].tag}))
    train, test = (
        [(list(rows.word), list(tags.get_indexer(rows.tag))) for _, rows in p.groupby("sentence")]
        for p in parts
    )
    return {
        "larger than, 500 rows": (statements[:500], statements[1320:], [0.01, 0.1, 1, 10, 100]),
        "larger than, 1,320 rows": (statements[:1320], statements[1320:], [0.01, 0.1, 1, 10, 100]),
        "tags": (train, test, [0.001, 0.003, 0.01, 0.03, 0.1]),
    }


def _token_batches(sentences: Sentences, tokenizer: Any) -> list[dict[str, Tensor]]:
    """A word's label goes to its last token."""
    batches, by_length = [], sorted(sentences, key=lambda sentence: len(sentence[0]))
    for start in range(0, len(by_length), 16):
        words, labels = zip(*by_length[start : start + 16], strict=True)
        tokens = tokenizer(list(words), is_split_into_words=True, padding=True, return_tensors="pt")
        targets = torch.full_like(tokens.input_ids, -100)
        for line, of_words in enumerate(labels):
            last = {word: at for at, word in enumerate(tokens.word_ids(line)) if word is not None}
            targets[line, list(last.values())] = torch.tensor(of_words)[list(last)]
        batches.append({**tokens, "labels": targets})
    return batches


def _study(train: Sentences, test: Sentences, grid: list[float]) -> dict[str, Any]:
    """The peer's C is the best on the test rows, which favours it."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(_LANGUAGE_MODEL, add_prefix_space=True)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModel.from_pretrained(_LANGUAGE_MODEL)
    train_batches, test_batches = (_token_batches(part, tokenizer) for part in (train, test))
    labels = [batch["labels"] for batch in train_batches + test_batches]
    states: dict[str, list[Tensor]] = defaultdict(list)
    pass_ends: list[float] = []

    def keep(layer: str, module: nn.Module, inputs: Any, output: Any) -> None:
        states[layer].append(main_output(output)[labels[len(pass_ends)] >= 0])

    for index, block in enumerate(model.h):
        block.register_forward_hook(partial(keep, f"h.{index}"))
    model.register_forward_hook(lambda *_: pass_ends.append(time.perf_counter()))
    found = probe_layers(model, "h.*", train_batches, test_batches, progress=False)
    ours, theirs, tuned = time.perf_counter() - pass_ends[-1], 0.0, []

    y = torch.cat([targets[targets >= 0] for targets in labels]).numpy()
    is_train = np.arange(len(y)) < sum(int((b["labels"] >= 0).sum()) for b in train_batches)
    for layer in found:
        x, tried = torch.cat(states[layer]).numpy(), []
        for c in grid:
            peer = make_pipeline(StandardScaler(), LogisticRegression(C=c, max_iter=1000))
            began = time.perf_counter()
            peer.fit(x[is_train], y[is_train])
            seconds = time.perf_counter() - began
            tried.append((peer.score(x[~is_train], y[~is_train]), seconds))
        accuracy, seconds = max(tried)
        tuned.append(accuracy)
        theirs += seconds
    return {
        "probe_layers": " ".join(f"{accuracy:.3f}" for accuracy in found.values()),
        "tuned logistic regression": " ".join(f"{accuracy:.3f}" for accuracy in tuned),
        "forward passes": len(pass_ends) / len(labels),
        "fitting and scoring": Seconds.of([ours]),
        "one logistic fit a layer": Seconds.of([theirs]),
        "speed-up": times(theirs, ours),
    }
