"""The sentences below a ranked table: its metrics, its ranking rule and its ties."""

from robvib.leaderboards.analysis.metrics import MetricRanking
from robvib.records.curves import GRID_MEDIAN_DESCRIPTION

CLEAN_NOTE = (
    "Clean is the percentage of unperturbed images that are classified correctly; higher is "
    "better. Rows are ranked by it alone, which says nothing about robustness."
)
WORST_CASE_NOTE = (
    "Worst is the percentage of images that are classified correctly under all attacks together; "
    "higher is better. An attack's column is the accuracy under that attack alone."
)
MEDIAN_NOTE = (
    "Median distance is the perturbation that makes half of the images misclassified; higher is "
    "better."
)
WORST_CASE_RULE = "Rows are ranked by Worst{}, and only if the audit or AutoAttack ran at this eps."
TIE_BREAK_RULE = ", equal values by their median distance if each has one"
MEDIAN_RULE = "Rows are ranked by their median distance, and only if the curve ran on them."
GRID_NOTE = f"For a stochastic model, the median distance is {GRID_MEDIAN_DESCRIPTION}."
SLACK_NOTE = "Median distances that differ by less than the search slack share a rank."
SAMPLING_NOTE = (
    "A stochastic model is scored on new samples, so its Worst can exceed an attack's value by "
    "chance."
)
INTERVAL_NOTE = "CI stands for confidence interval."
SEEDS_NOTE = "With several seeds, a cell is the mean ± the standard deviation."
TIES_NOTE = (
    "Tied ranks spans the rows whose {} does not differ significantly from this row's, and is "
    "empty if there are none."
)
PAIRED_TEST = (
    "The tests are paired on the images, at a false discovery rate of 5%, and can separate rows "
    "whose intervals overlap."
)
UNPAIRED_TEST = (
    "The tests use the intervals and the seeds, at a false discovery rate of 5%; values with "
    "neither count as tied."
)
SINGLE_MODEL_NOTE = "With one trained model in a row, a test compares models, not their methods."
NEXT_ROW_NOTE = "p vs next is the adjusted p-value against the row below."

HIGHER, LOWER = "higher is better", "lower is better"
# By the `metric` of a `Figure`. Each follows the name of its column.
METRIC_DESCRIPTIONS = {
    "top5_accuracy": f"is the percentage of images whose class is among the top five; {HIGHER}",
    "ece": "is the expected calibration error, the mean gap between confidence and accuracy in "
    f"percentage points; {LOWER}",
    "nll": f"is the negative log-likelihood of the true class; {LOWER}",
    "brier": f"is the squared error of the predicted probabilities; {LOWER}",
    "ood_auroc": "is the probability that an out-of-distribution image gets a more uncertain "
    f"prediction than a test image; 0.5 is chance, and {HIGHER}",
    "mia_auc": "is the probability that the strongest attack scores a training image above an "
    f"unseen one; 0.5 means no leak, and {LOWER}",
    "mia_balanced_accuracy": "is the percentage of images that it identifies correctly as "
    f"training images or unseen ones; 50 means no leak, and {LOWER}",
    "mia_tpr_at_1pct_fpr": "is the true-positive rate: the percentage of training images that it "
    f"finds while it wrongly reports 1% of the unseen ones; {LOWER}",
    "mia_tpr_at_0.1pct_fpr": f"is the same at a false-positive rate of 0.1%; {LOWER}",
}
# By record kind, for the columns that `METRIC_DESCRIPTIONS` lacks.
CORRUPTION_DESCRIPTION = (
    "Accuracy is the percentage of corrupted images that are classified correctly, and each "
    f"corruption's column is its mean over five severities; {HIGHER}."
)
KIND_DESCRIPTIONS = {
    "corruption": CORRUPTION_DESCRIPTION,
    "corruption_generated": CORRUPTION_DESCRIPTION,
    "stability": "Each value is the cosine between a layer's weights before and after it was "
    "retrained alone; a higher one means a more stable layer.",
}


def describe_direction(ranking: MetricRanking) -> str:
    """As `ECE, lower is better`."""
    return f"{ranking.rank_column}, {LOWER if ranking.is_ascending else HIGHER}"


def explain_metric(kind: str, ranking: MetricRanking) -> list[str]:
    """What the columns of the record kind `kind` mean, its ranking rule, and why it has gaps."""
    metrics = {column: each.metric for column, each in ranking.columns.items()}
    sentences = [
        f"{column} {METRIC_DESCRIPTIONS[metric]}."
        for column, metric in metrics.items()
        if metric in METRIC_DESCRIPTIONS
    ]
    if len(sentences) < len(metrics):
        sentences.insert(0, KIND_DESCRIPTIONS.get(kind, ranking.description))
    if ranking.rank_column:
        rule = f"Rows are ranked by {ranking.rank_column} alone, "
        rule += "lowest first." if ranking.is_ascending else "highest first."
    else:
        rule = "Rows are not ranked, because this metric names no column to rank by."
    reasons = [
        f"A value is {'' if reason.startswith('not applicable') else 'missing: '}{reason}."
        for reason in ranking.missing_reasons
        if reason
    ]
    return [*filter(None, [" ".join(sentences).strip(), rule]), *reasons]
