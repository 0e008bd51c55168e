"""Builds a `Plan` from a `Request`, so that invalid input fails before any training or attack."""

import time
from dataclasses import replace
from functools import cache, partial
from numbers import Integral, Real
from pathlib import Path

from robvib.attacks.base import Attack
from robvib.defenses.base import Defense
from robvib.evaluators.png_export import check_png_channels
from robvib.evaluators.sanity_checks import CHECKED_ATTACKS, SanityChecks, build_extended_audits
from robvib.leaderboards.gates.threshold import parse_threshold
from robvib.loaders.dispatch import load_reference
from robvib.loaders.entry import LoadOptions
from robvib.pipeline.attacks import load_attack
from robvib.pipeline.gate import select_gate_threat
from robvib.pipeline.loading import load_models_and_data
from robvib.pipeline.plan import Plan
from robvib.pipeline.request import DEFAULT_DATASET, Request, parse_specs
from robvib.pipeline.settings import apply_settings, group_settings
from robvib.pipeline.threats import build_attack_evaluator, parse_threats
from robvib.training.recipe import Task
from robvib.training.tracking import count_tracked_images
from robvib.utils.errors import RobvibError, build_unknown_name_error
from robvib.utils.files import ensure_writable_directory, get_cache_directory
from robvib.utils.notation import as_list, parse_norm
from robvib.utils.registry import ATTACKS, EVALUATORS
from robvib.utils.runtime import Runtime, select_device

DEFAULT_ATTACKS = ("fgsm", "pgd", "audit", "curve", "eotpgd")
ADVERSARIAL_FORMATS = ("npz", "png")
MAX_SEEDS = 1000


def build_plan(request: Request, cached: bool = True) -> Plan:
    """Validate `request`, load its models and data, and resolve its attacks and metrics.

    Writes nothing to the output directory. With `cached=False`, the plan uses no cache directory.
    """
    _validate_counts(request)
    if isinstance(name := request.save_adversarial, str) and name not in ADVERSARIAL_FORMATS:
        raise build_unknown_name_error("--save-adversarial format", name, ADVERSARIAL_FORMATS)
    parse_threshold(request.fail_under)
    norm = parse_norm(request.norm)
    threats, l2_threats = parse_threats(norm, request.eps), parse_threats("L2", request.l2_eps)
    if norm == "L2" and l2_threats:
        raise RobvibError("--l2-eps is for CW in a Linf run; with --norm L2, use --eps")
    attack_classes, requested_attacks = _load_attack_classes(request)
    metric_classes = {name: EVALUATORS.load(name) for name in as_list(request.metrics)}
    deadline = request.max_minutes and time.time() + 60 * request.max_minutes
    cache_directory = ensure_writable_directory(get_cache_directory()) if cached else None
    runtime = Runtime(select_device(request.device), cache_directory, deadline)

    entries, datasets = load_models_and_data(request, norm, runtime.device)
    for each in datasets.values() if request.save_adversarial == "png" else []:
        check_png_channels(each.test)
    dataset = datasets[max(entries, key=lambda entry: entry.is_trainable).preprocessing]
    components = [*(entry.name for entry in entries), *attack_classes, *metric_classes]
    shared_settings, settings = group_settings(request.settings, components)
    training_eps = threats[-1].eps if threats else None
    plan = Plan(
        request=request,
        runtime=runtime,
        output_directory=Path(request.out).expanduser(),
        entries=tuple(apply_settings(entries, request, shared_settings, settings)),
        datasets=datasets,
        dataset=dataset,
        test=dataset.test[: request.n_test],
        build_task=cache(partial(Task.from_dataset, norm=norm, eps=training_eps)),
        norm=norm,
        requested_threats={"L2": l2_threats, norm: threats},
        requested_attacks=requested_attacks,
    )
    if request.fail_under is not None:
        select_gate_threat(plan)
    plan = _configure_defenses(plan)
    defaults = dataset.threat_defaults
    attacks = [cls(defaults, **settings[name]) for name, cls in attack_classes.items()]
    plan = replace(
        plan,
        attack_evaluators=tuple(filter(None, (build_attack_evaluator(plan, a) for a in attacks))),
        metric_evaluators=tuple(cls(dataset, **settings[n]) for n, cls in metric_classes.items()),
    )
    plan = _add_sanity_checks(plan) if request.checks else plan
    return _add_transfer_sources(plan) if as_list(request.transfer_from) else plan


def _validate_counts(request: Request) -> None:
    for option in ("n_test", "seeds", "max_minutes"):
        value = getattr(request, option)
        number_type, suffix = (Real, "") if option == "max_minutes" else (Integral, " and whole")
        if value is not None and not (isinstance(value, number_type) and float(value) > 0):
            name = option.replace("_", "-")
            raise RobvibError(f"--{name} must be positive{suffix}, not {value!r}")
    if request.seeds > MAX_SEEDS:
        raise RobvibError(f"--seeds counts the seeds, up to {MAX_SEEDS:,}; got {request.seeds}")


def _load_attack_classes(request: Request) -> tuple[dict[str, type[Attack]], frozenset[str]]:
    """Return the run's attack classes by name, and the names that the request lists."""
    is_default = request.attacks is None
    specs = DEFAULT_ATTACKS if is_default else parse_specs(request.attacks, ATTACKS.locations)
    classes = {cls.name: cls for cls in (load_attack(spec) for spec in specs if spec != "none")}
    check_classes = {name: ATTACKS.load(name) for name in CHECKED_ATTACKS if request.checks}
    return classes | check_classes, frozenset(() if is_default else classes)


def _configure_defenses(plan: Plan) -> Plan:
    """Validate the trainable defenses' settings, and drop any images that select their epoch."""
    defenses = []
    for entry in plan.entries:
        if entry.is_trainable and isinstance(defense := entry.model, Defense):
            load_reference(defense, LoadOptions(plan.dataset.name, plan.norm, data=plan.dataset))
            defenses.append(defense.configure(plan.get_task(entry)))
    if plan.request.validation and any(defense.settings.keep_best for defense in defenses):
        # Accuracy is biased upwards on the images that selected the best epoch.
        image_count = len(plan.dataset.test) - count_tracked_images(plan.dataset.test)
        return replace(plan, test=plan.test[:image_count])
    return plan


def _add_sanity_checks(plan: Plan) -> Plan:
    audit = next((e for e in plan.attack_evaluators if e.attack.name == "audit"), None)
    if audit is None:
        raise RobvibError(f"--checks needs --eps: {plan.dataset.name} has no standard eps")
    return replace(
        plan,
        attack_evaluators=(*plan.attack_evaluators, *build_extended_audits(audit)),
        metric_evaluators=(*plan.metric_evaluators, SanityChecks(plan.dataset)),
    )


def _add_transfer_sources(plan: Plan) -> Plan:
    request, defaults = plan.request, plan.dataset.threat_defaults
    if not (plan.requested_threats[plan.norm] or (defaults and plan.norm in defaults.standard)):
        raise RobvibError(f"--transfer-from needs --eps: {plan.dataset.name} has no standard eps")
    # Options such as --weights describe the evaluated models, so the sources do not inherit them.
    inherited = ("eps", "norm", "n_test", "epochs", "arch", "image_shape", "restrict_classes")
    options = {name: getattr(request, name) for name in inherited}
    dataset = request.dataset or DEFAULT_DATASET
    sources = build_plan(Request(request.transfer_from, dataset, attacks="none", **options))
    return replace(plan, transfer_sources=replace(sources, runtime=plan.runtime))
