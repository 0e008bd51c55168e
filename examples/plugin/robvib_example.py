"""One of each thing that a package can add to robvib."""

import torch
import torch.nn.functional as F

from robvib import statistics
from robvib.attacks.base import Attack, Proposal
from robvib.data import Dataset, Split
from robvib.defenses.base import Defense
from robvib.evaluators.base import Evaluator, Measurement
from robvib.records import Figure
from robvib.settings import Share
from robvib.threat import random_point
from robvib.training.objective import Objective
from robvib.training.recipe import Recipe


class LabelSmoothing(Defense):
    """Cross-entropy against softened labels."""

    name, label = "label_smoothing", "Label smoothing"

    class Settings(Recipe):
        smoothing: Share = 0.1
        """Share of each label that is spread over all classes."""

    def train(self, module, trainer, task, given):
        smoothing = self.settings.smoothing

        class Loss(Objective):
            def forward(self, batch):
                return F.cross_entropy(self.net(batch.x), batch.y, label_smoothing=smoothing)

        trainer.run(Loss(module), self.settings)


class UniformNoise(Attack):
    """One random point of the ball."""

    name = "uniform_noise"

    def search(self, target, x, y, threat):
        return Proposal(random_point(threat.norm, threat.eps, x))


class TopTwo(Evaluator):
    """How often the right class is among the first two."""

    name = "top2"

    def measure(self, trial):
        passes = trial.log_probabilities(trial.test)
        hits = torch.cat([(p.topk(2).indices == y[:, None]).any(1) for p, y in passes]).numpy()
        figure = Figure("accuracy_top2", *statistics.percent(hits), len(hits), column="Top 2")
        return Measurement([figure], {"hit": hits})


def digits8x8():
    """The UCI handwritten digits that scikit-learn ships (Alpaydin and Kaynak)."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = Split.of((digits.images[:, None] / 16).astype("float32"), digits.target)
    return Dataset("digits8x8", 10, images[1400:], lambda: images[:1400])
