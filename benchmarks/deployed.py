"""Audit an int8 copy of a model through a NumPy function, beside Square Attack on that function.

python benchmarks/deployed.py --model nets.py:small --dataset mnist --eps 0.3 --n-test 200
"""

import copy
import time
import warnings
from collections.abc import Callable

import click
import numpy as np
import torch
from pyautoattack.square import SquareAttack
from torch import Tensor, nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

import robvib
from robvib.loaders.factory import call_factory
from robvib.utils.notation import parse_number
from robvib.utils.passes import PASS_COUNTS, QUERIES, get_pass_count

type BatchFunction = Callable[[np.ndarray], np.ndarray]
CALIBRATION_IMAGE_COUNT, SQUARE_QUERIES = 512, 5000
METHODS = ("float", "scores", "labels", "no-surrogate", "square")


def quantize_model(model: nn.Module, x: Tensor) -> BatchFunction:
    """Return `model` with int8 weights, activations and kernels, calibrated on the images `x`."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        observed = quantize_fx.prepare_fx(
            copy.deepcopy(model).eval(), get_default_qconfig_mapping("x86"), (x[:1],)
        )
        observed(x)
        quantized = quantize_fx.convert_fx(observed)
    return lambda images: quantized(torch.from_numpy(images)).numpy()


def run_square_attack(function: BatchFunction, x: Tensor, y: Tensor, eps: float) -> np.ndarray:
    """Return the mask of the images that survive Square Attack with AutoAttack's settings."""

    def predict(images: Tensor) -> Tensor:
        PASS_COUNTS.update({"forward": len(images), QUERIES: len(images)})
        return torch.from_numpy(function(images.numpy()))

    attack = SquareAttack(
        predict, eps=eps, n_queries=SQUARE_QUERIES, resc_schedule=False, device="cpu"
    )
    return ((predict(attack.perturb(x, y)).argmax(1) == y) & (predict(x).argmax(1) == y)).numpy()


@click.command(help=__doc__)
@click.option("--model", "spec", required=True, help="file.py:factory")
@click.option("--dataset", required=True)
@click.option("--eps", required=True, type=parse_number, help="In Linf.")
@click.option("--n-test", default=200)
@click.option("--methods", default=",".join(METHODS), show_default=True)
def main(spec: str, dataset: str, eps: float, n_test: int, methods: str) -> None:
    model, data = call_factory(spec), robvib.load_dataset(dataset)
    function = quantize_model(model, data.train[:CALIBRATION_IMAGE_COUNT].x)
    x, y = data.test[:n_test].x, data.test[:n_test].y
    audited = {
        "float": (model, None),
        "scores": (function, model),
        "labels": (lambda images: function(images).argmax(1), model),
        "no-surrogate": (function, None),
    }
    for method in methods.split(","):
        start_counts, start_time, flags = PASS_COUNTS.copy(), time.process_time(), {}
        if method == "square":
            survived = run_square_attack(function, x, y, eps)
        else:
            evaluated, surrogate = audited[method]
            result = robvib.audit(evaluated, x, y, eps, surrogate=surrogate, device="cpu")
            survived, flags = result.survived, result.flags
        counts = PASS_COUNTS - start_counts
        click.echo(
            f"{method}: {100 * survived.mean():.1f}% in {time.process_time() - start_time:.1f} s "
            f"of CPU time; {get_pass_count(counts) / len(x):.0f} passes an image, of which "
            f"{counts[QUERIES] / len(x):.0f} queries; {flags or 'no flags'}"
        )


if __name__ == "__main__":
    main()
