"""An int8 runtime in NumPy, for `nn.Sequential` models of convolutions, linear layers and ReLUs."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn


def quantize(values, scale):
    return np.clip(np.round(values / scale), -127, 127).astype(np.int8)


def extract_patches(x, layer):
    padded = np.pad(x, [(0, 0), (0, 0), *([p, p] for p in layer.padding)])
    windows = sliding_window_view(padded, layer.kernel_size, (2, 3))
    windows = windows[:, :, :: layer.stride[0], :: layer.stride[1]].transpose(0, 2, 3, 1, 4, 5)
    return windows.reshape(*windows.shape[:3], -1)


@torch.no_grad()
def build_int8_function(model, calibration_images):
    """Return a function from images to int8 scores. All weights and activations are int8."""
    scales, weights, x = [], {}, calibration_images
    for layer in model:
        scales.append(float(x.abs().max()) / 127)
        if isinstance(layer, nn.Conv2d | nn.Linear):
            weight = layer.weight.flatten(1).numpy()
            weight_scales = abs(weight).max(1, keepdims=True) / 127
            weights[layer] = quantize(weight, weight_scales).T, weight_scales.T, layer.bias.numpy()
        x = layer(x)
    output_scale = float(x.abs().max()) / 127

    def predict(x):
        for layer, scale in zip(model, scales, strict=True):
            if layer not in weights:
                x = x.clip(min=0) if isinstance(layer, nn.ReLU) else x.reshape(len(x), -1)
                continue
            (weight, weight_scales, bias), x = weights[layer], quantize(x, scale)
            x = extract_patches(x, layer) if isinstance(layer, nn.Conv2d) else x
            # These sums of integer products are exact in float32.
            x = x.astype(np.float32) @ weight.astype(np.float32) * scale * weight_scales + bias
            x = np.moveaxis(x, -1, 1)
        return quantize(x, output_scale)

    return predict
