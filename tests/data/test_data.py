"""Arrays, image directories and named data sets load correctly, or give a message."""

import gzip
import hashlib
import io
import pickle
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from PIL import Image

import robvib
from helpers.servers import serve_files
from helpers.synthetic import build_linear_model, get_flags, get_value, make_synthetic_data
from robvib import RobvibError
from robvib.data import Split

X, Y = make_synthetic_data(24, shape=(3, 6, 8))
CHANNELS_LAST = X.transpose(0, 2, 3, 1)


def load_from_npz(x, y, save=np.savez, **arrays):
    save("data.npz", x_test=x, y_test=y, **arrays)
    return robvib.load_dataset("data.npz")


@pytest.mark.parametrize(
    "x, y",
    [
        (X / 255, Y),
        ((X / 255).astype("float32"), Y.astype("uint8")),
        (X.astype("float32"), Y.astype("float")),
        (np.asfortranarray(X.astype(">i4")), Y[:, None]),
        (CHANNELS_LAST, np.eye(4)[Y]),
        (
            np.concatenate([CHANNELS_LAST, np.full((24, 6, 8, 1), 255, "uint8")], 3),
            np.eye(4, dtype=bool)[Y],
        ),
        (X, np.array(["ant", "bee", "cat ", "dög"])[Y]),
        (X, np.array([b"a", b"b", b"c", b"d"])[Y]),
        (X, Y.astype(str)),
    ],
)
def test_npz_layouts_and_dtypes_give_the_same_data(x, y):
    test = load_from_npz(x, y, np.savez_compressed).test
    assert torch.equal(test.x, torch.from_numpy(X) / 255) and test.y.tolist() == Y.tolist()
    assert test.fingerprint == load_from_npz(X, Y).test.fingerprint


def test_gray_images_need_no_channel_axis():
    layouts = [X[:, 0], X[:, :1], CHANNELS_LAST[..., :1]]
    assert len({load_from_npz(x, Y).test.fingerprint for x in layouts}) == 1


@pytest.mark.parametrize(
    "x, y, cause",
    [
        ((X / 255 - 0.5) / 0.25, Y, "normalised.*--mean"),
        (X / 100, Y, "white level"),
        (X.astype("uint16") * 257, Y, "white level"),
        ((X > 128).astype("uint8"), Y, "integers 0 and 1"),
        (np.where(X.max() == X, np.nan, X / 255), Y, "NaN"),
        (X.reshape(24, -1), Y, "expected images"),
        (X[:, :, :, :3], Y, "which axis"),
        (X[:0], Y[:0], "shape"),
        (X, Y[:5], "24 images but 5 labels"),
        (X, Y - 1, "whole numbers from 0"),
        (X, Y + 0.5, "whole numbers from 0"),
        (X, 0 * Y, "only one class"),
        (X, Y * 1000, "limit is 1,000"),
        (X, np.full((24, 4), 0.25), "not one-hot"),
        (X, Y.astype(object), "never unpickles"),
        (np.zeros((24, 1, 2, 2000), "uint8"), Y, "limit is 1024"),
    ],
)
def test_invalid_arrays_are_refused_with_the_cause(x, y, cause):
    with pytest.raises(RobvibError, match=cause):
        load_from_npz(x, y)


def test_missing_keys_and_truncated_files_are_refused():
    with pytest.raises(RobvibError, match="lacks y_train"):
        load_from_npz(X, Y, x_train=X)
    Path("data.npz").write_bytes(Path("data.npz").read_bytes()[:-300])
    with pytest.raises(RobvibError, match="not a complete"):
        robvib.load_dataset("data.npz")


@pytest.mark.parametrize("duplicate_count, is_flagged", [(0, False), (1, False), (20, True)])
def test_a_test_set_that_repeats_training_images_gets_no_rank(duplicate_count, is_flagged):
    (x_train, y_train), (x_test, y_test) = (
        make_synthetic_data(400, seed=1),
        make_synthetic_data(100),
    )
    x_test[:duplicate_count], y_test[:duplicate_count] = (
        x_train[:duplicate_count],
        y_train[:duplicate_count],
    )
    np.savez("d.npz", x_train=x_train, y_train=y_train, x_test=x_test / 255, y_test=y_test)
    results = robvib.bench("baseline", "d.npz", attacks="audit", eps=0.5, epochs=1, arch="mlp")
    assert ("test_in_training" in get_flags(results, "clean")) == is_flagged
    assert pd.read_csv("results/d_leaderboard.csv").Rank.isna().all() == is_flagged


def test_two_sorted_sources_joined_are_shuffled_too():
    labels = np.tile(np.repeat(np.arange(4), 50), 2)
    assert len(set(Split.of(np.zeros((400, 1, 1, 1)), labels)[:40].y.tolist())) == 4


def test_a_source_sorted_by_class_is_shuffled_and_keeps_its_indices():
    order = Y.argsort(kind="stable")
    test = load_from_npz(X[order], Y[order]).test
    assert len(set(test[:8].y.tolist())) > 2
    assert np.array_equal(test.pixels, X[order][test.ids])


def write_directory(
    root, images=CHANNELS_LAST, save=lambda image, path: image.save(f"{path}.png"), split="test"
):
    for index, (pixels, label) in enumerate(zip(images, Y, strict=True)):
        directory = Path(root, split, ["ant", "bee", "cat", "dog"][label])
        directory.mkdir(parents=True, exist_ok=True)
        save(Image.fromarray(pixels), directory / f"{index:02}")
    return Path(root)


def save_rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(f"{path}.png", exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        lambda image, path: image.save(f"{path}.PNG"),
        lambda image, path: image.save(f"{path}.bmp"),
        lambda image, path: image.convert("RGBA").save(f"{path}.png"),
        save_rotated,
    ],
)
def test_image_formats_and_extra_files_give_the_same_data(save):
    root_with_extras = write_directory("messy", save=save, split="Test")
    for extra_file in (
        ".DS_Store",
        "ant/._00.png",
        "ant/Thumbs.db",
        ".ipynb_checkpoints/a.png",
        "a.txt",
    ):
        (root_with_extras / "Test" / extra_file).parent.mkdir(exist_ok=True)
        (root_with_extras / "Test" / extra_file).write_text("not an image")
    dataset, order = robvib.load_dataset(root_with_extras), Y.argsort(kind="stable")
    assert dataset.classes == 4
    assert dataset.test.fingerprint == load_from_npz(X[order], Y[order]).test.fingerprint


def test_gray_images_in_rgb_and_16_bit_files_keep_one_channel():
    def save(image, path):
        image_16_bit = Image.fromarray(np.asarray(image).astype("uint16") * 257)
        [image, image.convert("RGB"), image_16_bit][int(path.name) % 3].save(f"{path}.png")

    directories = write_directory("clean", X[:, 0]), write_directory("mixed", X[:, 0], save)
    assert len({robvib.load_dataset(directory).test.fingerprint for directory in directories}) == 1


def test_mixed_sizes_require_a_shape_and_a_corrupt_image_is_named():
    root = write_directory("data")
    Image.new("RGB", (20, 20)).save(root / "test/dog/large.png")
    with pytest.raises(RobvibError, match=r"large.png is 20 x 20.*--image-shape 3x6x8"):
        robvib.load_dataset(root)
    assert robvib.load_dataset(root, "3x6x8").test.x.shape == (25, 3, 6, 8)
    (root / "test/dog/large.png").write_bytes(b"half a file")
    with pytest.raises(RobvibError, match=r"cannot read the image.*large.png"):
        robvib.bench(build_linear_model(), root, image_shape="3x6x8", attacks="none")


def test_numbered_class_directories_keep_their_indices():
    for label in range(12):
        Path(f"data/test/{label}").mkdir(parents=True)
        Image.new("L", (4, 4), label + 2).save(f"data/test/{label}/a.png")
    test = robvib.load_dataset("data").test
    assert torch.equal(test.pixels[:, 0, 0, 0] - 2, test.y)


def test_evaluation_memory_does_not_grow_with_the_test_set():
    shape, peaks = (3, 32, 32), []
    for count in (2000, 2000, 20_000):
        x, y = make_synthetic_data(2000, shape=shape, seed=len(peaks))
        np.savez("data.npz", x_test=np.resize(x, (count, *shape)), y_test=np.resize(y, count))
        tracemalloc.start()
        results = robvib.bench(
            build_linear_model(shape=shape),
            "data.npz",
            attacks="fgsm",
            eps=0.01,
            out=f"out{len(peaks)}",
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert get_value(results, "fgsm") == 100
    # The larger set's pixels alone take 61 MB.
    assert peaks[2] < peaks[1] + 10e6


def test_mnist5k_is_split_fairly_and_held_out_images_are_not_trained_on():
    data = robvib.load_dataset("mnist5k")
    assert (len(data.train), len(data.holdout), len(data.test)) == (3600, 400, 1000)
    assert data.test.y.bincount().min() > 75 and data.test.x.max() == 1
    images = torch.cat([split.pixels for split in (data.train, data.holdout, data.test)])
    assert len(images.unique(dim=0)) == 5000


def compute_md5(content):
    return hashlib.md5(content).hexdigest()


def test_a_truncated_download_gives_instructions_and_a_retry_completes(monkeypatch):
    images = gzip.compress(np.array([2051, 24, 6, 8], ">i4").tobytes() + X[:, 0].tobytes())
    labels = gzip.compress(np.array([2049, 24], ">i4").tobytes() + Y.astype("uint8").tobytes())
    mnist = torchvision.datasets.MNIST
    files = {name: images if "images" in name else labels for name, _ in mnist.resources}
    monkeypatch.setattr(
        mnist, "resources", [(name, compute_md5(body)) for name, body in files.items()]
    )
    with serve_files(files, truncated={"t10k-images-idx3-ubyte.gz"}) as url:
        monkeypatch.setattr(mnist, "mirrors", [url])
        with pytest.raises(RobvibError, match=r"put train-images.*MNIST/raw"):
            robvib.load_dataset("mnist")
    with serve_files(files) as url:
        monkeypatch.setattr(mnist, "mirrors", [url])
        assert len(robvib.load_dataset("mnist").test) == 24
    Path("data/MNIST/raw/t10k-images-idx3-ubyte").write_bytes(gzip.decompress(images)[:99])
    assert np.array_equal(robvib.load_dataset("mnist").test.pixels, X[:, :1])


def test_cifar100_downloads_in_its_official_layout(monkeypatch):
    x, y = make_synthetic_data(30, shape=(3, 32, 32))
    batch = pickle.dumps({"data": x.reshape(30, -1), "fine_labels": (y * 33).tolist()})
    members = {"train": batch, "test": batch, "meta": pickle.dumps({"fine_label_names": ["a"]})}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, body in members.items():
            info = tarfile.TarInfo(f"cifar-100-python/{name}")
            info.size = len(body)
            tar.addfile(info, io.BytesIO(body))
    cifar = torchvision.datasets.CIFAR100
    monkeypatch.setattr(cifar, "tgz_md5", compute_md5(archive.getvalue()))
    monkeypatch.setattr(cifar, "train_list", [["train", compute_md5(batch)]])
    monkeypatch.setattr(cifar, "test_list", [["test", compute_md5(batch)]])
    monkeypatch.setitem(cifar.meta, "md5", compute_md5(members["meta"]))
    with serve_files({cifar.filename: archive.getvalue()}) as url:
        monkeypatch.setattr(cifar, "url", url + cifar.filename)
        data = robvib.load_dataset("cifar100")
    assert data.classes == 100 and np.array_equal(data.test.pixels, x) and len(data.train) == 27


@pytest.mark.parametrize("name, pool", [("mnist", 6e4), ("fashion_mnist", 6e4), ("cifar10", 5e4)])
def test_full_datasets_have_the_expected_split_sizes(name, pool, require_full_data):
    data = robvib.load_dataset(name)
    assert (len(data.train), len(data.holdout), len(data.test)) == (pool - 5000, 5000, 10_000)
