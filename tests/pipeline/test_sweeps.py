"""Several values of a setting give a row each."""

from pathlib import Path

import pytest

import robvib
from robvib import RobvibError
from robvib.pipeline.planner import build_plan
from robvib.pipeline.request import Request

FAST_OPTIONS = {"arch": "mlp", "epochs": 1}


def list_variant_titles(defense, data, **settings):
    plan = build_plan(Request(defense, data, attacks="none", settings=settings))
    return [entry.display_name for entry in plan.entries]


def test_sweep_is_product_of_settings_that_each_defense_has(synthetic_file):
    assert list_variant_titles(
        "vib_m,baseline", synthetic_file, beta="0.1, 0.10,1/2", lr=[0.1, 0.2]
    ) == [
        *(f"vib_m [beta={beta}, lr={lr}]" for beta in (0.1, 0.5) for lr in (0.1, 0.2)),
        *("baseline [lr=0.1]", "baseline [lr=0.2]"),
    ]
    assert len(list_variant_titles("stf_bnn", synthetic_file, layer="0,1")) == 2
    assert len(list_variant_titles("ref_vib_m", synthetic_file, reference="baseline,vib_m")) == 2


def test_list_valued_setting_is_not_swept(synthetic_file):
    class Wide(robvib.Defense):
        class Settings(robvib.Recipe):
            widths: tuple[int, ...] = (8,)
            text: str = ""

    assert list_variant_titles(Wide, synthetic_file, widths=[4, 4], text="a,b") == ["Wide"]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"beta": "0.1,much"}, "'much' is not a number"),
        ({"epochs": range(1, 12), "latent": range(1, 11)}, "110 rows of vib_m; the limit is 100"),
    ],
)
def test_invalid_sweep_is_rejected_during_planning(settings, message, synthetic_file):
    with pytest.raises(RobvibError, match=message):
        list_variant_titles("vib_m", synthetic_file, **settings)


def test_sweep_is_ranked_and_plotted_and_suggests_validation(synthetic_file, run):
    command = "bench --defense vib_m --arch mlp --epochs 1 --eps 0.05 --attacks audit --n-test 20"
    exit_code, stdout, stderr = run(command, "--dataset", synthetic_file, "--set", "beta=0.001,0.1")
    assert exit_code == 0 and "--validation" in stderr
    assert "VIB-M [beta=0.001]" in stdout and "VIB-M [beta=0.1]" in stdout
    robvib.report("results")
    assert Path("results/figures/blobs_tradeoff_vib_m.pdf").exists()


def test_variants_with_same_weights_get_separate_checkpoints(synthetic_file):
    paths = robvib.train("vib_r", synthetic_file, settings={"draws": "2,3"}, **FAST_OPTIONS)
    assert [robvib.Defense.load(path).settings.draws for path in paths] == [2, 3]
