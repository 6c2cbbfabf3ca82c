"""A run of format version 2 resumes only if its rows and their description are as they were."""

import zlib

import numpy as np
import pandas as pd
import pytest

from perceptron_torch.data.dataset import load_dataset
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.earlier_formats.rows import EarlierSource

ROW = np.arange(60)
FRAME = pd.DataFrame(
    {
        "wild": np.where(ROW == 7, 1 << 20, ROW % 5),
        "rare": (ROW % 10 == 0) * 4,
        "share": [f"{row % 4 * 25}%" for row in ROW],
        "amount": ["1.5-", "2", "3-"] * 20,
        "y": ["a", "b", "a,b", "b"] * 15,
    }
)


def test_a_table_is_prepared_as_it_was(tmp_path):
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    dataset = load_dataset(DataSettings(source=str(tmp_path / "rows.csv")), source=EarlierSource)
    assert zlib.crc32(repr(dataset.preprocessing.describe()).encode()) == 1770751620
    seen = FRAME.iloc[dataset.train.source_rows.numpy(), :2]
    assert dataset.train.source_rows[:8].tolist() == [0, 1, 2, 3, 4, 5, 6, 7]
    expected = ((seen - seen.mean()) / seen.std(ddof=0)).to_numpy()
    assert dataset.train.x[:, :2].numpy() == pytest.approx(expected, rel=1e-6)
