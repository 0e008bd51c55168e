"""The options `--eps`, `--quote` and `--no-thumbnails`, which later commands apply again."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from robvib.leaderboards.external_results import ExternalResult
from robvib.utils.errors import RobvibError, format_error
from robvib.utils.files import write_file

OPTIONS_FILE = "records/report-options.json"


@dataclass(frozen=True)
class ReportOptions:
    # Each (norm, eps) at which the robustness curves are also evaluated.
    threats: frozenset[tuple[str, float]] = frozenset()
    # By source path, so that quoting a path again replaces its results.
    externals: dict[str, list[ExternalResult]] = field(default_factory=dict)
    # Whether the report and new records hold pictures of test images.
    thumbnails: bool = True

    def merge(self, other: ReportOptions) -> ReportOptions:
        threats, externals = self.threats | other.threats, self.externals | other.externals
        return ReportOptions(threats, externals, self.thumbnails and other.thumbnails)

    @classmethod
    def load(cls, directory: Path) -> ReportOptions:
        """The options stored in the results `directory`, or the defaults if there are none."""
        path = directory / OPTIONS_FILE
        if not path.exists():
            return cls()
        try:
            stored = json.loads(path.read_bytes())
            externals = {
                source: [ExternalResult(**e | {"flags": frozenset(e["flags"])}) for e in entries]
                for source, entries in stored["quotes"].items()
            }
            threats = frozenset((norm, eps) for norm, eps in stored["budgets"])
            return cls(threats, externals, stored.get("thumbnails", True))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise RobvibError(
                f"{path} is damaged ({format_error(error)}); delete it, and pass --eps and "
                "--quote to report again"
            ) from error

    def save(self, directory: Path) -> None:
        if self != self.load(directory):
            externals = {path: [*map(vars, entries)] for path, entries in self.externals.items()}
            stored = {"budgets": self.threats, "quotes": externals, "thumbnails": self.thumbnails}
            write_file(directory / OPTIONS_FILE, json.dumps(stored, default=sorted))
