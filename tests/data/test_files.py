import gzip
import json
import os
import pickle

import numpy as np
import pytest

from fedsemi.core.errors import InputError
from fedsemi.data.limits import MAX_FILE_BYTES

X, Y = np.random.default_rng(0).normal(size=(60, 4)), np.arange(60) % 3


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"features": X, "labels": np.eye(3)[Y]},
        {"X": X, "Y": Y[:, None].astype(float)},
        {"data": X, "target": np.array(list("abc"))[Y]},
        {"x_train": X[:50], "y_train": Y[:50], "x_test": X[50:], "y_test": Y[50:]},
    ],
)
def test_npz_in_its_usual_forms(tmp_path, load, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    split = load("a.npz", clients=4)
    assert np.array_equal(split.features, X.astype(np.float32)) and np.array_equal(split.labels, Y)
    assert (split.test.tolist() == list(range(50, 60))) == ("x_test" in arrays)


def test_a_client_vector_is_used_unless_another_partition_is_asked_for(tmp_path, load):
    np.savez(tmp_path / "a.npz", x=X, y=Y, clients=np.array(["u", "v"]).repeat(30))
    split = load("a.npz")
    assert split.natural and split.clients[0].max() < 30 <= split.clients[1].min()
    dealt = load("a.npz", partition="iid", clients=5)
    assert len(dealt.clients) == 5 and "ignored" in dealt.notes[0].text


@pytest.mark.parametrize("kind", [np.uint8, np.float64])
def test_pixels_of_either_range_agree(tmp_path, load, kind):
    pixels = np.random.default_rng(0).integers(256, size=(60, 8, 8))
    np.savez(tmp_path / "a.npz", x=pixels.astype(kind), y=Y)
    np.savez(tmp_path / "b.npz", x=pixels / 255, y=Y)
    assert np.allclose(load("a.npz", clients=2).features, load("b.npz", clients=2).features)
    assert load("a.npz", clients=2, scale="none").features.max() == 255


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"a": X, "b": Y}, "holds a, b. Call the features x"),
        ({"x": X, "y": Y[:59]}, r"\(60, 4\) and labels of shape \(59,\)"),
        ({"x": np.where(np.arange(60)[:, None] == 7, np.nan, X), "y": Y}, "row 7"),
        ({"x": X, "y": X}, "not one-hot"),
        ({"x": X, "y": Y, "clients": Y[:5]}, "for each row"),
        ({"x": X, "y": Y, "x_test": X[:, :2], "y_test": Y}, "Make them alike"),
    ],
)
def test_bad_arrays_are_named(tmp_path, load, arrays, words):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=f"a.npz.*{words}"):
        load("a.npz")


def test_no_data_file_runs_code(tmp_path, load, cifar_archive):
    trap = Trap(tmp_path / "ran")
    np.savez(tmp_path / "objects.npz", x=np.array([trap]), y=Y)
    (tmp_path / "cifar.tar.gz").write_bytes(cifar_archive(data_batch_2=pickle.dumps(trap)))
    for name in ("data.pkl", "pickle.npz", "pickle.parquet", "pickle.json"):
        (tmp_path / name).write_bytes(pickle.dumps(trap))
    for path in list(tmp_path.iterdir()):
        with pytest.raises(InputError, match=path.name):
            load(path.name)
    assert not trap.path.exists()


def test_cifar_keeps_its_planes_and_test_batch(tmp_path, load, cifar_archive):
    (tmp_path / "cifar-10-python.tar.gz").write_bytes(cifar_archive())
    split = load("cifar-10-python.tar.gz", clients=4)
    assert split.features.shape == (110, 3, 32, 32) and split.test.tolist() == list(range(100, 110))
    assert np.allclose(split.features[:, 1].mean((1, 2)), split.labels * 20 / 255)


def test_idx_folders_packed_or_not(tmp_path, load, idx_files):
    for name, content in idx_files.items():
        packed = "labels" in name
        (tmp_path / (name if packed else name[:-3])).write_bytes(content if packed else gzip.decompress(content))
    split = load(".", clients=4)
    assert split.features.shape == (80, 1, 4, 5) and split.test.tolist() == list(range(60, 80))
    assert np.allclose(split.features[:, 0, 0, 0] * 255, np.arange(80))

    images = tmp_path / "t10k-images-idx3-ubyte"
    images.write_bytes(images.read_bytes()[:-1])
    with pytest.raises(InputError, match="t10k-images-idx3-ubyte is not a whole IDX file"):
        load(".")
    images.write_bytes(bytes([0, 0, 8, 3]) + b"\xff" * 12)
    with pytest.raises(InputError, match="the limit is"):
        load(".")
    images.unlink()
    with pytest.raises(InputError, match="lacks the test images"):
        load(".")


def test_a_file_past_the_limit_is_refused_unread(tmp_path, load):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 8 GiB"):
        load("huge.csv")


def write_shard(path, users, /, **changes):
    path.parent.mkdir(parents=True, exist_ok=True)
    shard = {
        "users": list(users),
        "num_samples": [len(x) for x, _ in users.values()],
        "user_data": {name: {"x": x, "y": y} for name, (x, y) in users.items()},
    }
    path.write_text(json.dumps(shard | changes))


def test_leaf_joins_a_user_across_shards(tmp_path, load):
    def rows(start, stop):
        return X[start:stop].tolist(), Y[start:stop].tolist()

    write_shard(tmp_path / "leaf/train/0.json", {"a": rows(0, 20), "b": rows(20, 21), "none": ([], [])})
    write_shard(tmp_path / "leaf/train/1.json", {"a": rows(21, 50)})
    write_shard(tmp_path / "leaf/test/0.json", {"c": rows(50, 60)})
    split = load("leaf")
    assert split.natural and len(split.clients) == 2 and split.clients[1].tolist() == [20]
    assert np.array_equal(split.features, X.astype(np.float32)) and split.test.tolist() == list(range(50, 60))


def test_leaf_text_becomes_tokens(tmp_path, load):
    write_shard(tmp_path / "play.json", {"a": (["to be", "or no"] * 10, [" ", "t"] * 10)})
    split = load("play.json")
    assert split.features.dtype == np.int64 and bytes(split.features[1].tolist()) == b"or no"
    assert split.classes == (" ", "t")


@pytest.mark.parametrize(
    ("x", "changes", "words"),
    [
        ([[1], [2]], {"num_samples": [3]}, "user 'a' has 2 x and 2 y, and num_samples says 3"),
        ([[1], [2]], {"users": ["a", "b"]}, "lacks 'b'"),
        ([[1], [2, 3]], {}, "user 'a': the features differ in shape"),
        (["1.jpg", "2.jpg"], {}, "module:function"),
    ],
)
def test_bad_leaf_is_named(tmp_path, load, x, changes, words):
    write_shard(tmp_path / "s.json", {"a": (x, [0, 1])}, **changes)
    with pytest.raises(InputError, match=f"s.json.*{words}"):
        load("s.json")
