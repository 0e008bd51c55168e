"""The models, data sets, attacks and metrics of each named study."""

import json
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any

import pandas as pd

from robvib.pipeline.request import Request, parse_specs
from robvib.pipeline.studies.stability import STABILITY, build_stability_request
from robvib.utils.errors import RobvibError, build_unknown_name_error
from robvib.utils.notation import as_list
from robvib.utils.registry import DATASETS, DEFENSES

REF_VIB_MODELS = [
    *("baseline", "baseline_kd", "baseline_pgd", "baseline_ref", "baseline_ref_pgd"),
    *("vib_r", "vib_m", "ref_vib_r", "ref_vib_m", "vib_m_pgd", "ref_vib_m_fgsm", "ref_vib_m_pgd"),
    *("vib_m_fgsm", "ref_vib_plus", "ref_vib_plus_no_ref", "ref_vib_plus_no_mine"),
]
STF_BNN_MODELS = [
    *("baseline", "stf_bnn", "bnn", "bnn_last_layer"),
    *("mc_dropout", "deep_ensemble", "temperature_scaling"),
]


@dataclass(frozen=True)
class Study:
    defenses: list[str]
    datasets: list[str]
    seeds: int
    attacks: str
    metrics: str = ""
    # Other data sets keep their default backbone.
    cifar_archs: list[str] = field(default_factory=list)


STUDIES = {
    "ref-vib-mnist": Study(REF_VIB_MODELS, ["mnist"], 5, "fgsm,pgd,audit,curve"),
    "ref-vib-cifar10": Study(REF_VIB_MODELS, ["cifar10"], 5, "fgsm,pgd,audit,curve"),
    "stf-bnn": Study(
        [*STF_BNN_MODELS, STABILITY],
        ["cifar10", "cifar100"],
        3,
        "fgsm,pgd,cw,eotpgd,audit",
        "calibration,corruption,membership",
        ["vgg19", "wrn28_10"],
    ),
}


def build_study_requests(name: str, options: dict[str, Any]) -> tuple[list[Request], list[Request]]:
    """Return the bench requests and the layer-stability requests of the study `name`.

    `options` are `bench`'s, and override the study's unless they are None.
    """
    if name not in STUDIES:
        raise build_unknown_name_error("study", name, STUDIES)
    study = STUDIES[name]
    options = {key: value for key, value in options.items() if value is not None}
    for option in {"checks", "transfer_from", "fail_under"} & options.keys():
        raise RobvibError(f"a study takes no {option}; run bench with it and the same --out")
    names = parse_specs(options.pop("defense", study.defenses), [*DEFENSES.locations, STABILITY])
    datasets = parse_specs(options.pop("dataset", study.datasets), DATASETS.locations)
    archs = as_list(options.pop("arch", None))
    options.setdefault("out", f"results/{name}")
    defaults = {"attacks": study.attacks, "metrics": study.metrics, "seeds": study.seeds}

    models = [model for model in names if model != STABILITY]
    # If the study has other models, the backbone and the settings apply only to those.
    inherited = ("out", "device", "seeds", "epochs", "n_test", "max_minutes", "validation")
    stability_options = [{key: options.get(key) for key in inherited}]
    if not models:
        stability_options = [options | {"arch": arch} for arch in archs or [None]]
    bench_requests, stability_requests = [], []
    for dataset in datasets:
        is_cifar = str(dataset).startswith("cifar")
        request = Request.from_options(models, dataset, **defaults | options)
        if "corruption" in as_list(request.metrics) and not is_cifar:
            request = replace(request, settings={"corruption.generated": True, **request.settings})
        for arch in archs or (study.cifar_archs if is_cifar else []) or [None] if models else []:
            bench_requests.append(replace(request, arch=arch))
        # The paper measures stability on Fashion-MNIST and CIFAR-10.
        if STABILITY in names and dataset != "cifar100":
            stability_requests += [build_stability_request(dataset, **o) for o in stability_options]
    return bench_requests, stability_requests


def load_paper_results(datasets: set[str]) -> pd.DataFrame:
    """Return the REF-VIB paper's Tables 4 to 7 for `datasets`, as rows of quoted.csv."""
    paper = json.loads(files(__package__).joinpath("ref_vib_paper.json").read_text())["datasets"]
    rows = [
        (method, dataset, attack, eps, value, "REF-VIB paper")
        for dataset in sorted(datasets & paper.keys())
        for attack in ("fgsm", "pgd")
        for method, values in paper[dataset][attack].items()
        for eps, value in zip(paper[dataset]["eps"], values, strict=True)
    ]
    return pd.DataFrame(rows, columns=["method", "dataset", "attack", "eps", "value", "source"])
