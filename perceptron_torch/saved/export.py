"""A model as an ONNX graph, with its scaling inside."""

import copy
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from perceptron_torch.output import files
from perceptron_torch.saved.model import Model


class _Graph(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.layer = model, copy.deepcopy(model.layer).cpu().float()
        scaling = model.preprocessing.scaling
        self.center, self.scale, self.fill = (nn.Buffer(t.float()) for t in vars(scaling).values())

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        filled = torch.where(features.isnan(), self.fill, features)
        scores = self.layer.scores((filled - self.center) / self.scale)
        shares = [] if self.model.temperature is None else [self.model.probabilities(scores)]
        return scores, self.model.decide(scores).long(), *shares


def export_onnx(model: Model, path: str | Path) -> None:
    """Input `features` is what `model.encode` returns.

    The outputs are `scores`, `class_index` (or `labels`) and, if the model has them,
    `probabilities`. The file is written only if onnxruntime gives the model's own values.
    """
    try:
        import onnxruntime
        from onnxscript.optimizer import fold_constants, remove_unused_nodes
    except ImportError as error:
        raise ValueError(f'export needs the onnx extra: pip install ".[onnx]" ({error})') from None
    graph, random = _Graph(model).eval(), torch.Generator().manual_seed(0)
    sample = graph.center + graph.scale * torch.randn(8, len(graph.fill), generator=random)
    sample[0, 0] = torch.nan
    names = ["scores", "labels" if model.preprocessing.is_multi_label else "class_index"]
    names += [] if model.temperature is None else ["probabilities"]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It asks for torchvision.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        program = torch.onnx.export(
            graph,
            (sample[:3],),
            input_names=["features"],
            output_names=names,
            dynamic_shapes=({0: "rows"},),
            optimize=False,  # The optimiser treats a center below 1e-8 as zero.
            verbose=False,
        )
    assert program is not None
    fold_constants(program.model)  # Otherwise onnxruntime tries, and warns that it cannot.
    remove_unused_nodes(program.model)
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # Stack traces, with this computer's paths.
    for key, value in ("classes", model.classes), ("features", model.preprocessing.feature_names):
        proto.metadata_props.add(key=key, value=json.dumps(value))

    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    scores, _, *shares = session.run(names, {"features": sample.numpy()})
    expected = graph(sample)[0].detach().numpy()
    agrees = np.abs(scores - expected).max() <= 1e-4 * np.abs(expected).max()
    if model.temperature is not None:
        own = model.probabilities(torch.from_numpy(scores))
        agrees &= np.abs(shares[0] - own.numpy()).max() <= 1e-4
    if not agrees:
        raise ValueError("onnxruntime's results differ from the model's, so nothing was written")
    files.write(Path(path), content)
