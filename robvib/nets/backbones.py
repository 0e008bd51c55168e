"""Backbones: networks that map images (N, C, H, W) of any size to features (N, width)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

Shape = tuple[int, ...]
Widths = tuple[int, ...]
POOL = 0


def _apply_he_init(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    """He et al. (2015). With PyTorch's smaller default, regression onto a reference stalls."""
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def apply_default_init(module: nn.Module) -> nn.Module:
    """Restore PyTorch's default initialization, with which adversarial training masks less."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.reset_parameters()
    return module


def build_dense_layers(*widths: int) -> list[nn.Module]:
    """Return a linear layer and a ReLU for each consecutive pair of `widths`."""
    layers = [_apply_he_init(nn.Linear(*pair)) for pair in pairwise(widths)]
    return [each for layer in layers for each in (layer, nn.ReLU(inplace=True))]


def _build_convnet(
    shape: Shape, convs: Widths, hidden: Widths, batch_norm: bool = False, max_side: int = 8
) -> nn.Sequential:
    """3 x 3 convolutions and max pools (`POOL`), average pooling to `max_side`, dense layers."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    for filters in convs:
        if filters != POOL:
            conv = _apply_he_init(nn.Conv2d(channels, filters, 3, padding=1, bias=not batch_norm))
            layers += [conv, *[nn.BatchNorm2d(filters)] * batch_norm, nn.ReLU(inplace=True)]
            channels = filters
        elif min(height, width) > 1:
            # Pooling before the ReLU is the same function on a quarter of the values.
            layers.insert(-1, nn.MaxPool2d(2))
            height, width = height // 2, width // 2
    if max(height, width) > max_side:
        height, width = min(height, max_side), min(width, max_side)
        layers.append(nn.AdaptiveAvgPool2d((height, width)))
    dense_layers = build_dense_layers(channels * height * width, *hidden)
    return nn.Sequential(*layers, nn.Flatten(), *dense_layers)


def _create_vgg_factory(late_stage_depth: int) -> Callable[[Shape], nn.Module]:
    stages = [(64, 2), (128, 2), *((width, late_stage_depth) for width in (256, 512, 512))]
    convs = tuple(layer for width, count in stages for layer in (*[width] * count, POOL))
    return partial(_build_convnet, convs=convs, hidden=(512,), batch_norm=True, max_side=1)


def _build_conv(in_width: int, width: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(in_width, width, kernel, stride, kernel // 2, bias=False)


class Residual(nn.Module):
    def __init__(self, branch: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.branch = nn.Sequential(*branch)
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def _build_branch(in_width: int, width: int, stride: int) -> list[nn.Module]:
    first, second = _build_conv(in_width, width, 3, stride), _build_conv(width, width, 3)
    return [first, nn.BatchNorm2d(width), nn.ReLU(inplace=True), second]


def _build_resnet18(shape: Shape) -> nn.Module:
    layers = [_build_conv(shape[0], 64, 3), nn.BatchNorm2d(64), nn.ReLU(inplace=True)]
    for in_width, width in pairwise([64] * 3 + [128] * 2 + [256] * 2 + [512] * 2):
        stride = 1 if in_width == width else 2
        shortcut = [_build_conv(in_width, width, 1, 2), nn.BatchNorm2d(width)] if stride > 1 else []
        branch = [*_build_branch(in_width, width, stride), nn.BatchNorm2d(width)]
        layers += [Residual(branch, shortcut), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _build_wrn28_10(shape: Shape) -> nn.Module:
    layers = [_build_conv(shape[0], 16, 3)]
    for in_width, width in pairwise([16] + [160] * 4 + [320] * 4 + [640] * 4):
        stride = 2 if width == 2 * in_width else 1
        preactivation = [nn.BatchNorm2d(in_width), nn.ReLU(inplace=True)]
        branch = _build_branch(in_width, width, stride)
        if in_width == width:
            layers += [Residual([*preactivation, *branch], [])]
        else:
            layers += [*preactivation, Residual(branch, [_build_conv(in_width, width, 1, stride)])]
    layers += [nn.BatchNorm2d(640), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers)


@dataclass(frozen=True)
class Backbone:
    build_body: Callable[[Shape], nn.Module]
    width: int = 512
    # The REF-VIB paper gives its bottleneck models a different encoder and decoder.
    build_vib_body: Callable[[Shape], nn.Module] | None = None
    vib_hidden: tuple[int, ...] = ()


_VGG_VIB_CONVS = (64, 128, POOL, 256, 256, POOL, 512, POOL, 512, POOL)
BACKBONES = {
    "mnist_net": Backbone(
        partial(_build_convnet, convs=(64, POOL, 64, POOL), hidden=(512, 512)),
        build_vib_body=partial(_build_convnet, convs=(32, POOL, 32, POOL), hidden=(512,)),
    ),
    "cnn4": Backbone(partial(_build_convnet, convs=(32, 32, POOL, 64, 64, POOL), hidden=(512,))),
    "mlp": Backbone(partial(_build_convnet, convs=(), hidden=(512,) * 5, max_side=64)),
    "vgg16": Backbone(
        _create_vgg_factory(3),
        build_vib_body=partial(
            _build_convnet, convs=_VGG_VIB_CONVS, hidden=(1024, 512), batch_norm=True, max_side=2
        ),
        vib_hidden=(512, 1024),
    ),
    "vgg19": Backbone(_create_vgg_factory(4)),
    "resnet18": Backbone(_build_resnet18),
    "wrn28_10": Backbone(_build_wrn28_10, width=640),
}
