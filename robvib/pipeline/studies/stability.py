"""Layer stability: the cosine similarity of a layer's weights before and after retraining it alone.

The layer is reinitialized and all others are frozen. Source: "Spatial-Temporal-Fusion BNN:
Variational Bayesian Feature Layer".
"""

from typing import Any

import pandas as pd
import torch.nn.functional as F
from torch import Tensor

from robvib import statistics
from robvib.defenses.base import Defense
from robvib.defenses.ref_vib.models import Baseline
from robvib.evaluators.clean import evaluate_clean_accuracy
from robvib.loaders.entry import ModelEntry
from robvib.nets.layers import list_weight_layers
from robvib.pipeline.context import open_context
from robvib.pipeline.output import prepare_output_directory, publish_plan_results
from robvib.pipeline.plan import Plan
from robvib.pipeline.planner import build_plan
from robvib.pipeline.request import Request
from robvib.records import Figure
from robvib.training.objective import StaticObjective
from robvib.training.recipe import Recipe, Task
from robvib.training.trainer import Trainer
from robvib.utils.progress import track_progress
from robvib.utils.seeding import fork_seeded_rng
from robvib.utils.stopping import handle_stops

# The record kind, and the name that selects this experiment in a study's `--defense`.
STABILITY = "stability"
DEFAULT_OPTIONS: dict[str, Any] = {"arch": "mlp", "seeds": 5, "epochs": 10}


class LayerSettings(Recipe):
    layer: str = ""


class RetrainedLayer(Defense[LayerSettings]):
    """The trained baseline, with one layer reinitialized and retrained."""

    name = "retrained_layer"
    Settings = LayerSettings

    def prerequisites(self) -> list[Defense]:
        return [self.inherited(Baseline)]

    def train(self, module: Any, trainer: Trainer, task: Task, prerequisites: list[Any]) -> None:
        module.load_state_dict(prerequisites[0].state_dict())
        layer = module.eval().requires_grad_(False).get_submodule(self.settings.layer)
        # With the baseline's random stream, the first layer would get the same initial weights.
        with fork_seeded_rng("fresh layer", self.seed):
            layer.requires_grad_(True).reset_parameters()
        trainer.run(StaticObjective(module), self.settings)


def compute_unit_cosines(before: Tensor, after: Tensor) -> Tensor:
    """Return each output unit's cosine similarity between two weights of shape (units, ...)."""
    return F.cosine_similarity(before.detach().flatten(1), after.detach().flatten(1)).cpu()


def build_stability_request(dataset: Any, **options: Any) -> Request:
    """Return the request that trains the baselines. An option that is None takes its default."""
    options = DEFAULT_OPTIONS | {name: v for name, v in options.items() if v is not None}
    # A separate name keeps the tables from showing it as a variant of a study's baseline.
    options |= {"attacks": "none", "name": f"{options['arch']} net"}
    return Request.from_options("baseline", dataset, **options)


def measure_stability(plan: Plan, entry: ModelEntry, seed_index: int) -> list[str]:
    """Retrain each layer of the baseline `entry`, and save the records. A job's `Action`."""
    baseline = entry.copy_unfitted(seed_index)
    with open_context(plan, entry, seed_index) as context:
        module, metric_values, arrays = context.model.adapted_module, [], {}
        layer_names = list_weight_layers(module, plan.test.shape)
        for layer_number, name in enumerate(track_progress(layer_names, "layers"), 1):
            defense = baseline.inherited(RetrainedLayer, layer=name)
            retrained = defense.fit_task(plan.get_task(), plan.runtime).module
            weights = [m.get_parameter(f"{name}.weight") for m in (module, retrained)]
            arrays[name] = cosines = compute_unit_cosines(*weights).numpy()
            # The interval needs non-negative values, so [-1, 1] is shifted to [0, 2].
            mean, low, high = statistics.estimate_mean(cosines + 1, high=2)
            estimate, title = (mean - 1, low - 1, high - 1), f"Layer {layer_number}"
            value = Figure("layer_stability", *estimate, len(cosines), column=title, note=title)
            metric_values.append(value)
        evaluate_clean_accuracy(context).save(plan.output_directory)
        record = context.build_record(STABILITY, {}, arrays=arrays, figures=metric_values)
        record.save(plan.output_directory)
    return []


def stability(dataset: Any = "fashion_mnist", **options: Any) -> pd.DataFrame:
    """Write the layer-stability table and plot, and return its rows. `options` are `bench`'s."""
    plan = prepare_output_directory(build_plan(build_stability_request(dataset, **options)))
    with handle_stops(plan.runtime.deadline):
        try:
            for seed_index in track_progress(range(plan.request.seeds), "networks"):
                measure_stability(plan, plan.entries[0], seed_index)
        finally:
            results = publish_plan_results(plan)
    return results[results.metric == "layer_stability"].reset_index(drop=True)
