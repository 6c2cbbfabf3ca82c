import gzip
import struct

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from sklearn.datasets import dump_svmlight_file
from trained import small_blocks

from perceptron_torch.data.dataset import load_dataset
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.learning.orders import Orders
from perceptron_torch.training.batches import rows_of

X = np.random.default_rng(0).integers(0, 255, (60, 12)).astype(np.float32)
Y = np.arange(60) % 3


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(source, **settings):
    return load_dataset(DataSettings(source=str(source), **settings))


def write_idx(path, array, shape=None):
    shape = shape or array.shape
    content = (
        struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + array.astype("u1").tobytes()
    )
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def test_every_array_format_gives_the_same_rows():
    np.savez("a.npz", features=X, labels=Y)
    np.save("x.npy", X)
    np.save("y.npy", Y)
    np.save("xy.npy", np.column_stack([X, Y]).astype(np.float32))
    save_file({"embeddings": X.astype(np.float16), "y": Y, "ids": np.arange(60)}, "a.safetensors")
    expected = read("a.npz").train
    torch.testing.assert_close(expected.x.std(0, correction=0), torch.ones(12))
    mapped = read("x.npy", label="y.npy", memory_map=True)
    assert mapped.train.pending is not None
    for dataset in read("x.npy", label="y.npy"), read("xy.npy"), read("a.safetensors"), mapped:
        assert torch.equal(dataset.train.take(slice(None)), expected.x)
        assert torch.equal(dataset.train.y, expected.y)


def test_an_idx_folder_has_its_own_test_set(tmp_path):
    for name, part in ("train", slice(45)), ("t10k", slice(45, 60)):
        write_idx(tmp_path / f"{name}-images-idx3-ubyte.gz", X[part].reshape(-1, 3, 4))
        write_idx(tmp_path / f"{name}-labels-idx1-ubyte", Y[part])
    dataset = read(tmp_path)
    assert dataset.test.y.tolist() == Y[45:].tolist() and dataset.preprocessing.image_shape == [
        3,
        4,
    ]
    write_idx(tmp_path / "train-images-idx3-ubyte.gz", X, (2**31, 2**10, 2**10))
    with pytest.raises(ValueError, match="more than a file of its size"):
        read(tmp_path)


def test_svmlight_stays_sparse_and_a_test_file_may_differ_in_width(tmp_path):
    (tmp_path / "train").write_text("# made up\n" + "+1 1:2 3:-4 # first\r\n-1 2:1\r\n\r\n" * 5)
    (tmp_path / "test").write_text("1 2:3\n-1 1:1 9:1\n")
    dataset = read("train", test_source="test", standardize=False)
    assert dataset.preprocessing.classes.values == ["-1", "+1"] and dataset.train.x.is_sparse_csr
    assert dataset.test.x.to_dense().tolist() == [[0, 3, 0], [1, 0, 0]]


@pytest.mark.parametrize("name", ["rows.svm", "rows.csv"])
def test_a_file_of_many_blocks_gives_the_rows_of_one_block(name):
    dump_svmlight_file(X, Y, "rows.svm")
    np.savetxt("rows.csv", np.column_stack([X, Y]), "%d", ",")
    whole = read(name, test_source=name)
    with small_blocks(300):
        pieced = read(name, test_source=name)
    for part, split in whole.splits.items():
        assert torch.equal(pieced.splits[part].x.to_dense(), split.x.to_dense())
        assert torch.equal(pieced.splits[part].y, split.y)


def test_a_bad_svmlight_line_is_named_in_a_later_block(tmp_path):
    (tmp_path / "rows").write_text("1 1:1\n-1 2:1\n" * 100 + "1 2:x\n" + "1 1:1\n" * 9)
    with small_blocks(300), pytest.raises(ValueError, match="line 201:"):
        read("rows")


def test_a_matrix_is_standardised_alike_whether_it_is_dense_or_sparse():
    x = X * np.greater(X, [0, 100, *[240] * 10])
    np.savez("a.npz", x=x, y=Y)
    dump_svmlight_file(x, Y, "a.svm")
    dense, sparse = read("a.npz").train.x, read("a.svm").train.x
    torch.testing.assert_close(sparse.to_dense(), dense)
    assert len(sparse.values()) == 2 * len(dense) + dense[:, 2:].count_nonzero()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 2000000000:1", "line 3.*limit"),
        ("1 99999999999999:1", "line 3.*limit"),
        ("1 100000000:1", "only 4 stored values"),
        ("1 2:x", "line 3"),
        ("1 2:nan", "row 2 contains NaN"),
    ],
)
def test_bad_svmlight_lines_are_named(tmp_path, line, message):
    (tmp_path / "rows").write_text(f"1 1:1\n-1 2:1\n{line}\n1 1:2\n")
    with pytest.raises(ValueError, match=message):
        read("rows")


def test_bad_arrays_are_named(tmp_path):
    np.savez("nan.npz", x=np.where(np.arange(60)[:, None] == 17, np.nan, X), y=Y)
    np.savez("objects.npz", x=X.astype(object), y=Y)
    np.save("plain.npy", np.random.default_rng(0).random((60, 4)))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "plain.npy").read_bytes()[:300])
    for name, message in {
        "nan.npz": "row 17 contains NaN",
        "objects.npz": "not a readable",
        "plain.npy": "looks continuous.*file of labels",
        "cut.npy": "not a complete",
    }.items():
        with pytest.raises(ValueError, match=message):
            read(name)


def test_rows_on_disk_are_each_visited_once_with_a_sorted_files_classes_mixed():
    np.save("x.npy", np.arange(20_000, dtype=np.float32)[:, None].repeat(2, 1))
    np.save("y.npy", np.arange(20_000) // 2000)
    split = read("x.npy", label="y.npy", memory_map=True, standardize=False).train
    on_disk = rows_of(split, 10, torch.device("cpu"), Orders(seed=0))
    visits = on_disk.shuffled(np.arange(len(split)), epoch=0)
    batches = [batch for part in visits.split(200) for batch in on_disk.read(part)]
    visited = torch.cat([batch.x[:, 0] for batch in batches]).long()
    assert torch.equal(visited.sort().values, split.source_rows)
    assert all(len(batch.targets.unique()) == 10 for batch in batches)


@pytest.mark.parametrize("names", [("x", "y"), ("X_train", "y_train"), ("train_x", "train_labels")])
def test_an_archive_may_hold_its_test_set(names):
    test_names = [
        name.replace("train", "test") if "train" in name else f"{name}_test" for name in names
    ]
    np.savez(
        "a.npz", **dict(zip([*names, *test_names], [X[:45], Y[:45], X[45:], Y[45:]], strict=True))
    )
    for label in None, names[1]:
        dataset = read("a.npz", label=label, standardize=False)
        assert len(dataset.train) + len(dataset.validation) == 45
        assert dataset.test.x.tolist() == X[45:].tolist()
        assert dataset.test.y.tolist() == Y[45:].tolist()
