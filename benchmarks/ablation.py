"""Measure what each stage and group of numbers of the scheduler contributes, on eight models.

python benchmarks/ablation.py audit --photographs my_photos

Each variant removes one stage, or sets one group of numbers to values without an effect. A variant
whose result and cost are both within the spread over seeds marks code that can be deleted.
"""

import math
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import pandas as pd
from ablation_models import Case, build_cases

from robvib.attacks.audit import Audit
from robvib.attacks.curve import Curve
from robvib.attacks.scheduling.config import Schedule, SchedulerConfig
from robvib.data.arrays import to_split
from robvib.evaluators.verification import run_verified_attack
from robvib.models.evaluated import EvaluatedModel, open_model
from robvib.threat import LpThreatModel
from robvib.utils.passes import get_pass_count
from robvib.utils.seeding import fork_seeded_rng

FULL = "full"
NEUTRAL_VALUES = {
    "audit": {
        "early stop": {"min_gap_decrease": -math.inf},
        "long-round threshold": {"long_round_threshold_fraction": 1.0},
        "repeated pairs": {"repeated_pair_count": 0},
        "threshold memory": {"gap_threshold_decay": 0.0},
        "cross-check": {"cross_check_steps": 0},
    },
    "curve": {
        "gain memory": {"remaining_gain_decay": 0.0},
        "stage threshold": {"stage_interval_fraction": 0.0},
        "cross-check": {"cross_check_steps": 0, "cross_check_queries": 0},
    },
}


def list_variants(attack_name: str) -> dict[str, SchedulerConfig]:
    config = SchedulerConfig()
    field = "fixed_epsilon_schedule" if attack_name == "audit" else "minimum_norm_schedule"
    groups, variants = vars(getattr(config, field)).values(), {FULL: config}
    # Every later stage needs the initial descent.
    for removed in [stage for group in groups for stage in group][1:]:
        schedule = Schedule(
            *(tuple(stage for stage in group if stage != removed) for group in groups)
        )
        variants[removed] = replace(config, **{field: schedule})
    return variants | {
        name: replace(config, **values) for name, values in NEUTRAL_VALUES[attack_name].items()
    }


def run_variant(
    attack_name: str, config: SchedulerConfig, model: EvaluatedModel, case: Case, seed: int
) -> dict:
    """Return the passes per image, and the accuracy or 100 times the mean log distance."""
    attack = Audit() if attack_name == "audit" else Curve()
    attack.scheduler_config, start_pass_count = config, get_pass_count()
    threats = [LpThreatModel("Linf", case.eps if attack_name == "audit" else math.inf)]
    with fork_seeded_rng("ablation", seed):
        is_correct = case.x.new_ones(len(case.x))
        (outcome,) = run_verified_attack(model, attack, case.x, case.y, is_correct, threats, seed)
    values = outcome.correct_rate if attack_name == "audit" else outcome.distance.clamp(max=1).log()
    return {
        "result": 100 * float(values.mean()),
        "passes": (get_pass_count() - start_pass_count) / len(case.x),
    }


def summarize_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Return each variant's change from `FULL` at the same seed, as a mean over models and seeds.

    Passes and distances change in log percent, and accuracies in points. A spread is the standard
    deviation over seeds.
    """
    runs = runs.assign(passes=100 * np.log(runs.passes)).set_index(["model", "seed", "variant"])
    changes = runs.sub(runs.xs(FULL, level="variant")).drop(FULL, level="variant")
    by_seed = changes.groupby(["variant", "seed"]).mean().groupby("variant")
    summary = by_seed.mean().join(by_seed.std(), rsuffix=" spread")
    by_model = changes.result.groupby(["variant", "model"]).mean().unstack()
    return summary.assign(**{"largest loss": by_model.max(axis=1), "on": by_model.idxmax(axis=1)})


@click.command(help=__doc__)
@click.argument("attack_name", type=click.Choice(["audit", "curve"]))
@click.option(
    "--photographs", required=True, type=Path, help="A directory with one for each class."
)
@click.option("--seeds", default=3)
@click.option("--out", type=Path, help="A CSV file for the single runs.")
def main(attack_name, photographs, seeds, out) -> None:
    rows, variants = [], list_variants(attack_name)
    for name, case in build_cases(photographs).items():
        with open_model(case.model, to_split(case.x, case.y)[0], case.x.device) as model:
            # A stochastic model's curve is a series of audits.
            if model.is_stochastic and attack_name == "curve":
                continue
            # The first search also analyzes the model.
            run_variant(
                attack_name, variants[FULL], model, case._replace(x=case.x[:2], y=case.y[:2]), 0
            )
            for variant, config in variants.items():
                for seed in range(seeds):
                    values = run_variant(attack_name, config, model, case, seed)
                    rows.append({"variant": variant, "model": name, "seed": seed} | values)
        if out:
            pd.DataFrame(rows).to_csv(out, index=False)
    click.echo(summarize_runs(pd.DataFrame(rows)).round(2).to_string())


if __name__ == "__main__":
    main()
