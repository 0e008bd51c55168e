"""Threat models: the perturbations that an attacker may apply to images in [0, 1]."""

from robvib.threat.base import ThreatModel
from robvib.threat.lp import L1, L2, LINF, LpThreatModel, compute_step_size, get_norm, random_point
from robvib.threat.norm import Norm, broadcast_per_image, mask_box_constraints

__all__ = [
    "L1",
    "L2",
    "LINF",
    "LpThreatModel",
    "Norm",
    "ThreatModel",
    "broadcast_per_image",
    "compute_step_size",
    "get_norm",
    "mask_box_constraints",
    "random_point",
]
