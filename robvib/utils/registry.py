"""Maps the names of built-in and plug-in components to lazily imported objects."""

from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from robvib.utils.errors import RobvibError, build_unknown_name_error, format_error


@dataclass
class Registry:
    component_type: str
    entry_point_group: str
    built_in: dict[str, str]

    @cached_property
    def locations(self) -> dict[str, str]:
        plugins = {entry.name: entry.value for entry in entry_points(group=self.entry_point_group)}
        # Built-in names come first and cannot be overridden.
        return self.built_in | plugins | self.built_in

    def load(self, name: str) -> Any:
        """Import and return the object registered as `name`, or raise `RobvibError`."""
        if name not in self.locations:
            raise build_unknown_name_error(self.component_type, name, self.locations)
        try:
            return resolve_name(self.locations[name])
        except Exception as error:
            message = f"cannot import the {self.component_type} {name}: {format_error(error)}"
            raise RobvibError(message) from error


DEFENSES = Registry(
    "defense",
    "robvib.defenses",
    {
        "baseline": "robvib.defenses.ref_vib.models:Baseline",
        "baseline_kd": "robvib.defenses.ref_vib.models:BaselineKD",
        "baseline_pgd": "robvib.defenses.ref_vib.models:BaselinePGD",
        "baseline_ref": "robvib.defenses.ref_vib.models:BaselineRef",
        "baseline_ref_pgd": "robvib.defenses.ref_vib.models:BaselineRefPGD",
        "vib_r": "robvib.defenses.ref_vib.models:VIBR",
        "vib_m": "robvib.defenses.ref_vib.models:VIBM",
        "ref_vib_r": "robvib.defenses.ref_vib.models:RefVIBR",
        "ref_vib_m": "robvib.defenses.ref_vib.models:RefVIBM",
        "vib_m_pgd": "robvib.defenses.ref_vib.models:VIBMPGD",
        "ref_vib_m_fgsm": "robvib.defenses.ref_vib.models:RefVIBMFGSM",
        "ref_vib_m_pgd": "robvib.defenses.ref_vib.models:RefVIBMPGD",
        "vib_m_fgsm": "robvib.defenses.ref_vib.models:VIBMFGSM",
        "ref_vib_plus": "robvib.defenses.ref_vib.plus:RefVIBPlus",
        "ref_vib_plus_no_ref": "robvib.defenses.ref_vib.plus:RefVIBPlusNoRef",
        "ref_vib_plus_no_mine": "robvib.defenses.ref_vib.plus:RefVIBPlusNoMine",
        "pgd_at": "robvib.defenses.adversarial_training:PGDAT",
        "trades": "robvib.defenses.adversarial_training:TRADES",
        "mart": "robvib.defenses.adversarial_training:MART",
        "nfgsm": "robvib.defenses.adversarial_training:NFGSM",
        "stf_bnn": "robvib.defenses.bayesian:STFBNN",
        "stf_bnn_pgd": "robvib.defenses.bayesian:STFBNNPGD",
        "bnn": "robvib.defenses.bayesian:FullBNN",
        "bnn_last_layer": "robvib.defenses.bayesian:LastLayerBNN",
        "mc_dropout": "robvib.defenses.uncertainty:MCDropout",
        "deep_ensemble": "robvib.defenses.uncertainty:DeepEnsemble",
        "temperature_scaling": "robvib.defenses.uncertainty:TemperatureScaling",
    },
)

# Defenses that need a pretrained backbone, so that their name alone does not specify a model.
BACKBONE_DEFENSES = {"probe": "robvib.loaders.probe:LinearProbe"}

ATTACKS = Registry(
    "attack",
    "robvib.attacks",
    {
        "fgsm": "robvib.attacks.adapters.torchattacks:FGSM",
        "pgd": "robvib.attacks.adapters.torchattacks:PGD",
        "eotpgd": "robvib.attacks.adapters.torchattacks:EOTPGD",
        "cw": "robvib.attacks.adapters.carlini_wagner:CW",
        "noise": "robvib.attacks.random_search:Noise",
        "square": "robvib.attacks.random_search:Square",
        "autoattack": "robvib.attacks.adapters.autoattack:AutoAttack",
        "audit": "robvib.attacks.audit:Audit",
        "curve": "robvib.attacks.curve:Curve",
    },
)

EVALUATORS = Registry(
    "metric",
    "robvib.evaluators",
    {
        "calibration": "robvib.evaluators.calibration:Calibration",
        "corruption": "robvib.evaluators.corruption:Corruption",
        "membership": "robvib.evaluators.membership:Membership",
    },
)

DATASETS = Registry(
    "data set",
    "robvib.datasets",
    {
        "mnist5k": "robvib.data.named:load_mnist5k",
        "mnist": "robvib.data.named:load_mnist",
        "fashion_mnist": "robvib.data.named:load_fashion_mnist",
        "cifar10": "robvib.data.named:load_cifar10",
        "cifar100": "robvib.data.named:load_cifar100",
        "imagenet": "robvib.data.imagenet:ImageNet",
    },
)

LOADERS = Registry(
    "source",
    "robvib.loaders",
    {
        "timm": "robvib.loaders.timm:load_timm_model",
        "hf": "robvib.loaders.huggingface:load_hf_model",
        "torchvision": "robvib.loaders.torchvision:load_torchvision_model",
        "robustbench": "robvib.loaders.robustbench:load_robustbench_model",
        "zeroshot": "robvib.loaders.zero_shot:load_zero_shot_model",
        "probe": "robvib.loaders.probe:load_probe",
    },
)
