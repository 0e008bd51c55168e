"""The models of `ablation.py`. The small ones train on `mnist5k`, through robvib's cache."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
lazy import timm

import robvib

# Small photographs keep 1,000-class models affordable.
PHOTOGRAPH_SIDE, PHOTOGRAPH_COUNT = 64, 12


class Case(NamedTuple):
    """A model, images that it classifies correctly, and the audit's Linf budget."""

    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    eps: float


def build_convolutional_net() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


class PlainTraining(robvib.LossDefense):
    name = "ablation_plain"

    def build(self):
        return build_convolutional_net()

    def loss(self, net, batch):
        return F.cross_entropy(net(batch.x), batch.y)


class AdversarialTraining(robvib.PGDAT):
    def build(self):
        return build_convolutional_net()


class AdversarialPerceptron(robvib.PGDAT):
    def build(self):
        layers = nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10)
        return nn.Sequential(nn.Flatten(), *layers)


class Apply(nn.Module):
    def __init__(self, function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@cache
def train_net(defense_class, **settings) -> nn.Module:
    defense = defense_class(lr=0.003, **settings)
    with TemporaryDirectory() as directory:
        (path,) = robvib.train(defense, "mnist5k", out=directory, device="cpu")
        return defense_class.load(path).module.eval().requires_grad_(False)


def build_neighbor_head(net: nn.Module) -> nn.Module:
    """Classify by the five nearest training images, so that scores are flat around most images."""
    train = robvib.load_dataset("mnist5k").train[:300]
    bank, labels = F.normalize(net[:-1](train.x)), F.one_hot(train.y).float()

    def vote(features):
        similarities, indices = (F.normalize(features) @ bank.T).topk(5)
        return (similarities[..., None] * labels[indices]).sum(1)

    return nn.Sequential(net[:-1], Apply(vote))


def select_digits(model: nn.Module, count: int, eps: float) -> Case:
    test = robvib.load_dataset("mnist5k").test[:count]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        is_correct = model.eval()(test.x).argmax(1) == test.y
    return Case(model, test.x[is_correct], test.y[is_correct], eps)


def select_photographs(name: str, directory: Path, eps: float, **options) -> Case:
    """The labels are the model's own predictions."""
    net = timm.create_model(name, pretrained=True, **options).eval().requires_grad_(False)
    mean, std = (torch.tensor(net.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    model = nn.Sequential(Apply(lambda x: (x - mean.to(x)) / std.to(x)), net)
    x = (
        robvib.load_dataset(directory, image_shape=f"3x{PHOTOGRAPH_SIDE}x{PHOTOGRAPH_SIDE}")
        .test[:PHOTOGRAPH_COUNT]
        .x
    )
    return Case(model, x, model(x).argmax(1), eps)


def build_cases(photograph_directory: Path) -> dict[str, Case]:
    plain = train_net(PlainTraining, epochs=10)
    robust = train_net(AdversarialTraining, epochs=40, steps=7, step_size=0.08)
    perceptron = train_net(AdversarialPerceptron, epochs=20, steps=7, eps=0.1)
    quantize, add_noise = (
        Apply(lambda x: (8 * x).round() / 8),
        Apply(lambda x: x + 0.05 * torch.randn_like(x)),
    )
    return {
        "plain CNN": select_digits(plain, 200, 0.08),
        "PGD-trained CNN": select_digits(robust, 200, 0.3),
        "PGD-trained MLP": select_digits(perceptron, 1000, 0.12),
        "quantized input": select_digits(nn.Sequential(quantize, plain), 40, 0.08),
        "nearest neighbors": select_digits(build_neighbor_head(plain), 40, 0.08),
        "input noise": select_digits(nn.Sequential(add_noise, plain), 20, 0.08),
        "ResNet-18": select_photographs("resnet18.a1_in1k", photograph_directory, 0.1 / 255),
        "ViT-tiny": select_photographs(
            "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
            photograph_directory,
            0.1 / 255,
            img_size=PHOTOGRAPH_SIDE,
        ),
    }
