"""The description of the evaluation that a paper needs, generated from the records."""

from collections import defaultdict

from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.training import list_hardware
from robvib.leaderboards.tables.model import format_range
from robvib.leaderboards.tables.wording import join_words
from robvib.records.outcomes import select_with_outcomes
from robvib.records.record import AttackRecord, FixedEpsilonRecord
from robvib.utils.notation import format_epsilon


def _list_hardware(leaderboard: Leaderboard) -> list[str]:
    return list_hardware(record.hardware for record in leaderboard.records)


def _list_releases(leaderboard: Leaderboard) -> list[str]:
    return sorted({release for results in leaderboard.accuracies for release in results.releases})


def describe_provenance(leaderboard: Leaderboard) -> str:
    """A table's note of seeds, epochs, hardware and releases."""
    settings = [r.model.settings for r in leaderboard.accuracies if r.model.training]
    epochs = [each["epochs"] for each in settings if "epochs" in each]
    sentences = [f"Seeds: {format_range([len(seeds) for seeds in leaderboard.rows.values()])}."]
    sentences += [f"Epochs: {format_range(epochs)}."] if epochs else []
    sentences += [f"Hardware: {'; '.join(_list_hardware(leaderboard))}."]
    return " ".join([*sentences, f"Release: robvib {', '.join(_list_releases(leaderboard))}."])


def _describe_parameters(record: AttackRecord) -> str:
    toolkits = [f"{k} {v}" for k, v in record.versions.items() if k not in ("robvib", "torch")]
    phrases = (toolkits or [f"robvib {record.versions['robvib']}"]) + record.details.phrases
    if (eot_samples := record.job.parameters.get("calls", 1)) > 1:
        phrases.append(f"each gradient averaged over {eot_samples} forward passes")
    return ", ".join(phrases)


def _describe_attacks(leaderboard: Leaderboard) -> list[str]:
    groups: dict[tuple[str, str, str], set[float]] = defaultdict(set)
    for record in select_with_outcomes(leaderboard.attack_records):
        key = record.job.attack, _describe_parameters(record), record.job.norm
        groups[key] |= {record.job.eps} if isinstance(record, FixedEpsilonRecord) else set()
    descriptions = []
    for (attack, parameters, norm), epsilons in sorted(groups.items()):
        listed = join_words([*map(format_epsilon, sorted(epsilons))])
        threat = f"at {norm} eps {listed}" if epsilons else f"in {norm}"
        descriptions.append(f"{leaderboard.get_attack_title(attack)} ({parameters}) {threat}")
    return descriptions


def _describe_changes(leaderboard: Leaderboard) -> list[str]:
    trained, loaded = list[str](), list[str]()
    for results, *_ in leaderboard.rows.values():
        if settings := results.format_settings(results.changed_settings):
            group = trained if results.model.training else loaded
            group.append(f"{results.model.label} with {join_words(settings)}")
    groups = {"In place of the methods' defaults, we trained": trained, "We loaded": loaded}
    return [f"{opening} {'; '.join(group)}." for opening, group in groups.items() if group]


def describe_evaluation(leaderboard: Leaderboard) -> str:
    """One paragraph on the data, seeds, training settings, attacks and statistics."""
    counts = sorted({len(seeds) for seeds in leaderboard.rows.values()})
    releases, hardware = _list_releases(leaderboard), _list_hardware(leaderboard)
    sentences = [
        f"We evaluated {leaderboard.test_set_description} of {leaderboard.data.name} with robvib "
        f"{join_words(releases)}, on {join_words(hardware)}.",
        f"Cells give the mean and standard deviation over {' or '.join(map(str, counts))} seeds."
        if counts != [1]
        else "Each model has one seed.",
    ]
    sentences += _describe_changes(leaderboard)
    if attacks := _describe_attacks(leaderboard):
        sentences += [
            f"The attacks were {'; '.join(attacks)}.",
            "Each adversarial example was checked to lie inside its budget and [0, 1], and was "
            "verified in float32.",
            "The worst case counts an image only if it is classified correctly and no attack "
            "on that model found an adversarial example at that or a smaller budget.",
            "The intervals of accuracies are 95% Wilson intervals over images.",
        ]
    if leaderboard.curves:
        sentences.append(
            "The median distance is over each image's smallest perturbation distance from any "
            "attack, with misclassified images counting as 0."
        )
    curves = (c for rows in leaderboard.curves.values() for row in rows.values() for c in row)
    if slack := max((curve.slack for curve in curves), default=0):
        sentences.append(
            "Further search is estimated to lower a model's distances by at most "
            f"{round(100 * slack, 2):g}% (the search slack), and a difference within that model's "
            "slack decides no rank or test."
        )
    if partial := [n for n, seeds in leaderboard.rows.items() if any(r.is_partial for r in seeds)]:
        sentences.append(
            f"The evaluation was unfinished for {join_words(partial)}, so the values flagged "
            "partial are upper bounds on the first n images, and have no rank."
        )
    sample_counts = [r.model.draws for r in leaderboard.accuracies if r.model.draws]
    if attacks and sample_counts:
        selection, scoring = (
            " or ".join(map(str, sorted({each[key] for each in sample_counts})))
            for key in ("selection", "scoring")
        )
        sentences.append(
            f"For stochastic models, each image's strongest candidate was selected on {selection} "
            f"forward passes and evaluated on {scoring} independent ones."
        )
    return " ".join(sentences)
