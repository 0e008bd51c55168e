"""The mean corruption error, and RobustBench's table of single corruptions."""

from itertools import product
from pathlib import Path
from statistics import fmean

import pandas as pd

from robvib.data.corruptions import SEVERITIES
from robvib.utils.files import create_lock
from robvib.utils.manifest import OutputManifest

# AlexNet's mean error over the severities on RobustBench's 5,000 ImageNet-C images, computed from
# RobustBench's table of single corruptions, and in the order of its columns.
ALEXNET_ERRORS = {
    "shot_noise": 0.88832,
    "motion_blur": 0.78724,
    "snow": 0.868,
    "pixelate": 0.71856,
    "gaussian_noise": 0.8816,
    "defocus_blur": 0.82204,
    "brightness": 0.55848,
    "fog": 0.82364,
    "zoom_blur": 0.79572,
    "frost": 0.83148,
    "glass_blur": 0.8308,
    "impulse_noise": 0.91724,
    "contrast": 0.85432,
    "jpeg_compression": 0.6068,
    "elastic_transform": 0.64804,
}
CORRUPTION_COLUMNS = tuple(ALEXNET_ERRORS)
# All corruptions entries of a data set share this file.
TABLE_NAME = "unaggregated_results.csv"


def _index_accuracies(results: pd.DataFrame) -> dict[str, float]:
    return results[results.metric == "accuracy"].set_index("attack").value.to_dict()


def compute_mce(results: pd.DataFrame) -> float:
    """The mean corruption error in percent: each corruption's error relative to AlexNet's."""
    accuracies = _index_accuracies(results)
    return fmean(
        (100 - accuracies[f"corruption:{name}"]) / error for name, error in ALEXNET_ERRORS.items()
    )


def add_table_row(
    directory: Path, manifest_path: Path, entry_id: str, results: pd.DataFrame
) -> None:
    """`TABLE_NAME` has accuracies in [0, 1], under headers of corruptions and severities."""
    percentages = _index_accuracies(results)
    fractions = {
        (name, str(severity)): round(percentages[f"corruption:{name}:{severity}"] / 100, 6)
        for name, severity in product(CORRUPTION_COLUMNS, SEVERITIES)
    }
    table = pd.DataFrame(fractions, index=[entry_id])
    # Checked again, since the table may have been edited or extended during the evaluation.
    with create_lock(manifest_path):
        manifest = OutputManifest(directory, manifest_path)
        if manifest.is_unmodified(TABLE_NAME):
            others = pd.read_csv(directory / TABLE_NAME, header=[0, 1], index_col=0, dtype=str)
            table = pd.concat([others[others.index.astype(str) != entry_id], table])
        manifest.write_file(TABLE_NAME, table.to_csv().encode())
