"""Warning flags that remove the rank of a row, and attacks that are not applicable."""

import pandas as pd
import pytest

import robvib
from helpers.record_builder import RecordBuilder, read_table
from helpers.synthetic import get_flags


@pytest.mark.parametrize("warning_flag", ["masked", "unconverged", "survives_unlimited_budget"])
def test_warning_flag_is_cleared_by_reliable_run_or_zero_accuracy(warning_flag):
    RecordBuilder("flagged").attack("audit", 50, flags=[warning_flag]).attack(
        "audit", 0, error="x", steps=1
    )
    RecordBuilder("rerun").attack("audit", 40, flags=[warning_flag]).attack("audit", 50, steps=1)
    RecordBuilder("zero").attack("audit", 50, flags=[warning_flag]).attack("pgd", 0)
    results = robvib.report("r")
    assert read_table("leaderboard")[["Rank", "Worst", "Flags"]].T.to_dict("list") == {
        "rerun": ["1", "40.00", ""],
        "zero": ["2", "0.00", ""],
        "flagged": ["", "50.00", warning_flag],
    }
    audits = results[results.attack == "audit"].set_index("method")
    assert audits.note["rerun"] == "worst of 2 runs" and audits["flags"]["zero"] == warning_flag


@pytest.mark.parametrize(
    "audit_options, expected_flags",
    [
        ({"unmasks": True}, ""),
        ({}, "masked"),
        ({"unmasks": True, "flags": ["unconverged"]}, "masked unconverged"),
        ({"unmasks": True, "error": "crashed"}, "masked"),
        ({"unmasks": True, "eps": 0.1}, "masked"),
    ],
)
def test_only_reliable_bpda_attack_at_same_threat_clears_masked_flag(audit_options, expected_flags):
    RecordBuilder().attack("autoattack", 60, flags=["masked"]).attack("audit", 30, **audit_options)
    robvib.report("r")
    row = read_table("leaderboard").loc["m"]
    assert (row.Rank, row.Flags) == ("" if expected_flags else "1", expected_flags)


def test_inapplicable_attack_has_no_value_and_does_not_affect_rank():
    not_applicable = {"flags": ["not_applicable"], "error": "no gradient"}
    builder = (
        RecordBuilder().attack("fgsm", 0, 0.1, **not_applicable).attack("fgsm", 0, **not_applicable)
    )
    builder.attack("audit", 30)
    RecordBuilder("unattacked").attack("fgsm", 0, **not_applicable)
    results = robvib.report("r")
    assert read_table("leaderboard")[["Rank", "FGSM", "Worst", "Flags"]].T.to_dict("list") == {
        "m": ["1", "n/a", "30.00", ""],
        "unattacked": ["", "n/a", "n/a", "not_applicable"],
    }
    assert read_table("worst").loc["m"].tolist() == ["100.00", "n/a", "30.00"]
    small_eps_rows = results[results.eps == 0.1]
    assert pd.isna(small_eps_rows.value).all() and get_flags(small_eps_rows, "worst") == {
        "not_applicable"
    }
    assert set(small_eps_rows.note) == {"not applicable: no gradient"}
