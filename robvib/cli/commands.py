"""The commands: parse, call the library, print. The library is imported only when one runs."""

from typing import Any

import click

from robvib.cli import options
from robvib.cli.options import drop_unset
lazy from robvib import api
lazy from robvib.cli import listing
lazy from robvib.leaderboards import publish
lazy from robvib.leaderboards.gates.compare import compare as compare_directories
lazy from robvib.models.diagnostics import INFORMATIONAL_FLAGS
lazy from robvib.pipeline.studies.reproduce import reproduce as run_study
lazy from robvib.pipeline.studies.stability import stability as measure_stability
lazy from robvib.pipeline.submission.command import submit as write_submission
lazy from robvib.records.flags import EXPLANATIONS

EXIT_GATE_FAILED = 3


def format_examples(*lines: str) -> str:
    """Format command `lines` as a help epilog. The backspace stops click from wrapping them."""
    return "\n".join(["\b", "Examples:", *(f"  robvib {line}" for line in lines)])


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="robvib")
def robvib() -> None:
    """A robustness benchmark for image classifiers.

    Start with: robvib bench --defense ref_vib_m --attacks fgsm,pgd
    """


@robvib.command(
    epilog=format_examples(
        "bench --defense ref_vib_m --attacks fgsm,pgd",
        "bench --defense timm:resnet18.a1_in1k --dataset my_photos --n-test 50",
        "bench --defense nets.py:resnet --weights resnet.pt --dataset cifar10",
        "bench --defense mine.py:MyDefense,trades --seeds 2 --checks",
        "bench --defense vib_m --set beta=0.001,0.01,0.1 --validation",
    )
)
@options.combine(options.defense, options.dataset, options.attacks, options.metrics)
@options.sanity_checks
@options.combine(options.threat, options.l2_eps, options.n_test, options.seeds, options.training)
@options.combine(options.custom_model, options.deployed_model, options.name, options.image_shape)
@click.option("--validation", is_flag=True, help="Evaluate on held-out images, for tuning.")
@click.option(
    "--save-adversarial",
    is_flag=False,
    flag_value="npz",
    type=click.Choice(["npz", "png"], case_sensitive=False),
    help="Write the adversarial examples as arrays; with png, also as verified image files.",
)
@options.thumbnails
@click.option(
    "--device",
    metavar="A,B",
    help="cpu, cuda or cuda:N; several share the test images. Default: the best present.",
)
@options.combine(options.output, options.fail_under)
def bench(**arguments: Any) -> None:
    """Train, attack and measure models, and write their tables."""
    api.bench(**drop_unset(arguments))


@robvib.command(epilog=format_examples("train --defense trades --dataset mnist --out checkpoints"))
@options.combine(options.defense, options.dataset, options.threat, options.seeds)
@options.combine(options.training, options.image_shape, options.device, options.output)
def train(**arguments: Any) -> None:
    """Fit defenses and write their checkpoints."""
    for path in api.train(**drop_unset(arguments)):
        click.echo(path)


@robvib.command(
    epilog=format_examples("check --defense nets.py:resnet --weights resnet.pt --dataset cifar10")
)
@options.combine(options.defense, options.dataset, options.custom_model, options.image_shape)
@options.combine(options.deployed_model, options.device)
def check(**arguments: Any) -> None:
    """Find setup errors in a trained model. Exits with 1 if one affects the results."""
    diagnostics = api.check(**drop_unset(arguments))
    for name, observations in diagnostics.items():
        click.echo(f"{name}:" if observations else f"{name}: no problems found")
        for flag, observation in observations.items():
            click.echo(f"  {flag}: {EXPLANATIONS[flag]} ({observation})")
    has_errors = any(flags.keys() - INFORMATIONAL_FLAGS for flags in diagnostics.values())
    click.get_current_context().exit(int(has_errors))


@robvib.command(
    epilog=format_examples(
        "report results", "report laptop server --out paper", "report results --eps 0.1"
    )
)
@click.argument("directories", nargs=-1, required=True, metavar="DIR...")
@click.option("--out", metavar="DIR", help="Where to merge and write. Default: the first DIR.")
@click.option(
    "--quote", multiple=True, metavar="PATH", help="A model_info directory or a CSV to quote."
)
@options.combine(options.threat, options.thumbnails)
@click.option(
    "--forget",
    multiple=True,
    type=click.Choice(["eps", "quote"]),
    help="Remove the eps values or the quotes of earlier reports.",
)
@options.fail_under
def report(directories: tuple[str, ...], **arguments: Any) -> None:
    """Build CSV, Markdown, LaTeX and HTML from records. With --eps, read their curves there."""
    publish.report(*directories, **drop_unset(arguments))


@robvib.command(
    epilog=format_examples(
        "compare baseline results",
        "compare baseline results --tolerance 1 --distance-tolerance 5",
        "compare results results --model baseline=trades --out comparison",
    )
)
@click.argument("old")
@click.argument("new")
@click.option(
    "--tolerance",
    metavar="POINTS",
    help="The accepted loss of accuracy, in percentage points. Default: 0.",
)
@click.option(
    "--distance-tolerance",
    metavar="PERCENT",
    help="The accepted loss of median distance, in percent of OLD's. Default: 0.",
)
@click.option(
    "--min-overlap", metavar="PERCENT", help="How many of OLD's images NEW must have. Default: 50."
)
@click.option(
    "--model",
    multiple=True,
    metavar="NAME|OLD_NAME=NEW_NAME",
    help="Compare only these models. Default: every model of OLD.",
)
@click.option("--dataset", metavar="NAME", help="Compare only on this data set.")
@click.option("--eps", metavar="A,B", multiple=True, help="Also read both curves at these budgets.")
@click.option("--norm", metavar="Linf|L2|L1", help="The norm of --eps. Default: Linf.")
@click.option("--out", metavar="DIR", help="For comparison.html, .md and .json. Default: NEW.")
def compare(old: str, new: str, eps: tuple[str, ...], **arguments: Any) -> None:
    """Compare two results directories, image by image. Exits with 3 on a regression.

    It also exits with 3 if NEW is partial, unranked or more weakly attacked than OLD.
    """
    comparison = compare_directories(old, new, eps=",".join(eps), **drop_unset(arguments))
    click.get_current_context().exit(0 if comparison.passed else EXIT_GATE_FAILED)


@robvib.command(
    epilog=format_examples(
        "submit --defense nets.py:resnet --weights resnet.pt --dataset cifar10 --dry-run",
        "submit --defense nets.py:resnet --weights resnet.pt --dataset cifar10 --id Name2027Title",
    )
)
@options.defense
@click.option("--dataset", required=True, help="cifar10, cifar100 or imagenet.")
@click.option("--threat", "--norm", metavar="Linf|L2|corruptions", help="Default: Linf.")
@click.option(
    "--dry-run",
    is_flag=True,
    help="Check the model and its export, estimate the time, and write a marked sample entry.",
)
@click.option("--id", "entry_id", help="The entry's file name, such as Author2027Title.")
@click.option("--title", help="The paper's title.")
@click.option("--authors")
@click.option("--link")
@click.option("--venue")
@click.option("--architecture")
@click.option("--additional-data", is_flag=True, help="The model trained on extra data.")
@options.combine(options.custom_model, options.n_test, options.training)
@options.combine(options.device, options.output)
def submit(**arguments: Any) -> None:
    """Write a RobustBench entry, weights and model definition. Uploads nothing."""
    path = write_submission(**drop_unset(arguments))
    click.echo(f"Wrote {path}" + ", a sample that is not a result" * arguments["dry_run"])


@robvib.command(
    epilog=format_examples(
        "reproduce ref-vib-mnist --dry-run",
        "reproduce ref-vib-cifar10 --seeds 1 --n-test 1000 --device cuda:0,cuda:1",
    )
)
@click.argument("study", metavar="ref-vib-mnist|ref-vib-cifar10|stf-bnn")
@click.option("--dry-run", is_flag=True, help="List the jobs, and which are done.")
@options.study_defense
@click.option("--dataset", help="Other data than the paper's.")
@options.combine(options.attacks, options.metrics, options.threat, options.n_test, options.seeds)
@options.training
@click.option("--device", metavar="A,B", help="One worker for each, as cuda:0,cuda:1.")
@click.option("--workers-per-model", type=int, metavar="K", help="They share its test images.")
@click.option("--slurm", is_flag=True, help="Run the jobs on a Slurm cluster.")
@click.option(
    "--sbatch",
    metavar="NAME=VALUE",
    multiple=True,
    callback=options.parse_pairs,
    help="An sbatch option, as partition=gpu; implies --slurm.",
)
@options.output
def reproduce(study: str, slurm: bool, sbatch: dict[str, str], **arguments: Any) -> None:
    """Run a paper's study; options override its defaults."""
    run_study(study, slurm=sbatch if slurm or sbatch else None, **drop_unset(arguments))


@robvib.command(epilog=format_examples("stability --dataset fashion_mnist"))
@click.option("--dataset", help="Default: fashion_mnist.")
@options.combine(options.seeds, options.training, options.device, options.output)
def stability(**arguments: Any) -> None:
    """Retrain one layer at a time, in five MLPs, and compare its new and old weights."""
    measure_stability(**drop_unset(arguments))


@robvib.command("list", epilog=format_examples("list", "list trades", "list torchattacks:MIFGSM"))
@click.argument("name", required=False)
def list_components(name: str | None) -> None:
    """Show the defenses, attacks, metrics and data sets, or the settings of one."""
    click.echo(listing.format_settings(name) if name else listing.format_catalog())
