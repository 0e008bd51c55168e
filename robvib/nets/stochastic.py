"""Layers that are stochastic at inference, and Monte Carlo averaging of their predictions.

They ignore `.training`, because attack toolkits call `eval()` and must see the deployed model.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Stacking Monte Carlo samples saturates a GPU. On a CPU, larger batches overflow the cache.
MAX_CPU_BATCH_SIZE = 160


def compute_gaussian_kl(mean: Tensor, std: Tensor, prior_std: float = 1.0) -> Tensor:
    """Return KL(N(mean, std^2) || N(0, prior_std^2)), element by element."""
    return (std**2 + mean**2) / (2 * prior_std**2) - (std / prior_std).log() - 0.5


def compute_log_mean_probability(logits: Tensor) -> Tensor:
    """Average the probabilities of `logits` (samples, ..., classes), and return their logarithm."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return logits.log_softmax(-1, dtype=dtype).logsumexp(0) - math.log(len(logits))


class StochasticLayer(nn.Module):
    sampling = True
    # The number of Monte Carlo samples that are stacked along the batch axis.
    stacked = 1


class GaussianLatent(StochasticLayer):
    """VIB-R's bottleneck: a reparameterized Gaussian for each image."""

    def __init__(self, in_features: int, latent: int) -> None:
        super().__init__()
        self.moments = nn.Linear(in_features, 2 * latent)

    def compute_posterior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation, each of shape (N, latent)."""
        mean, raw_std = self.moments(x).chunk(2, dim=1)
        # The offset keeps the initial noise small relative to the signal.
        return mean, F.softplus(raw_std - 5) + 1e-6

    def forward(self, x: Tensor) -> Tensor:
        return self.sample(*self.compute_posterior(x))

    def sample(self, mean: Tensor, std: Tensor) -> Tensor:
        return mean + std * torch.randn_like(mean) if self.sampling else mean


class AlwaysDropout(StochasticLayer):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.rate, training=self.sampling)


class BayesianLayer(StochasticLayer):
    """A convolution or linear layer with independent Gaussian parameters centered on `layer`."""

    def __init__(self, layer: nn.Conv2d | nn.Linear, std: float) -> None:
        super().__init__()
        self.mean = layer
        self.log_std = nn.ParameterDict(
            {name: torch.full_like(mean, math.log(std)) for name, mean in layer.named_parameters()}
        )

    def compute_kl_divergence(self, prior_std: float) -> Tensor:
        """Return the KL divergence from the prior N(0, prior_std^2), summed over parameters."""
        terms = [
            compute_gaussian_kl(mean, self.log_std[name].exp(), prior_std).sum()
            for name, mean in self.mean.named_parameters()
        ]
        return torch.stack(terms).sum()

    def forward(self, x: Tensor) -> Tensor:
        if not self.sampling:
            return self.mean(x)
        outputs = [self._forward_sampled(chunk) for chunk in x.chunk(self.stacked)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _forward_sampled(self, x: Tensor) -> Tensor:
        sampled = {
            name: mean + self.log_std[name].exp() * torch.randn_like(mean)
            for name, mean in self.mean.named_parameters()
        }
        if isinstance(self.mean, nn.Linear):
            return F.linear(x, sampled["weight"], sampled.get("bias"))
        return self.mean._conv_forward(x, sampled["weight"], sampled.get("bias"))


class Averaged(nn.Module):
    """The deployed predictor: the log of `net`'s probabilities averaged over `draws` samples."""

    def __init__(self, net: nn.Module, draws: int, sampling: bool = True) -> None:
        super().__init__()
        self.net = net
        self.draws = draws if sampling else 1
        for layer in _list_stochastic_layers(net):
            layer.sampling = sampling

    def build_mean_network(self) -> Averaged:
        """Return a deterministic copy in which every stochastic layer outputs its mean."""
        return Averaged(copy.deepcopy(self.net), 1, sampling=False)

    @staticmethod
    @contextmanager
    def use_single_sample(module: nn.Module) -> Iterator[Any]:
        """Yield the unwrapped network for training, with one sample in each forward pass."""
        net = module.net if isinstance(module, Averaged) else module
        previous = {layer: layer.sampling for layer in _list_stochastic_layers(net)}
        for layer in previous:
            layer.sampling, layer.stacked = True, 1
        yield net
        for layer, sampling in previous.items():
            layer.sampling = sampling

    def forward(self, x: Tensor) -> Tensor:
        return self.predict_repeatedly(x, 1)[0]

    def predict_repeatedly(self, x: Tensor, count: int) -> Tensor:
        """Return `count` independent predictions, shape (count, N, classes).

        The stages before the first stochastic layer are computed only once.
        """
        stages, total = _list_stages(self.net), count * self.draws
        while stages and not _list_stochastic_layers(stages[0]):
            x = stages.pop(0)(x)
        latent = stages.pop(0) if stages and isinstance(stages[0], GaussianLatent) else None
        inputs = latent.compute_posterior(x) if isinstance(latent, GaussianLatent) else (x,)

        # On a CPU, pooling each sample separately is faster than stacking unpooled outputs.
        has_pooling = [type(stage) for stage in stages[:2]] == [BayesianLayer, nn.MaxPool2d]
        split = 2 if x.is_cpu and has_pooling and latent is None else 0

        def run_stacked(draws: int) -> Tensor:
            copies = [
                torch.cat([_run_stages(stages[:split], each, 1) for _ in range(draws)])
                for each in inputs
            ]
            x = latent.sample(*copies) if isinstance(latent, GaussianLatent) else copies[0]
            return _run_stages(stages[split:], x, draws).unflatten(0, (draws, -1))

        size = self.draws if x.is_cuda else min(self.draws, MAX_CPU_BATCH_SIZE // len(x) or 1)
        logits = torch.cat([run_stacked(min(size, total - i)) for i in range(0, total, size)])
        return compute_log_mean_probability(logits.unflatten(0, (self.draws, count)))


def _run_stages(stages: list[nn.Module], x: Tensor, draws: int) -> Tensor:
    for stage in stages:
        for layer in _list_stochastic_layers(stage):
            layer.stacked = draws
        x = stage(x)
    return x


def _list_stochastic_layers(net: nn.Module) -> list[StochasticLayer]:
    return [layer for layer in net.modules() if isinstance(layer, StochasticLayer)]


def _has_hooks(net: nn.Module) -> bool:
    return bool(net._forward_hooks or net._forward_pre_hooks)


def _list_stages(net: Any) -> list[nn.Module]:
    if type(net).forward is nn.Sequential.forward and not _has_hooks(net):
        return [stage for child in net for stage in _list_stages(child)]
    return [net]


class RepeatedForward(nn.Module):
    """Calls a stochastic model several times, and concatenates the outputs on the class axis."""

    def __init__(self, model: Callable[[Tensor], Tensor], eot_samples: int) -> None:
        super().__init__()
        self.model, self.eot_samples = model, eot_samples

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(self.predict_repeatedly(x).unbind(), 1)

    def predict_repeatedly(self, x: Tensor) -> Tensor:
        """Return the output of each forward pass, shape (passes, N, classes)."""
        if type(self.model) is Averaged and not _has_hooks(self.model):
            return self.model.predict_repeatedly(x, self.eot_samples)
        # Separate calls, because a model may sample its noise once for a whole batch.
        outputs = (self.model(x.clone()) for _ in range(self.eot_samples))
        return torch.stack([output.reshape(len(x), -1).float() for output in outputs])


class MeanLogits(RepeatedForward):
    """Averages the logits, for expectation over transformation (Athalye et al., 2018)."""

    def forward(self, x: Tensor) -> Tensor:
        return self.predict_repeatedly(x).mean(0)
