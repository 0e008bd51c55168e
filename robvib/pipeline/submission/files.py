"""Writes the files of one entry, and never overwrites a file that robvib did not write."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from robvib.leaderboards.report_manifest import ReportManifest
from robvib.pipeline.submission import corruptions
from robvib.pipeline.submission.eligibility import Benchmark
from robvib.pipeline.submission.entry import Entry
from robvib.utils.manifest import OutputManifest

ISSUE_NAME = "issue.md"


class SubmissionFiles:
    """The files of `entry_id` in `<output_directory>/submission`, or in `submission-dry-run`."""

    def __init__(
        self, output_directory: Path, benchmark: Benchmark, entry_id: str, is_dry_run: bool
    ) -> None:
        root_name = "submission-dry-run" if is_dry_run else "submission"
        root, dataset, threat = output_directory / root_name, benchmark.dataset, benchmark.threat
        self.entry_path = root / "model_info" / dataset / threat / f"{entry_id}.json"
        self._entry_id, self._has_table = entry_id, benchmark.is_corruptions and not is_dry_run

        def get_manifest_path(name: str) -> Path:
            return output_directory / "records" / f"{root_name}-{name}.txt"

        self._model_manifest = ReportManifest(
            root / entry_id, get_manifest_path(f"files-{entry_id}")
        )
        self._entry_manifest = ReportManifest(
            self.entry_path.parent, get_manifest_path(f"{dataset}-{threat}-{entry_id}")
        )
        self._table_manifest_path = get_manifest_path(f"{dataset}-corruptions")

    def check_overwritable(self, model_file_names: Iterable[str]) -> None:
        """Raise `RobvibError` if `write_entry` would overwrite a user's file."""
        self._model_manifest.check_overwritable([*model_file_names, ISSUE_NAME])
        self._entry_manifest.check_overwritable([self.entry_path.name])
        if self._has_table:
            manifest = OutputManifest(self.entry_path.parent, self._table_manifest_path)
            manifest.check_overwritable([corruptions.TABLE_NAME])

    def write_entry(
        self, entry: Entry, issue: str, model_files: Mapping[str, bytes], results: pd.DataFrame
    ) -> None:
        """`results` are the model's rows of results.csv."""
        # The old entry is removed first, so that an interrupt cannot pair it with the new weights.
        self._entry_manifest.replace_files({})
        self._model_manifest.replace_files({**model_files, ISSUE_NAME: issue.encode()})
        if self._has_table:
            corruptions.add_table_row(
                self.entry_path.parent, self._table_manifest_path, self._entry_id, results
            )
        text = f"{json.dumps(entry, indent=2)}\n"
        self._entry_manifest.replace_files({self.entry_path.name: text.encode()})
