"""robvib's audit through each toolkit's interface, called in a loop as that toolkit's users do."""

from functools import partial

import peers
import torch
lazy import foolbox

lazy from robvib.integrations.art import AuditAttack as ArtAudit
lazy from robvib.integrations.autoattack import AuditAttack as AutoAttackAudit
lazy from robvib.integrations.foolbox import AuditAttack as FoolboxAudit
lazy from robvib.integrations.torchattacks import AuditAttack as TorchattacksAudit
lazy from robvib.models.art import to_art

TOOLKITS = ("autoattack", "torchattacks", "art", "foolbox")


def build_attack_function(case, model, x):
    """Return a function from a batch and its labels to adversarial examples."""
    norm, eps, effort = case.norm, case.eps, case.effort
    if case.toolkit == "autoattack":
        return AutoAttackAudit(
            model, norm, eps, verbose=False, effort=effort
        ).run_standard_evaluation
    if case.toolkit == "torchattacks":
        return TorchattacksAudit(model, norm, eps, effort=effort)
    if case.toolkit == "foolbox":
        wrapped = foolbox.PyTorchModel(model, (0, 1), x.device)
        attack = partial(FoolboxAudit(norm, effort=effort), wrapped, epsilons=eps)
        return lambda x, y: attack(x, y)[1]
    attack = ArtAudit(to_art(model, x.shape[1:], case.classes, x.device), norm, eps, effort=effort)
    return lambda x, y: torch.from_numpy(attack.generate(x.cpu().numpy(), y.cpu().numpy())).to(x)


def run_integration(case, model, x, y) -> float:
    """Return the robust accuracy in percent, from calls on `case.call_size` images each."""
    attack, size = build_attack_function(case, model, x), case.call_size or len(x)
    x_adv = torch.cat([attack(*batch) for batch in zip(x.split(size), y.split(size), strict=True)])
    return peers.compute_accuracy(case, model, x_adv, y)
