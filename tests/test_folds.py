import numpy as np
import pytest
import torch
from birds import birds

from perceptron_torch.data.dataset import Source
from perceptron_torch.data.settings import DataSettings


def test_folds_are_stratified_and_refit_the_preprocessing(tmp_path):
    frame = birds()
    frame.loc[0, "species"] = "Vagrant"  # A class of one row.
    frame.to_csv(tmp_path / "birds.csv", index=False)
    source = Source(DataSettings(source=str(tmp_path / "birds.csv")))
    folds = list(source.folds(5, seed=1))
    assert sorted(torch.cat([fold.test.source_rows for fold in folds]).tolist()) == [*range(90)]
    counts = np.array([fold.test.y.bincount(minlength=4) for fold in folds])
    assert np.ptp(counts, axis=0).max() == 1
    for fold in folds:
        parts = [split.source_rows for split in fold.splits.values()]
        assert len(fold.validation) and sorted(torch.cat(parts).tolist()) == [*range(90)]
        mean = frame.mass[fold.train.source_rows.numpy()].mean()
        assert fold.preprocessing.scaling.center[4] == pytest.approx(mean)
    assert next(source.folds(5, seed=1)).train.checksum() == folds[0].train.checksum()


def test_a_truth_table_is_whole_in_every_fold():
    folds = Source(DataSettings(source="xor")).folds(5, seed=0)
    assert [(len(fold.train), len(fold.test)) for fold in folds] == [(4, 4)] * 5


@pytest.mark.parametrize(
    ("k", "test_source", "message"),
    [(1, None, "from 2"), (151, None, "150 rows"), (3, "iris", "unset data.test_source")],
)
def test_impossible_folds_are_refused(k, test_source, message):
    with pytest.raises(ValueError, match=message):
        Source(DataSettings(source="iris", test_source=test_source)).folds(k, seed=0)
