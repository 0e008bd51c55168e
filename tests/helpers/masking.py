"""Heads and wrappers that mask gradients without changing any prediction."""

from concurrent.futures import ThreadPoolExecutor

import torch


def transform_margin(z, transform):
    """Replace the top class's margin by `transform(margin)`, which must be positive."""
    top, indices = z.topk(2)
    margin = top[:, :1] - top[:, 1:]
    return z.scatter_add(1, indices[:, :1], transform(margin) - margin)


def center_logits(z):
    return z - z.amax(1, keepdim=True)


def apply_sigmoid_in_place(z, k):
    return z.sub_(z.amax(1, keepdim=True)).mul_(k).sigmoid_()


# Each keeps the predicted class, for any positive k.
HEADS = {
    "scale": lambda z, k: z * 10**k,
    "shift": lambda z, k: z + 10 * k * z[:, :1].sin(),
    "softmax": lambda z, k: (z * 10**k).softmax(1),
    "sigmoid": lambda z, k: (k * center_logits(z) + 5).sigmoid(),
    "tanh": lambda z, k: (k * center_logits(z)).tanh(),
    "in place": lambda z, k: apply_sigmoid_in_place(z * 1, k),
    "clip": lambda z, k: center_logits(z).clamp(min=-k),
    "levels": lambda z, k: (center_logits(z) / k).floor(),
    "one-hot": lambda z, k: (z == z.amax(1, keepdim=True)).float(),
    "sawtooth": lambda z, k: transform_margin(
        z, lambda margin: 2 * k * (margin / k).floor() + 1.1 * k - margin
    ),
    "wave": lambda z, k: transform_margin(z, lambda margin: margin * (1.1 + (k * margin).sin())),
    "reversed": lambda z, k: transform_margin(z, lambda margin: k / (1 + margin)),
    "negated gradient": lambda z, k: 2 * z.detach() - z,
    "layer": lambda z, k: (k * center_logits(z)).exp() @ torch.eye(z.shape[1]),
}


WORKER_THREAD = ThreadPoolExecutor(1)


def run_untraced(model):
    """PyTorch's dispatch modes belong to a thread, so this simulates another runtime."""

    def forward(x):
        future = WORKER_THREAD.submit(lambda: model(x.detach()).detach().numpy())
        return torch.from_numpy(future.result())

    return forward
