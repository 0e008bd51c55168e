"""The command `robvib compare`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robvib.leaderboards.gates.comparison import Comparison, Limits, compare_pairs
from robvib.leaderboards.gates.comparison_document import STEM, build_document
from robvib.leaderboards.gates.comparison_page import render_page
from robvib.leaderboards.gates.findings import parse_minimum_percent, parse_percent
from robvib.leaderboards.gates.matching import match_rows
from robvib.leaderboards.gates.output_files import publish_document, remove_gate_files
from robvib.utils.errors import RobvibError
from robvib.utils.files import ensure_writable_directory
from robvib.utils.notation import as_list, parse_epsilon, parse_norm

log = logging.getLogger("robvib")
PAGE_NAME = f"{STEM}.html"


def compare(
    old: str | Path,
    new: str | Path,
    *,
    model: str | Sequence[str] = (),
    dataset: str | None = None,
    eps: Any = (),
    norm: str = "Linf",
    tolerance: float | str = 0,
    distance_tolerance: float | str = 0,
    min_overlap: float | str = 50,
    out: str | Path | None = None,
) -> Comparison:
    """Compare two results directories image by image, and write the verdict to `out`.

    `model` selects `NAME` or `OLD_NAME=NEW_NAME`, and `dataset` a data set. Both curves in `norm`
    are also read at each of `eps`. `tolerance` is the accepted loss of accuracy in percentage
    points, and `distance_tolerance` that of the median distance in percent. NEW must cover
    `min_overlap` percent of OLD's images. `out` defaults to `new`, and nothing is written to `old`.
    A failed comparison raises nothing: test the result's `passed`.
    """
    old, new = Path(old).expanduser(), Path(new).expanduser()
    limits = Limits(
        parse_percent("--tolerance", tolerance),
        parse_percent("--distance-tolerance", distance_tolerance),
        parse_minimum_percent("--min-overlap", min_overlap),
    )
    norm = parse_norm(norm)
    threats = {(norm, parse_epsilon(norm, each)) for each in as_list(eps)}
    if directory := _select_output_directory(old, new, out):
        remove_gate_files(directory, [f"{STEM}.json", f"{STEM}.md", PAGE_NAME])
    matching = match_rows(old, new, as_list(model, split=False), dataset)
    comparison = compare_pairs(matching, limits, threats)
    document = build_document(comparison, old, new, limits)
    if directory:
        pages = {PAGE_NAME: render_page(comparison, document)}
        publish_document(document, ensure_writable_directory(directory), pages)
        log.info("Open %s; %s.md and %s.json are beside it.", directory / PAGE_NAME, STEM, STEM)
    else:
        publish_document(document, None)
        log.info("Nothing is written to OLD; for the page, Markdown and JSON, give --out.")
    return comparison


def _select_output_directory(old: Path, new: Path, out: str | Path | None) -> Path | None:
    directory = new if out is None else Path(out).expanduser()
    if directory.resolve() != old.resolve():
        return directory
    if out is not None:
        raise RobvibError(f"--out must differ from OLD ({old}), which compare never modifies")
    return None
