"""The interface of an attack.

In every signature, `x` is a float32 batch of shape (N, C, H, W) with values in [0, 1], and `y`
holds its N class indices.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from robvib.data import Split
from robvib.data.dataset import MAX_CHUNK_IMAGES, ThreatDefaults
from robvib.models.batched import BatchedModel
from robvib.models.deployed.model import DeployedModel
from robvib.models.evaluated import EvaluatedModel
from robvib.models.protocols import DifferentiableModel
from robvib.settings import Settings
from robvib.threat import LpThreatModel, Norm
from robvib.utils.errors import NotApplicable, format_error
from robvib.utils.notation import NORMS


@dataclass(frozen=True)
class Proposal:
    """An attack's unverified output."""

    images: Tensor
    """(N, C, H, W): one candidate for each image."""
    flags: frozenset[str] = field(default_factory=frozenset)
    """The warning flags that the search raised."""
    flag_counts: Mapping[str, int] = field(default_factory=dict)
    """For each flag in the attack's `flag_tolerances`: the number of images that indicate it."""
    slack: float = 0.0
    """The estimated fraction by which further search would still lower the distances."""


def select_gradient_model(
    model: DifferentiableModel,
    threat: LpThreatModel,
    float32: bool = False,
    allow_surrogate: bool = True,
) -> BatchedModel:
    """Return `model.select_precision(threat, float32)`, or raise `NotApplicable` if no gradient.

    An attack that stops at the decision boundary does not `allow_surrogate`.
    """
    if isinstance(model, DeployedModel) and model.surrogate and not allow_surrogate:
        raise NotApplicable(
            "this attack would stop at points that only the surrogate misclassifies; the audit and "
            "the curve continue until the function does"
        )
    if error := model.gradient_error:
        raise NotApplicable(
            f"the model gives no gradient ({format_error(error)}); "
            "the audit also searches without one"
        )
    return model.select_precision(threat, float32)


class Attack:
    """Subclasses define `name` and either `search` or, to share work across epsilons, `sweep`."""

    name: ClassVar[str]
    label: ClassVar[str] = ""
    """The title in tables. If empty, it is `name` in upper case."""
    version: ClassVar[int] = 1
    """Increment this when a code change alters the results."""
    Settings: ClassVar[type[Settings]] = Settings
    toolkit: ClassVar[str] = "torch"
    """The distribution that implements the attack. Its version is part of the cache key."""
    is_ranking_attack: ClassVar[bool] = False
    """Whether the attack is reliable enough to rank models by."""
    handles_gradient_masking: ClassVar[bool] = False
    """Whether it circumvents gradient masking, and itself raises `masked` where it cannot."""
    flag_tolerances: ClassVar[Mapping[str, float]] = {}
    """Each of these flags is raised only if more than this fraction of all images indicate it."""
    sweeps_by_default: ClassVar[bool] = False
    """Whether it runs at every epsilon of the data set's sweep by default."""
    norm: ClassVar[str | None] = None
    """The norm that it always uses, regardless of the benchmark's, as CW uses L2."""
    norms: ClassVar[tuple[str, ...]] = NORMS
    """The norms that it supports."""
    attacks_misclassified: ClassVar[bool] = False
    """Whether it also receives the images that are misclassified without a perturbation."""

    def __init__(self, threat_defaults: ThreatDefaults | None = None, **settings: Any) -> None:
        """`threat_defaults` come from the data set, and `settings` are fields of `Settings`."""
        self.threat_defaults = threat_defaults
        self.settings: Any = self.Settings.parse(self.name, settings)

    @property
    def is_joint_sweep(self) -> bool:
        """Whether the result at one epsilon depends on the other epsilons of the sweep."""
        return type(self).sweep is not Attack.sweep

    def get_chunk_size(self, device: torch.device) -> int:
        """Return the number of images attacked together: the most that a crash loses."""
        return MAX_CHUNK_IMAGES

    def estimate_pass_count(self) -> int | None:
        """Return a rough number of model passes for one image and eps, for the expected time.

        None means as many as the last ranking attack needed.
        """
        return None if self.is_ranking_attack else 2 * (getattr(self.settings, "steps", 1) or 1)

    def get_parameters(self, model: EvaluatedModel, threat: LpThreatModel) -> dict[str, Any]:
        """Return every value that affects the search, for the cache key and the record."""
        return self.settings.model_dump()

    def describe_parameters(self, parameters: dict[str, Any]) -> list[str]:
        """Return `parameters` as phrases for the methods section of a report."""
        return [
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in parameters.items()
            if name != "calls"
        ]

    def search(
        self, model: EvaluatedModel, x: Tensor, y: Tensor, threat: LpThreatModel
    ) -> Proposal:
        """Return a candidate adversarial example within `threat` for each image of `x`."""
        raise NotImplementedError

    def sweep(
        self, model: EvaluatedModel, x: Tensor, y: Tensor, threats: list[LpThreatModel]
    ) -> Iterator[Proposal]:
        """Yield one proposal for each of `threats`, which are in order of increasing eps."""
        return (self.search(model, x, y, threat) for threat in threats)


class MinimizationAttack(Attack):
    """Minimizes each image's perturbation distance, without an eps. Define `minimize_distance`."""

    sweeps_by_default = True

    def minimize_distance(
        self, model: EvaluatedModel, x: Tensor, y: Tensor, norm: Norm
    ) -> Proposal:
        """Return each image's closest adversarial example in `norm`, or else the image itself."""
        raise NotImplementedError

    def select_epsilon_grid(self, model: EvaluatedModel, data: Split, norm: Norm) -> list[float]:
        """Return the epsilons of a stochastic model's curve; if empty, the benchmark's are used."""
        return []

    def sweep(
        self, model: EvaluatedModel, x: Tensor, y: Tensor, threats: list[LpThreatModel]
    ) -> Iterator[Proposal]:
        proposal = self.minimize_distance(model, x, y, threats[0].norm)
        delta = proposal.images - x
        for threat in threats:
            if math.isinf(threat.eps):
                yield proposal
                continue
            # A stochastic model may classify a point on the boundary correctly in the next forward
            # pass, so the same direction is also tried at distance eps.
            project = threat.build_projector(x)
            scale = threat.eps / threat.norm.compute_norm(delta).clamp_min(1e-12)
            candidates = project(proposal.images), project(x + scale * delta)
            yield Proposal(model.select_stronger_candidate(*candidates, y), proposal.flags)
