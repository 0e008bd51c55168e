"""Small models and data whose exact results are known."""

import warnings
from functools import cache

import numpy as np
import torch
from torch import nn

import robvib
from robvib.data.arrays import to_split
from robvib.models.evaluated import EvaluatedModel

SHAPE = (1, 8, 8)


def make_synthetic_data(count=200, classes=4, shape=SHAPE, noise=0.1, seed=0):
    """Noisy copies of a fixed pattern for each class, as uint8."""
    patterns = np.random.RandomState(classes).uniform(0.35, 0.65, (classes, *shape))
    random = np.random.RandomState(seed)
    y = random.permutation(np.arange(count) % classes)
    x = patterns[y] + noise * random.randn(count, *shape)
    return (x.clip(0, 1) * 255).round().astype(np.uint8), y


def save_synthetic_data(path, train=400, test=60, **options):
    (x_train, y_train), (x_test, y_test) = (
        make_synthetic_data(train, seed=1, **options),
        make_synthetic_data(test, **options),
    )
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return path


def make_synthetic_tensors(count=200, **options):
    x, y = make_synthetic_data(count, **options)
    return torch.from_numpy(x) / 255, torch.from_numpy(y)


def build_linear_model(classes=4, shape=SHAPE):
    """The nearest-pattern rule for `make_synthetic_data`."""
    patterns = np.random.RandomState(classes).uniform(0.35, 0.65, (classes, *shape))
    weight = torch.tensor(patterns, dtype=torch.float32).flatten(1)
    layer = nn.utils.skip_init(nn.Linear, weight.shape[1], classes)
    centered = weight - 0.5
    bias = -0.5 * centered.sum(1) - centered.square().sum(1) / 2
    layer.load_state_dict({"weight": 10 * centered, "bias": 10 * bias})
    return nn.Sequential(nn.Flatten(), layer).eval()


def compute_boundary_distance(model, x, y, norm):
    """Each image's distance to the linear model's decision boundary, ignoring the [0, 1] box."""
    with torch.no_grad():
        logits, weight = model(x), model[1].weight
        gradient_norms = (weight[y, None] - weight).norm(1 if norm == "Linf" else 2, dim=2)
        distances = (logits.gather(1, y[:, None]) - logits) / gradient_norms
    return distances.scatter(1, y[:, None], torch.inf).amin(1)


class Wrapped(nn.Module):
    def __init__(self, model, before=None, after=None):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        outputs = self.model(self.before(x) if self.before else x)
        return self.after(outputs) if self.after else outputs


def build_stochastic_model(model=None, level=0.15):
    return Wrapped(model or build_linear_model(), before=lambda x: x + level * torch.randn_like(x))


def build_evaluated_model(model, x, y):
    return EvaluatedModel(model.eval(), to_split(x, y)[0], torch.device("cpu"))


@cache
def load_digits():
    return robvib.load_dataset("mnist5k")


@cache
def get_digit_net():
    """A small, ordinarily trained net on real digits."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        net = nn.Sequential(
            *(nn.Conv2d(1, 8, 5, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2)),
            *(nn.ReLU(), nn.Flatten(), nn.Linear(200, 10)),
        )
        optimizer, x, y = (
            torch.optim.Adam(net.parameters(), 0.01),
            load_digits().train.x,
            load_digits().train.y,
        )
        for indices in torch.randint(len(x), (200, 64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[indices]), y[indices]).backward()
            optimizer.step()
    return net.eval()


def get_value(results, attack, metric="accuracy", **filters):
    rows = results[(results.attack == attack) & (results.metric == metric)]
    for column, expected in filters.items():
        rows = rows[rows[column] == expected]
    (metric_value,) = rows.value
    return metric_value


def get_flags(results, attack):
    return set(";".join(results[results.attack == attack]["flags"]).split(";")) - {""}


def trace_to_torchscript(model, x, frozen=False):
    """PyTorch 2.16 still runs TorchScript, but has made the functions that build it private."""
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit._trace.trace(model, x, check_trace=False)
        return torch.jit._freeze.freeze(traced) if frozen else traced
