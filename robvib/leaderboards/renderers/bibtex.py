"""BibTeX entries for the defenses, attacks, toolkits and data sets that the records name."""

import re
from collections.abc import Iterator
from importlib.resources import files

from robvib.leaderboards.analysis.leaderboard import Leaderboard

# An entry is cited if a name from `_iter_names` matches the pattern for its category.
CITATION_PATTERNS = {
    "qian2021learning": {"method": r".*\bREF\b.*"},
    "alemi2017deep": {"method": r".*\bVIB\b.*"},
    "belghazi2018mutual": {"method": r"(VIB-M.*|REF-VIB\+(\(no REF\))?)"},
    "lei2021spatial": {"method": "STF-BNN.*", "kind": "stability"},
    "madry2018towards": {"method": r".*\bPGD\b.*", "attack": "(eot)?pgd"},
    "zhang2019theoretically": {"method": "TRADES"},
    "wang2020improving": {"method": "MART"},
    "dejorge2022make": {"method": "N-FGSM"},
    "gal2016dropout": {"method": "MC.dropout"},
    "lakshminarayanan2017simple": {"method": "Deep ensemble"},
    "guo2017calibration": {"method": "Temperature scaling", "kind": "calibration"},
    "goodfellow2015explaining": {"attack": "fgsm"},
    "carlini2017towards": {"attack": "cw"},
    "athalye2018obfuscated": {"attack": "(eotpgd|audit|curve)"},
    "andriushchenko2020square": {"attack": "(autoattack|audit|curve|square)"},
    "croce2020reliable": {"attack": "autoattack"},
    "carlini2019evaluating": {"kind": "checks"},
    "hendrycks2019benchmarking": {"kind": "corruption.*"},
    "zarifzadeh2024low": {"attack": "rmia"},
    "kim2020torchattacks": {"toolkit": "torchattacks"},
    "nicolae2018adversarial": {"toolkit": "adversarial-robustness-toolbox"},
    "rauber2020foolbox": {"toolkit": "foolbox"},
    "croce2021robustbench": {"source": "robustbench:.*"},
    "lecun1998gradient": {"data": "mnist(5k)?"},
    "xiao2017fashion": {"data": "fashion_mnist"},
    "krizhevsky2009learning": {"data": "cifar100?"},
}


def _iter_names(leaderboard: Leaderboard) -> Iterator[tuple[str, str]]:
    yield "data", leaderboard.data.name
    for model in (results.model for results in leaderboard.accuracies):
        # The label of a model that was trained elsewhere is arbitrary.
        yield ("method", model.label) if model.training else ("source", model.defense)
    for record in (
        record for record in leaderboard.records if not (record.error or record.is_pending)
    ):
        yield from (("kind", record.kind), ("attack", str(getattr(record.job, "attack", ""))))
        yield from (("attack", each.attack) for each in record.figures if each.value is not None)
        yield from (("toolkit", toolkit) for toolkit in record.versions)


def render_bibtex(leaderboards: list[Leaderboard]) -> str:
    """The entries of `templates/references.bib` that `leaderboards` must cite."""
    names = {pair for leaderboard in leaderboards for pair in _iter_names(leaderboard)}
    library = files("robvib.leaderboards").joinpath("templates/references.bib").read_text()
    entries = {re.split("[{,]", entry)[1]: entry for entry in library.strip().split("\n\n")}
    return "\n".join(
        entries[key] + "\n"
        for key, patterns in CITATION_PATTERNS.items()
        if any(c in patterns and re.fullmatch(patterns[c], name, re.I) for c, name in names)
    )
