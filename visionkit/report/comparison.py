"""The result of `compare`, formatted as text, CSV or LaTeX."""

import os
from dataclasses import astuple, dataclass, field
from itertools import product

from visionkit.evaluation import Difference, Interval
from visionkit.tasks import MulticlassTask, Task
from visionkit.utils.csv_files import encode_csv, format_csv
from visionkit.utils.formatting import format_list
from visionkit.utils.latex import format_latex_table
from visionkit.utils.output_files import OutputFile, create_content_matcher

_CSV_OUTPUT_PATTERN = rb"\A(\xef\xbb\xbf)?run,n,(\w+,)+\w+_difference,\w+_low,\w+_high,"
_LATEX_OUTPUT_PATTERN = (
    rb"(?s)\A\\begin\{tabular\}\{l+\}\n\\hline\nrun & [^\n]* & verdict .*\\end\{tabular\}\n\Z"
)


@dataclass(frozen=True)
class ComparisonEntry:
    """One run's metrics, and their differences from the first run (empty for the first run itself)."""

    name: str
    scores: dict[str, float]
    differences: dict[str, Difference]
    caveat: str = ""
    intervals: dict[str, Interval] = field(default_factory=dict)
    task: Task = field(default_factory=MulticlassTask, repr=False)

    def _get_metric_name(self, key: str) -> str:
        return {"roc_auc": "ROC AUC", **self.task.metric_names}[key]

    @property
    def verdict(self) -> str:
        changes = [
            f"{'higher' if delta.difference > 0 else 'lower'} {self._get_metric_name(name)}"
            for name, delta in self.differences.items()
            if delta.significant
        ]
        summary = ", ".join(changes) or ("within noise" if self.differences else "reference")
        return f"{summary} ({self.caveat})" if self.caveat else summary


@dataclass(frozen=True)
class Comparison:
    """The metrics of several runs on the same `n` test images. `str()` formats them as a table.

    Attributes:
        folds: Whether the images are pooled cross-validation folds instead of a test set.
        sizes: Each run's number of scored images, including those that the other runs lack.
        unit: What was scored: each `image` or each `case`.
    """

    n: int
    entries: list[ComparisonEntry]
    folds: bool = False
    sizes: list[int] = field(default_factory=list)
    unit: str = "image"

    def __str__(self) -> str:
        rows = self._build_table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        scope = f"{self.n:,} {'out-of-fold' if self.folds else 'test'} {self.unit}s"
        if any(size != self.n for size in self.sizes):
            scope = f"the {scope} that they share, of {format_list([f'{size:,}' for size in self.sizes])}"
        note = "In brackets: 95% confidence intervals. Differences are paired, against the first run."
        return "\n".join([*lines, "", f"On {scope}. {note}"])

    def write(
        self, *, csv: str | os.PathLike[str] | None = None, latex: str | os.PathLike[str] | None = None
    ) -> None:
        """Write the table to the paths `csv` and `latex`. Only a previous comparison may be overwritten."""
        formats = [
            (csv, _CSV_OUTPUT_PATTERN, encode_csv(self.to_csv())),
            (latex, _LATEX_OUTPUT_PATTERN, f"{self.to_latex()}\n".encode(errors="replace")),
        ]
        outputs = [
            (OutputFile(path, "comparison", create_content_matcher(pattern)), content)
            for path, pattern, content in formats
            if path
        ]
        for output, content in outputs:
            output.write_bytes(content)

    def to_csv(self) -> str:
        """Format as CSV. `NAME_low/high` bound the difference, and `NAME_interval_low/high` the metric."""
        metric_keys = list(self.entries[0].scores)

        def build_row(entry: ComparisonEntry) -> dict[str, object]:
            row: dict[str, object] = {"run": entry.name, "n": self.n}
            for name_group in (metric_keys[:3], metric_keys[3:]):
                row |= {name: entry.scores.get(name) for name in name_group}
                for name, key in product(name_group, ("difference", "low", "high")):
                    row[f"{name}_{key}"] = getattr(entry.differences.get(name), key, None)
            for name, key in product(metric_keys, ("low", "high")):
                row[f"{name}_interval_{key}"] = getattr(entry.intervals.get(name), key, None)
            return row | {"verdict": entry.verdict}

        rows = list(map(build_row, self.entries))
        return format_csv(rows[0], (row.values() for row in rows))

    def to_latex(self) -> str:
        return format_latex_table(self._build_table())

    def _build_table(self) -> list[list[str]]:
        def format_score(entry: ComparisonEntry, name: str) -> str:
            if (interval := entry.intervals.get(name)) is None:
                return ""
            scale = entry.task.get_metric_scale(name)
            value, low, high = map(scale.format_number, (entry.scores[name], *interval))
            return f"{value}{'%' if scale.is_percentage else ''} ({low} to {high})"

        def format_difference(entry: ComparisonEntry, name: str) -> str:
            if (delta := entry.differences.get(name)) is None:
                return ""
            scale = entry.task.get_metric_scale(name)
            return "{} ({} to {})".format(*(scale.format_number(value, "+") for value in astuple(delta)))

        metric_keys = list(self.entries[0].scores)
        rows = [["run", *map(self.entries[0]._get_metric_name, metric_keys), "verdict"]]
        for entry in self.entries:
            rows.append([entry.name, *(format_score(entry, name) for name in metric_keys), entry.verdict])
            if entry.differences:
                rows.append(["  difference", *(format_difference(entry, name) for name in metric_keys), ""])
        return rows
