"""Each row's weakest images with their adversarial examples, for the gallery and the figure."""

import textwrap
from dataclasses import dataclass, replace

import numpy as np
lazy from matplotlib.figure import Figure

from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.plots.line_plot import WIDTH
from robvib.records import images
from robvib.records.model_results import ModelResults
from robvib.records.record import AttackRecord, FixedEpsilonRecord
from robvib.records.thumbnails import THUMBNAIL_COUNT, find_thumbnail
from robvib.utils.notation import format_epsilon

ROWS_IN_FIGURE, EXAMPLES_IN_FIGURE = 6, 2
# In inches.
IMAGE_SIZE, ROW_HEIGHT = 0.5, 0.86
CAPTION = (
    "Each triple shows a test image, the perturbation, magnified and with grey for zero, and the "
    "adversarial example. Below it are the true class and the predicted class."
)


@dataclass(frozen=True)
class Example:
    """A correctly classified image and its adversarial example. Unknown text is empty."""

    index: int
    file: str
    distance: float
    true_class: str
    predicted_class: str
    # Each is H x W x 3 in uint8, with sides of up to 160 pixels. None if no record has the picture.
    clean: np.ndarray | None = None
    perturbation: np.ndarray | None = None
    adversarial: np.ndarray | None = None

    @property
    def pixels(self) -> np.ndarray:
        """The three pictures side by side."""
        pictures = self.clean, self.perturbation, self.adversarial
        return np.hstack([picture for picture in pictures if picture is not None])


@dataclass(frozen=True)
class ExampleRow:
    name: str
    # How the examples were selected.
    attack_description: str
    examples: list[Example]
    norm: str
    seed: int


def collect_examples(leaderboard: Leaderboard) -> list[ExampleRow]:
    """For the first seed of each row, its weakest images in order, with or without pictures."""
    rows = [_collect_weakest(results) for results, *_ in leaderboard.rows.values()]
    return [row for row in rows if row and row.examples]


def collect_figure_examples(leaderboard: Leaderboard) -> list[ExampleRow]:
    """Only examples with pictures. In records of formats 1 and 2, those are not the weakest."""
    rows = []
    for results, *_ in leaderboard.rows.values():
        weakest = _collect_weakest(results)
        if weakest and (examples := [e for e in weakest.examples if e.clean is not None]):
            rows.append(replace(weakest, examples=examples))
        elif first_successes := _collect_first_successes(results):
            rows.append(first_successes)
    return rows[:ROWS_IN_FIGURE]


def _select_best_search(records: list[AttackRecord]) -> AttackRecord:
    """A minimum-norm attack's perturbations are the smallest, and so the most informative."""
    return max(
        records, key=lambda r: (r.details.is_ranking_attack, not isinstance(r, FixedEpsilonRecord))
    )


def _collect_weakest(results: ModelResults) -> ExampleRow | None:
    if not (records := [r for r in results.select_records(AttackRecord) if r.image_count]):
        return None
    best_search = _select_best_search(records)
    norm = best_search.job.norm
    strongest = images.find_strongest_examples(results, norm)
    confidences = images.get_clean_array(results, "confidence", np.nan)
    indices, files = (
        images.get_source_indices(results),
        images.get_clean_array(results, "file_name", ""),
    )
    labels, names = images.get_labels(results), images.get_class_names(results)
    examples = []
    for position in images.select_weakest(strongest.distances, confidences, THUMBNAIL_COUNT):
        record_index = strongest.record_indices[position]
        thumbnail = find_thumbnail(strongest.records[record_index], position)
        example = Example(
            *(int(indices[position]), str(files[position]), float(strongest.distances[position])),
            images.format_class(labels[position], names),
            images.format_class(strongest.classes[position], names),
        )
        examples.append(example if thumbnail is None else _add_pictures(example, *thumbnail))
    # Without a minimum-norm search, a distance is only the budget at which an attack succeeded.
    is_bound = isinstance(best_search, FixedEpsilonRecord) or results.model.draws
    description = f"{'lowest failing budgets' if is_bound else 'smallest distances'}, {norm}"
    description += ", partial run" * results.is_partial
    return ExampleRow(results.display_name, description, examples, norm, results.model.seed)


def _collect_first_successes(results: ModelResults) -> ExampleRow | None:
    """Read the thumbnails of formats 1 and 2."""
    if not (records := [r for r in results.select_records(AttackRecord) if "examples" in r.arrays]):
        return None
    record = _select_best_search(records)
    x, x_adv = record.arrays["examples"]
    perturbations = record.arrays.get("example_changes")
    if perturbations is None:
        difference = x_adv.astype(float) - x
        largest = np.abs(difference).max((1, 2, 3), keepdims=True).clip(min=1)
        perturbations = (128 + 127 * difference / largest).round().astype(np.uint8)
    classes = record.details.example_class_names or record.arrays["example_classes"].T
    norm, eps = record.job.norm, record.job.eps
    is_correct = images.get_clean_array(results, "correct", 1)[: record.image_count] == 1
    positions = np.flatnonzero(is_correct & (record.arrays["correct"] == 0))
    distances = images.get_distances(record.arrays, eps)
    examples = []
    for i, pair, *pictures in zip(positions, classes, x, perturbations, x_adv, strict=False):
        example = Example(int(i), "", float(distances[i]), str(pair[0]), str(pair[1]))
        examples.append(_add_pictures(example, *pictures))
    threat = f"{norm} {format_epsilon(eps)}" if eps else norm
    description = f"first successes of {record.details.label}, {threat}"
    return ExampleRow(results.display_name, description, examples, norm, results.model.seed)


def _add_pictures(example: Example, *pictures: np.ndarray) -> Example:
    """Each of `pictures` is C x H x W. Unless C is 3, the first channel is shown in grey."""
    clean, perturbation, adversarial = (
        (picture if len(picture) == 3 else picture[[0, 0, 0]]).transpose(1, 2, 0)
        for picture in pictures
    )
    return replace(example, clean=clean, perturbation=perturbation, adversarial=adversarial)


def draw_examples(rows: list[ExampleRow]) -> Figure:
    """Draw the first `EXAMPLES_IN_FIGURE` examples of each of `rows`."""
    figure = Figure(figsize=(WIDTH, ROW_HEIGHT * len(rows)))
    axes = figure.add_axes((0, 0, 1, 1))
    for row_index, row in enumerate(rows):
        top, description = row_index * ROW_HEIGHT + 0.17, row.attack_description
        name = textwrap.shorten(row.name, max(16, 56 - len(description)), placeholder="…")
        axes.text(0.02, top - 0.05, f"{name}: {description}", size=7)
        for index, example in enumerate(row.examples[:EXAMPLES_IN_FIGURE]):
            left = 0.02 + index * (3 * IMAGE_SIZE + 0.16)
            extent = (left, left + 3 * IMAGE_SIZE, top + IMAGE_SIZE, top)
            axes.imshow(example.pixels, extent=extent, interpolation="none")
            label = f"{example.true_class[:13]} → {example.predicted_class[:13]}"
            axes.text(left + 1.5 * IMAGE_SIZE, top + IMAGE_SIZE + 0.12, label, size=7, ha="center")
    axes.set(xlim=(0, WIDTH), ylim=(ROW_HEIGHT * len(rows), 0))
    axes.set_axis_off()
    return figure
