"""The images and classes that got worse. These lists describe a change, and decide nothing."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from robvib.leaderboards.gates.changes import MEDIAN_DISTANCE, REGRESSION, Change, PairedSamples

# An image's accuracy must fall by this much, or its distance by this fraction beyond the slack.
# Smaller changes are mostly the noise of a stochastic model or of the search.
MIN_LOSS = 0.1
METRIC_COLUMNS = ["model", "metric", "norm", "eps"]
IMAGE_COLUMNS = [
    *(*METRIC_COLUMNS, "image_id", "index", "file", "label", "predicted", "adversarial_class"),
    *("old", "new", "old_distance", "new_distance"),
]
CLASS_COLUMNS = [*METRIC_COLUMNS, "label", "n", "old", "new", "worse_count", "better_count"]


def get_metric_fields(samples: PairedSamples) -> dict[str, object]:
    """The values of `METRIC_COLUMNS`."""
    metric = samples.metric
    values = (
        samples.pair.title,
        metric.name,
        metric.norm,
        np.nan if metric.eps is None else metric.eps,
    )
    return dict(zip(METRIC_COLUMNS, values, strict=True))


def list_worsened(changes: list[Change]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the frames of images and of classes, with the largest losses of each metric first."""
    image_frames, class_frames = [], []
    for samples in _select_listed_samples(changes):
        frame = _build_outcome_frame(samples, changes)
        worse = frame[frame.is_worse].assign(**get_metric_fields(samples))
        losses = worse.assign(
            loss=worse.new - worse.old, shift=worse.new_distance - worse.old_distance
        )
        image_frames.append(losses.sort_values(["loss", "shift", "index"])[IMAGE_COLUMNS])
        class_frames.append(_summarize_classes(frame, samples))
    return _join_frames(image_frames, IMAGE_COLUMNS), _join_frames(class_frames, CLASS_COLUMNS)


def _join_frames(frames: list[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    frames = [frame for frame in frames if len(frame)]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=columns)


def _select_listed_samples(changes: list[Change]) -> Iterator[PairedSamples]:
    """Most distances change in any retraining, so beside a budget only a regression lists them."""
    budgeted = {
        (each.pair, each.metric.norm)
        for each in (change.samples for change in changes)
        if each.metric.eps and not each.metric.is_derived
    }
    for change in changes:
        pair, metric = change.samples.pair, change.samples.metric
        is_redundant = metric.name == MEDIAN_DISTANCE and (pair, metric.norm) in budgeted
        if change.verdict == REGRESSION or not is_redundant:
            yield change.samples


def _has_shrunk(old: pd.Series, new: pd.Series, samples: PairedSamples) -> pd.Series:
    slack = max(curve.slack for curve in samples.old.curves + samples.new.curves)
    return new < old * max(1 - MIN_LOSS - slack, 1e-9)


def _build_outcome_frame(samples: PairedSamples, changes: list[Change]) -> pd.DataFrame:
    """One row for each paired image, with both outcomes, and both distances if there are curves."""
    frame = samples.pair.describe_images(samples.metric.norm).iloc[samples.image_indices]
    old, new = (pd.Series(each.outcomes, frame.index) for each in (samples.old, samples.new))
    frame = frame.assign(old_distance=np.nan, new_distance=np.nan)
    for other in (change.samples for change in changes if change.samples.pair is samples.pair):
        if other.metric.name == MEDIAN_DISTANCE and samples.metric.norm in ("", other.metric.norm):
            frame["old_distance"] = pd.Series(other.old.outcomes, other.image_indices)
            frame["new_distance"] = pd.Series(other.new.outcomes, other.image_indices)
            break
    if samples.metric.name == MEDIAN_DISTANCE:
        is_worse, is_better = _has_shrunk(old, new, samples), _has_shrunk(new, old, samples)
        return frame.assign(old=old, new=new, is_worse=is_worse, is_better=is_better)
    is_worse, is_better = old - new >= MIN_LOSS, new - old >= MIN_LOSS
    return frame.assign(old=100 * old, new=100 * new, is_worse=is_worse, is_better=is_better)


def _summarize_classes(frame: pd.DataFrame, samples: PairedSamples) -> pd.DataFrame:
    is_distance = samples.metric.name == MEDIAN_DISTANCE
    average = "median" if is_distance else "mean"
    classes = frame.groupby("label", as_index=False, sort=False).agg(
        n=("old", "size"),
        old=("old", average),
        new=("new", average),
        worse_count=("is_worse", "sum"),
        better_count=("is_better", "sum"),
    )
    is_lower = (
        _has_shrunk(classes.old, classes.new, samples) if is_distance else classes.new < classes.old
    )
    classes = classes[is_lower & (classes.worse_count > 0)].assign(**get_metric_fields(samples))
    classes = classes.assign(net_count=classes.better_count - classes.worse_count)
    return classes.sort_values("net_count", kind="stable")[CLASS_COLUMNS]
