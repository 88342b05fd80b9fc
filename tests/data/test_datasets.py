import gzip
import hashlib
import shutil
import struct
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler

import fedpoint as fp
from fedpoint.data import arrays, datasets

X, Y = np.random.default_rng(0).normal(5, 2, (20, 3)), np.arange(20) % 2


def raw(data, part="train"):
    return (getattr(data, part)[0] * data.std + data.mean).numpy()


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def read(tmp_path, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return fp.datasets.load(tmp_path / "data.npz")


@pytest.fixture
def remote(tmp_path):
    (tmp_path / "remote").mkdir()
    return tmp_path / "remote"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def url(remote, cache, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=remote)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def idx_files(remote):
    images = struct.pack(">4I", 0x803, 3, 2, 4) + bytes(range(24))
    labels = struct.pack(">2I", 0x801, 3) + bytes([9, 0, 3])
    paths = [remote / f"{name}.gz" for name in arrays.IDX_FILES]
    for path, content in zip(paths, [images, labels] * 2, strict=True):
        path.write_bytes(gzip.compress(content))
    return paths


@pytest.fixture
def cifar_folder(tmp_path):
    folder = tmp_path / "cifar" / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    for label, name in enumerate(arrays.CIFAR_FILES):
        (folder / name).write_bytes(bytes([label] + [10 + label] * 1024 + [20] * 1024 + [30] * 1024))
    return folder


@pytest.fixture
def cifar_archive(cifar_folder, remote, url, monkeypatch):
    archive = remote / shutil.make_archive(str(remote / "cifar"), "gztar", cifar_folder.parent)
    monkeypatch.setattr(datasets, "_CIFAR_URL", f"{url}/{archive.name}")
    monkeypatch.setattr(datasets, "_CIFAR_MD5", md5(archive))
    return archive


def test_digits_are_split_by_class_and_standardized():
    (x, y), (x_test, y_test), classes = fp.datasets.load("digits")
    assert (x.shape, x_test.shape) == ((1438, 1, 8, 8), (359, 1, 8, 8))
    assert (x.dtype, y.dtype, classes[9]) == (torch.float32, torch.int64, "9")
    assert set(y_test.bincount().tolist()) <= {35, 36, 37}
    assert (x.mean(), x.std()) == pytest.approx((0, 1), abs=1e-4)
    assert not torch.equal(x_test, fp.datasets.digits(seed=1).test[0])


def test_fashion_mnist_is_downloaded_unless_installed(idx_files, remote, url, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "_FASHION_URL", url)
    monkeypatch.setattr(datasets, "_FASHION_MD5", [md5(path) for path in idx_files])
    for installed, downloads in ((remote, 0), (tmp_path / "absent", 4)):
        monkeypatch.setattr(datasets, "_FASHION_INSTALLED", installed)
        data = fp.datasets.load("Fashion-MNIST")
        assert [data.classes[label] for label in data.test[1]] == ["Ankle boot", "T-shirt/top", "Dress"]
        np.testing.assert_allclose(raw(data), np.arange(24).reshape(3, 1, 2, 4), atol=1e-5)
        assert len(list(cache.rglob("*.gz"))) == downloads


def test_idx_files_unpacked_damaged_and_missing(idx_files, remote):
    content = gzip.decompress(idx_files[0].read_bytes())
    idx_files[0].write_bytes(content)
    assert fp.datasets.load(remote).classes == ["0", "3", "9"]
    for damaged in (content[:-1], content + b"0", b"<html>", gzip.compress(content)[:-9]):
        idx_files[0].write_bytes(damaged)
        with pytest.raises(fp.InputError, match=r"train-images-idx3-ubyte\.gz in .* is damaged"):
            fp.datasets.fashion_mnist(remote)
    idx_files[0].unlink()
    with pytest.raises(fp.InputError, match="lacks the file train-images"):
        fp.datasets.fashion_mnist(remote)


def test_cifar10_is_downloaded_once(cifar_archive, cifar_folder):
    downloaded = fp.datasets.load("cifar10")
    cifar_archive.unlink()
    for data in (downloaded, fp.datasets.cifar10(), fp.datasets.cifar10(cifar_folder)):
        assert data.train[1].tolist() == [0, 1, 2, 3, 4] and data.classes[data.test[1]] == "dog"
        np.testing.assert_allclose(raw(data, "test")[0, :, 31, 31], [15, 20, 30], rtol=1e-6)


def test_a_damaged_cached_file_is_replaced(cifar_archive, cache):
    fp.datasets.cifar10()
    (cached,) = cache.rglob("*.gz")
    cached.write_bytes(b"cut")
    fp.datasets.cifar10()
    assert cached.read_bytes() == cifar_archive.read_bytes()


def test_a_failed_download_leaves_nothing_in_the_cache(cifar_archive, cache):
    cifar_archive.write_bytes(b"something else")
    with pytest.raises(fp.InputError, match="has checksum"):
        fp.datasets.cifar10()
    cifar_archive.unlink()
    with pytest.raises(fp.InputError, match=r"Could not download .*404.*give its path"):
        fp.datasets.cifar10()
    assert list((cache / "fedpoint" / "cifar10").iterdir()) == []


def test_cut_and_pickled_cifar10_are_refused(cifar_folder, remote):
    (cifar_folder / "test_batch.bin").write_bytes(b"cut")
    with pytest.raises(fp.InputError, match=r"test_batch\.bin in .* is damaged"):
        fp.datasets.cifar10(cifar_folder)
    (remote / "data_batch_1").touch()
    with pytest.raises(fp.InputError, match="pickled version"):
        fp.datasets.cifar10(remote)


def test_columns_are_standardized_from_training_rows_only(tmp_path):
    x = np.c_[X, np.full(20, 0.1), 1e9 + X[:, 0]]
    data = read(tmp_path, X_train=x, y_train=Y, X_test=x[:4] + 100, y_test=Y[:4])
    np.testing.assert_allclose(data.test[0], StandardScaler().fit(x).transform(x[:4] + 100), rtol=1e-6)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([10, -1], ["-1", "10"]),
        ([2.0, 1.0], ["1", "2"]),
        (["b", "a"], ["a", "b"]),
        ([b"b", b"a"], ["a", "b"]),
    ],
)
def test_labels_are_numbered_in_sorted_order(tmp_path, labels, classes):
    data = read(tmp_path, x=Y, y=np.array(labels)[Y, None])
    assert data.classes == classes and data.test[1].bincount().tolist() == [2, 2]
    assert data.train[1].tolist() == (1 - raw(data)[:, 0].round()).tolist()


@pytest.mark.parametrize(
    ("shape", "dtype", "loaded"),
    [
        ((5, 6), "u1", (1, 5, 6)),
        ((5, 6, 3), "u1", (3, 5, 6)),
        ((3, 5, 4), "f4", (3, 5, 4)),
        ((5, 6), "f8", (5, 6)),
    ],
)
def test_images_come_channels_first(tmp_path, shape, dtype, loaded):
    x = np.random.default_rng(0).integers(255, size=(20, *shape)).astype(dtype)
    data = read(tmp_path, train_images=x, train_labels=Y, test_images=x, test_labels=Y)
    expected = np.moveaxis(x, 3, 1) if shape[-1] == 3 else x.reshape(20, *loaded)
    np.testing.assert_allclose(raw(data), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": X, "b": Y}, r"no array 'x', only \['a', 'b'\]"),
        ({"x": X, "y": Y, "x_test": X}, "no array 'y_test'"),
        ({"x": X, "y": Y.astype(object)}, "pickled"),
        ({"x": X.astype(str), "y": Y}, "rows of numbers"),
        ({"x": X, "y": Y[:5]}, r"20 rows but labels of shape \(5,\)"),
        ({"x": X, "y": np.eye(2)[Y]}, "one class per row"),
        ({"x": X, "y": Y / 2}, "label 0.5 in row 1"),
        ({"x": X, "y": 0 * Y}, "two classes"),
        ({"x": X[:2], "y": Y[:2]}, "hold one out"),
        ({"x": np.where(Y[:, None], np.nan, X), "y": Y}, "NaN or infinity in row 1"),
        ({"x": X, "y": Y, "x_test": X[:, :2], "y_test": Y}, r"test data .* rows of shape \(2,\)"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y.astype(str)}, "labels of type"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, content, message):
    with pytest.raises(fp.InputError, match=message):
        read(tmp_path, **content)


def test_an_oversized_array_is_refused_from_its_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 100)}
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(fp.InputError, match="100,000,000,000 values, and the limit is"):
        fp.datasets.npz(tmp_path / "huge.npz")


def test_unknown_names_and_files(tmp_path):
    with pytest.raises(fp.InputError, match="nor one of digits, fashion-mnist, cifar10"):
        fp.datasets.load("digit")
    (tmp_path / "text.npz").write_text("x,y")
    with pytest.raises(fp.InputError, match=r"text\.npz is damaged"):
        fp.datasets.load(tmp_path / "text.npz")


def test_the_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    splits = fp.datasets.digits()
    x, y = map(torch.cat, zip(splits.train, splits.test, strict=True))
    pixels = (x * splits.std + splits.mean).round().flatten(1)
    expected = np.column_stack(load_digits(return_X_y=True))
    assert sorted(np.column_stack([pixels, y]).tolist()) == sorted(expected.tolist())
