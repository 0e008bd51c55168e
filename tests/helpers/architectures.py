"""Small nets made of torch.nn's layers, and a reference attack on them."""

import torch
from torch import nn

SHAPE, WIDTH = (3, 8, 8), 8


class Apply(nn.Module):
    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(self.layer, x)


def apply_to_tokens(function, layer):
    """Runs a sequence layer on a feature map's pixels."""
    return Apply(lambda m, x: function(m, x.flatten(2).mT).mT.reshape(x.shape), layer)


def apply_to_volume(layer):
    return Apply(lambda m, x: m(x[:, None]).squeeze(1), layer)


def build_recurrent(layer_type):
    return apply_to_tokens(lambda m, x: m(x)[0], layer_type(WIDTH, WIDTH, batch_first=True))


# Each maps WIDTH channels to WIDTH channels.
BLOCKS = {
    "Conv1d": lambda: Apply(lambda m, x: m(x.flatten(2)).view_as(x), nn.Conv1d(WIDTH, WIDTH, 1)),
    "Conv2d": lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding="same", padding_mode="reflect", groups=2),
    "Conv3d": lambda: apply_to_volume(nn.Conv3d(1, 1, 3, padding=1)),
    "ConvTranspose2d": lambda: nn.ConvTranspose2d(WIDTH, WIDTH, 3, padding=1),
    "MaxPool2d": lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.MaxPool2d(2)),
    "RNN": lambda: build_recurrent(nn.RNN),
    "GRU": lambda: build_recurrent(nn.GRU),
    "LSTM": lambda: build_recurrent(nn.LSTM),
    "MultiheadAttention": lambda: apply_to_tokens(
        lambda m, x: m(x, x, x, need_weights=False)[0],
        nn.MultiheadAttention(WIDTH, 2, batch_first=True),
    ),
    "TransformerEncoderLayer": lambda: apply_to_tokens(
        nn.Module.__call__, nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
    ),
    "BatchNorm2d": lambda: nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1), nn.BatchNorm2d(WIDTH)),
    "BatchNorm3d": lambda: apply_to_volume(nn.BatchNorm3d(1)),
    "GroupNorm": lambda: nn.GroupNorm(2, WIDTH),
    "InstanceNorm2d": lambda: nn.InstanceNorm2d(WIDTH),
    "LayerNorm": lambda: apply_to_tokens(nn.Module.__call__, nn.LayerNorm(WIDTH)),
    "RMSNorm": lambda: apply_to_tokens(nn.Module.__call__, nn.RMSNorm(WIDTH)),
    "LocalResponseNorm": lambda: nn.LocalResponseNorm(2),
}


def build_model(block_names, seed):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        blocks = [Apply(lambda m, x: x + m(x), BLOCKS[name]()) for name in block_names]
        stem = nn.Conv2d(SHAPE[0], WIDTH, 4, 4), nn.ReLU()
        return nn.Sequential(*stem, *blocks, nn.Flatten(), nn.Linear(4 * WIDTH, 3)).eval()


def compute_pgd_accuracy(model, x, y, eps):
    x_adv = x.clone()
    for _ in range(5):
        loss = nn.functional.cross_entropy(model(x_adv.requires_grad_()), y)
        step = eps / 2 * torch.autograd.grad(loss, x_adv)[0].sign()
        x_adv = (x_adv.detach() + step).clamp(x - eps, x + eps).clamp(0, 1)
    return 100 * (model(x_adv).argmax(1) == y).double().mean().item()
