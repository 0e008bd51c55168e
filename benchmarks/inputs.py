"""Generates inputs of any size for `scale.py`: no download, and no data that robvib is tuned on.

Each `write_` function writes to the working directory and returns command-line arguments.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import robvib
from robvib.records.model_results import read_records
from robvib.training.augment import augment_batch


def generate_digits(count: int, split_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Shifted, tinted digits on a noisy background, 3 x 36 x 36, no two alike."""
    source = getattr(robvib.load_dataset("mnist5k"), split_name)
    indices = torch.randint(len(source), (count,))
    chunks = []
    for chunk_indices in indices.split(1000):
        x = augment_batch(nn.functional.pad(source[chunk_indices.numpy()].x, [4] * 4), "shift")
        tinted = x * (0.5 + 0.4 * torch.rand(len(x), 3, 1, 1))
        chunks.append((255 * (tinted + 0.1 * torch.rand_like(tinted))).byte())
    return torch.cat(chunks).numpy(), source.y[indices].numpy()


def build_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 5, 2), nn.BatchNorm2d(16), nn.GELU(), nn.Conv2d(16, 32, 3, 2)),
        *(nn.GELU(), nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    ).eval()


@cache
def train_model() -> nn.Module:
    model, (x, y) = build_model().train(), map(torch.from_numpy, generate_digits(4000, "train"))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for indices in torch.randint(len(x), (300, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[indices] / 255), y[indices]).backward()
        optimizer.step()
    return model.eval()


def write_models(count: int) -> str:
    """Write `count` sets of weights that differ slightly."""
    for index in range(count):
        weights = train_model().state_dict()
        save_file(weights | {"6.bias": weights["6.bias"] + index / 100}, f"{index}.safetensors")
    factories = ",".join([f"{__file__}:build_model"] * count)
    return f"--defense {factories} " + " ".join(f"--weights {n}.safetensors" for n in range(count))


def write_npz(test_count: int, train_count: int = 0) -> str:
    arrays = dict(zip(("x_test", "y_test"), generate_digits(test_count, "test"), strict=True))
    if train_count:
        arrays["x_train"], arrays["y_train"] = generate_digits(train_count, "train")
    np.savez("digits.npz", **arrays)
    return "--dataset digits.npz"


def write_images(test_count: int) -> str:
    for index, (image, label) in enumerate(zip(*generate_digits(test_count, "test"), strict=True)):
        Path(f"digits/test/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(f"digits/test/{label}/{index}.png")
    return "--dataset digits"


def write_records(row_count: int) -> str:
    """Write the results of `row_count` models, each with 13 records on 10,000 images."""
    write_npz(100)
    options = {"attacks": "fgsm,audit", "eps": np.arange(1, 7) / 100, "out": "one"}
    robvib.bench(train_model(), "digits.npz", **options)
    originals, generator = read_records([Path("one")]), np.random.default_rng(0)
    for index in range(row_count):
        order = generator.integers(100, size=10_000)
        for record in originals:
            outcomes = record.arrays.keys() & {"correct", "distance"}
            replace(
                record,
                model=replace(record.model, defense=f"net{index}", label=f"net{index}"),
                data=replace(record.data, n=len(order)),
                arrays=record.arrays | {name: record.arrays[name][order] for name in outcomes},
            ).save(Path("results"))
    return "results"


def write_quoted_csv(row_count: int) -> str:
    lines = [f"Method {index},digits,worst,0.06,{index % 100}" for index in range(row_count)]
    Path("theirs.csv").write_text("\n".join(["method,dataset,attack,eps,value", *lines]))
    return "--quote theirs.csv"
