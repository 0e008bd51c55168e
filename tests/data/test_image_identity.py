"""An image keeps its ID, and its index and file name lead back to it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import robvib
from helpers.synthetic import make_synthetic_data
from robvib.data import Split
from robvib.data.identity import compute_image_ids, describe_images
from robvib.data.wordnet import describe_wordnet_ids


def write_images(root, class_names=("cat", "dog"), count=6):
    x, _ = make_synthetic_data(count * len(class_names), shape=(3, 8, 8))
    for index, image in enumerate(x):
        path = Path(root, class_names[index // count], f"{index:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(path)


def get_ids_by_file(source, count=None, **options):
    arrays = describe_images(robvib.load_dataset(source, **options).test[:count])
    return dict(zip(arrays["file_name"].tolist(), arrays["image_id"].tolist(), strict=True))


def build_model(class_count=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, class_count)).eval()


def test_file_keeps_its_id_when_the_data_set_and_the_preprocessing_change():
    write_images("photos/test")
    expected = get_ids_by_file(Path("photos").resolve())
    assert len(set(expected.values())) == 12 and "test/cat/00.png" in expected
    assert get_ids_by_file("photos", 5).items() < expected.items()
    assert get_ids_by_file("photos", preprocess="Res6Crop4") == expected
    Path("photos/test/cat/00.png").rename("photos/test/cat/renamed.png")
    Path("photos/test/ant").mkdir()
    Image.new("RGB", (8, 8)).save("photos/test/ant/new.png")
    shutil.copy("photos/test/cat/01.png", "photos/test/dog/copy.png")
    actual = get_ids_by_file("photos")
    assert actual["test/cat/renamed.png"] == expected.pop("test/cat/00.png")
    assert expected.items() < actual.items() and len(set(actual.values())) == 14


@pytest.mark.parametrize("seed", range(3))
def test_array_ids_survive_a_shuffle_and_stay_unique(seed):
    x, y = make_synthetic_data(20, seed=seed)
    x[[3, 7, 11]], y[[3, 7, 11]] = x[3], [0, 1, 0]
    order = np.random.RandomState(seed).permutation(20)
    ids = np.array(compute_image_ids(Split(x, y, np.arange(20))))
    shuffled = compute_image_ids(Split(np.float32(x[order] / 255), y[order], np.arange(20)))
    assert len(set(ids)) == 20
    assert set(zip(ids, y, strict=True)) == set(zip(shuffled, y[order], strict=True))
    assert (ids[order] == shuffled)[~np.isin(order, [3, 11])].all()


def test_label_table_names_files_relative_to_itself():
    write_images("set/images")
    rows = [f"{path.name},{path.parent.name}" for path in Path("set").rglob("*.png")]
    Path("set/labels.csv").write_text("\n".join(["file,label", *rows]))
    by_table = get_ids_by_file(Path("set/labels.csv").resolve())
    assert by_table == {f"images/{k}": v for k, v in get_ids_by_file("set/images").items()}


def test_image_folder_in_a_subset_and_a_loader_gives_files_and_class_names():
    write_images("photos")
    subset = Subset(ImageFolder(Path("photos").resolve(), ToTensor()), [11, 0, 7, 2, 9])
    loader = DataLoader(subset, 2, sampler=SubsetRandomSampler([4, 1, 2]))
    robvib.bench(build_model(), loader, attacks="none")
    table = robvib.read_images().sort_values("index")
    assert table[["index", "file", "label"]].to_numpy().tolist() == [
        [1, "cat/00.png", "cat"],
        [2, "dog/07.png", "dog"],
        [4, "dog/09.png", "dog"],
    ]
    expected = get_ids_by_file("photos")
    assert table.image_id.tolist() == [expected[file].decode() for file in table.file]


def test_changed_labels_get_no_class_names():
    write_images("photos")
    data = ImageFolder("photos", ToTensor(), target_transform=lambda label: 1 - label)
    robvib.bench(build_model(), data, attacks="none")
    assert robvib.read_images().set_index("file").label["cat/00.png"] == 1


def test_imagenet_classes_are_named_also_outside_the_data():
    pytest.importorskip("timm")
    assert describe_wordnet_ids(["n01440764", "n99999999"]) == ["tench (n01440764)", "n99999999"]
    write_images("photos", ("n01440764", "n03028079"), 2)
    model = build_model(1000)
    model[1].bias.data[1] = 100
    robvib.bench(model, "photos", attacks="none")
    table = robvib.read_images()
    assert set(table.label) == {"tench (n01440764)", "church (n03028079)"}
    assert set(table.predicted) == {"goldfish"}


@pytest.mark.usefixtures("require_full_data")
def test_named_data_sets_show_names_but_keep_numbered_labels():
    data = robvib.load_dataset("fashion_mnist")
    assert data.labels == [*range(10)] and data.display_names[9] == "Ankle boot"
