"""Options that several commands share. Their names are fields of `pipeline.request.Request`."""

from collections.abc import Callable
from typing import Any

import click
from click import Context, Parameter

from robvib.utils.registry import ATTACKS

Decorator = Callable[[Any], Any]


def parse_pairs(_context: Context, _option: Parameter, items: tuple[str, ...]) -> dict[str, str]:
    """A click callback that parses the NAME=VALUE `items` of a repeated option."""
    pairs: dict[str, str] = {}
    for item in items:
        name, separator, value = (token.strip() for token in item.partition("="))
        if not separator:
            raise click.BadParameter(f"{item!r} is not NAME=VALUE")
        if pairs.setdefault(name, value) != value:
            raise click.BadParameter(
                f"{name} is given twice, as {pairs[name]} and {value}; for a row with each, write "
                f"{name}={pairs[name]},{value}"
            )
    return pairs


def _join_values(_context: Context, _option: Parameter, items: tuple[str, ...]) -> str | None:
    """Repeating a list option adds to the list."""
    return ",".join(items) if items else None


def _build_list_option(name: str, text: str, required: bool = False) -> Decorator:
    return click.option(
        name, metavar="A,B", help=text, multiple=True, callback=_join_values, required=required
    )


def combine(*options: Decorator) -> Decorator:
    """Return one decorator that adds `options`, in this order in the help text."""

    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def drop_unset(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the `options` that are None, so that they take the library's defaults."""
    return {name: value for name, value in options.items() if value is not None}


defense = _build_list_option(
    "--defense",
    "Names from `robvib list`, timm:NAME, hf:NAME, torchvision:NAME, robustbench:NAME, "
    "zeroshot:NAME, probe:NAME, file.py:factory, package.module:factory, file.py:function of a "
    "NumPy batch, or a checkpoint from `robvib train`.",
    required=True,
)
study_defense = _build_list_option("--defense", "Only these models; stf-bnn also has `stability`.")
dataset = click.option(
    "--dataset",
    help="mnist5k (the default for training), mnist, fashion_mnist, cifar10, cifar100, "
    "imagenet, an .npz file, an image directory, or a CSV file of image names and labels.",
)
image_shape = click.option("--image-shape", metavar="CxHxW", help="Resize a directory's images.")
custom_model = combine(
    click.option(
        "--weights", metavar="FILE", multiple=True, help="Your weights for a model; one each."
    ),
    click.option(
        "--mean",
        metavar="R,G,B",
        help="Normalization that your model expects: one number, or one for each channel.",
    ),
    click.option("--std", metavar="R,G,B", help="The same, with --mean."),
    click.option(
        "--preprocess",
        metavar="NAME",
        help="A resize and crop such as Res256Crop224; timm, for all that a factory's timm model "
        "expects; or none. Default: a pretrained model's own.",
    ),
    click.option(
        "--prompt",
        metavar="TEMPLATE",
        multiple=True,
        help="Text for a zeroshot: model, with {} for the class name; repeat it to average "
        'several. Default: "a photo of a {}."',
    ),
    click.option(
        "--restrict-classes",
        is_flag=True,
        help="Ignore the outputs for classes that the data lacks.",
    ),
)
deployed_model = combine(
    _build_list_option(
        "--surrogate",
        "For a function of a NumPy batch: the PyTorch model that gives its gradients. "
        "--weights then loads into that model.",
    ),
    click.option(
        "--model-version",
        metavar="TEXT",
        multiple=True,
        help="Names a function's weights. Without it, none of its results is reused.",
    ),
    click.option(
        "--max-queries",
        type=int,
        metavar="N",
        help="A function's query limit for each image, in each audit or curve. Default: 5000.",
    ),
)
name = click.option("--name", multiple=True, help="A row's display name; one for each model.")
attacks = _build_list_option(
    "--attacks",
    f"{', '.join(ATTACKS.built_in)}, torchattacks:Class, art:Class, foolbox:Class, "
    "file.py:name or none. Default: fgsm,pgd,audit,curve, and eotpgd for a stochastic model.",
)
sanity_checks = combine(
    click.option("--checks", is_flag=True, help="Also run the standard sanity checks."),
    _build_list_option("--transfer-from", "Also transfer attacks from these models."),
)
metrics = _build_list_option("--metrics", "calibration, corruption, membership.")
threat = combine(
    _build_list_option("--eps", "Radii such as 0.3 or 8/255. Default: the data set's."),
    click.option("--norm", metavar="Linf|L2|L1", help="Default: Linf."),
)
l2_eps = _build_list_option("--l2-eps", "CW's eps values in a Linf run.")
n_test = click.option("--n-test", type=int, metavar="N", help="Use the first N test images.")
seeds = click.option("--seeds", type=int, metavar="K", help="Run seeds 0 to K-1.")
training = combine(
    click.option("--epochs", type=int, help="Training length."),
    click.option("--arch", help="Backbone; see `robvib list`."),
    click.option(
        "--set",
        "settings",
        metavar="NAME=VALUE",
        multiple=True,
        callback=parse_pairs,
        help="Any setting, as beta=0.01, or for one component, as pgd.steps=100. "
        "Several values, as beta=0.01,0.1, give a row each. `robvib list NAME` shows the settings.",
    ),
)
thumbnails = click.option(
    "--thumbnails/--no-thumbnails",
    default=None,
    help="Whether the report and new records show your test images. The output directory "
    "keeps the setting. Default: they do.",
)
device = click.option("--device", help="cpu, cuda or cuda:N. Default: the best present.")
fail_under = click.option(
    "--fail-under",
    metavar="PERCENT",
    help="Exit with 3 if a worst case at the ranked budget is lower, or has no rank.",
)
output = combine(
    click.option("--out", metavar="DIR", help="Default: results."),
    click.option(
        "--max-minutes", type=float, help="Stop after this long with partial tables; exits with 75."
    ),
)
