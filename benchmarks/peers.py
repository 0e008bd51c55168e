"""The baselines: each toolkit in float32, used as its README shows.

`run_<name>` implements the peer `name`. Attacks return an accuracy in percent or a median distance.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from timeit import repeat

import numpy as np
import torch
import torch.nn.functional as F
lazy import foolbox
lazy import torchattacks
lazy from foolbox import attacks
lazy from pyautoattack import AutoAttack

lazy import robvib
lazy from robvib.data.arrays import to_split
lazy from robvib.models.evaluated import open_model
lazy from robvib.models.margins import compute_margin_gradient
lazy from robvib.threat import LpThreatModel

BATCH_SIZES = (10, 25, 50, 100, 250, 500, 1000, 2500)


def select_batch_size(model, x: torch.Tensor) -> int:
    """Return the largest nearly fastest size for a gradient; attacks shrink their batches."""

    def compute_gradient(batch: torch.Tensor) -> float:
        return torch.autograd.grad(model(batch.requires_grad_()).sum(), batch)[0].sum().item()

    seconds = {}
    for size in sorted({min(len(x), size) for size in BATCH_SIZES}):
        seconds[size] = min(repeat(partial(compute_gradient, x[:size].clone()), number=1)) / size
        if seconds[size] > 1.3 * min(seconds.values()):
            break
    return max(size for size in seconds if seconds[size] <= 1.1 * min(seconds.values()))


def compute_accuracy(case, model, x, y) -> float:
    with torch.no_grad():
        predicted = torch.cat([model(batch).argmax(1) for batch in x.split(case.batch_size)])
    return 100 * (predicted == y).float().mean().item()


def _attack_in_batches(attack, case, model, x, y) -> float:
    batches = zip(x.split(case.batch_size), y.split(case.batch_size), strict=True)
    return compute_accuracy(case, model, torch.cat([attack(*batch) for batch in batches]), y)


def run_fgsm(case, model, x, y) -> float:
    return _attack_in_batches(torchattacks.FGSM(model, case.eps), case, model, x, y)


def run_fgsm_sweep(case, model, x, y) -> float:
    return [run_fgsm(replace(case, eps=eps), model, x, y) for eps in sorted(case.sweep)][-1]


def run_bare_passes(case, model, x, y) -> float:
    """PGD's 40 gradients of each image and nothing else, on the model that robvib attacks."""
    with open_model(model, to_split(x, y)[0], x.device) as evaluated_model:
        batched_model = evaluated_model.select_precision(LpThreatModel(case.norm, case.eps))
        for _ in range(40):
            batched_model.map_batches(partial(compute_margin_gradient, batched_model), x, y)
    return float("nan")


def _compute_median_distance(attack, case, model, x, y) -> float:
    wrapped = foolbox.PyTorchModel(model, (0, 1), x.device)
    order = {"Linf": "inf"}.get(case.norm, case.norm[1:])
    batches = zip(x.split(case.batch_size), y.split(case.batch_size), strict=True)
    x_adv = torch.cat([attack.run(wrapped, *batch) for batch in batches])
    with torch.no_grad():
        distances = (x_adv - x).flatten(1).norm(float(order), dim=1)
        distances[model(x_adv).argmax(1) == y] = torch.inf
        distances[model(x).argmax(1) != y] = 0
    return float(np.median(distances.cpu()))


def run_fmn(case, model, x, y) -> float:
    attack = {"Linf": attacks.LInfFMNAttack, "L2": attacks.L2FMNAttack, "L1": attacks.L1FMNAttack}
    return _compute_median_distance(attack[case.norm](steps=1000), case, model, x, y)


def run_ddn(case, model, x, y) -> float:
    return _compute_median_distance(attacks.DDNAttack(steps=1000), case, model, x, y)


def run_pgd(case, model, x, y) -> float:
    return _attack_in_batches(
        torchattacks.PGD(model, case.eps, case.pgd_step, steps=40), case, model, x, y
    )


def run_autoattack(case, model, x, y, stages=None) -> float:
    attack = AutoAttack(model, norm=case.norm, eps=case.eps, seed=0, device=x.device)
    attack.attacks_to_run = stages or attack.attacks_to_run
    x_adv, _ = attack.run_standard_evaluation(x, y, batch_size=case.batch_size)
    return compute_accuracy(case, model, x_adv, y)


def run_apgd(case, model, x, y) -> float:
    """AutoAttack's first two stages, for models on which the others would take hours."""
    return run_autoattack(case, model, x, y, ["apgd-ce", "apgd-t"])


def run_direct(case, model, x, y) -> float:
    """`robvib.audit` on all images at once, which an integration's loop is compared with."""
    return robvib.audit(
        model, x, y, case.eps, case.norm, device=x.device, effort=case.effort
    ).accuracy


@contextmanager
def use_single_draw(model):
    count, model.draws = model.draws, 1
    yield count
    model.draws = count


def run_draws(case, model, x, y) -> float:
    """One draw at a time, averaged in a Python loop."""
    with use_single_draw(model) as count, torch.no_grad():
        probabilities = [
            sum(model(batch).softmax(1) for _ in range(count)) for batch in x.split(case.batch_size)
        ]
    return 100 * (torch.cat(probabilities).argmax(1) == y).float().mean().item()


def run_training(case, defense, train) -> torch.nn.Module:
    """PGD training with the same net, schedule and attack as `defense`."""
    settings, device = defense.settings, defense.device
    model = defense.build().to(device)
    if settings.optimizer == "adam":
        optimizer = torch.optim.Adam(model.parameters(), settings.lr)
    else:
        optimizer = torch.optim.SGD(
            model.parameters(), settings.lr, 0.9, weight_decay=settings.weight_decay, nesterov=True
        )
    data = torch.utils.data.TensorDataset(train.x, train.y)
    loader = torch.utils.data.DataLoader(data, settings.batch_size, shuffle=True, drop_last=True)
    total = settings.epochs * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(
            1, 0.1 + step / total / 0.03, (1 - step / total) / (1 - settings.decay_from)
        ),
    )
    for _ in range(settings.epochs):
        for x, y in loader:
            ramp = min(1, schedule.last_epoch / total / settings.ramp) if settings.ramp else 1
            eps = settings.eps * ramp
            attack = torchattacks.PGD(model, eps, 2.5 * eps / settings.steps, settings.steps)
            loss = F.cross_entropy(model(attack(x, y)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            if settings.clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
            optimizer.step()
            schedule.step()
    return model.eval()
