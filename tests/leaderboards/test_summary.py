"""The sentences that open the report."""

import re
from pathlib import Path

import numpy as np

from helpers.record_builder import RecordBuilder
from robvib.leaderboards.analysis.leaderboard import build_leaderboards
from robvib.leaderboards.publish import publish_results
from robvib.leaderboards.renderers import summary
from robvib.records.accuracies import compute_accuracies
from robvib.records.model_results import group_records, read_records


def summarize():
    """The text of each finding by its topic, and the caveats."""
    accuracies = {r: compute_accuracies(r) for r in group_records(read_records([Path("r")]))}
    actual = summary.build_summary(build_leaderboards(accuracies))
    (findings,) = actual.findings.values()
    return {finding.topic: finding.text for finding in findings}, actual.caveats


def test_one_model_gets_its_result_and_interval():
    RecordBuilder("mine").attack("audit", 50)
    findings, caveats = summarize()
    assert findings == {
        "Worst case at Linf eps 0.2": "mine classifies 50.00% (95% interval 40.38% to 59.62%) of "
        "the images correctly under attack, and 100.00% without an attack."
    }
    assert caveats == [summary.UPPER_BOUND_CAVEAT]


def test_a_lead_is_called_significant_only_if_its_test_is():
    for name, correct_count in {"first": 60, "close": 59, "far": 20}.items():
        RecordBuilder(name).attack("audit", correct_count)
    RecordBuilder("suspect").attack("audit", 99, flags=["masked"])
    findings, caveats = summarize()
    (text,) = findings.values()
    assert text.startswith("Of 3 ranked rows, first ranks first. It classifies 60.00%")
    assert "does not differ significantly from close, but is better than far." in text
    assert "3 pairs, 2 differ" in text and text.endswith("There is no rank for suspect.")
    assert "suspect" in caveats[0] and "masked" in caveats[0]
    assert summary.SINGLE_MODEL_CAVEAT in caveats


def test_unranked_results_are_not_presented_as_results():
    RecordBuilder("stopped").attack("audit", 30, stopped_at=40)
    (text,) = summarize()[0].values()
    assert text.startswith("stopped has no rank") and "on the first 40 images" in text
    RecordBuilder("crashed").attack("audit", 0, error="out of memory")
    (text,) = summarize()[0].values()
    assert text.startswith("There is no rank for") and "%" not in text


def test_a_failed_row_is_not_summarized_as_zero():
    for name in ("a", "b"):
        RecordBuilder(name).attack("audit", 0)
    assert [*summarize()[0].values()] == ["No row classifies any image correctly under attack."]
    RecordBuilder("crashed").attack("audit", 0, error="out of memory")
    (text,) = summarize()[0].values()
    assert "shares rank 1" in text and text.endswith("no rank for crashed.")


def test_page_and_markdown_open_with_the_same_sentences():
    RecordBuilder("mine").attack("audit", 50).save_curve(np.linspace(0.101, 0.3, 100))
    publish_results(Path("r"), with_documents=True)
    findings, caveats = summarize()
    assert (
        "a perturbation of 0.1997 (95% interval 0.1794 to 0.2)" in findings["Median Linf distance"]
    )
    page = re.search(r"<main>(.*?)<nav", Path("r/report.html").read_text(), re.S)[1]
    markdown = Path("r/report.md").read_text().partition("\n## toy")[0]
    assert all(text in page and text in markdown for text in [*findings.values(), *caveats])
