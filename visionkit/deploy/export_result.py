"""The return value of `export`."""

import os
from dataclasses import dataclass
from pathlib import Path

from visionkit.deploy.export_check import ExportCheck
from visionkit.utils.formatting import format_count, format_percent


@dataclass(frozen=True)
class Export(os.PathLike[str]):
    """An exported file or directory, and its comparison with the run. It is path-like, as in `load(export)`.

    Attributes:
        checked_on: The source of the check images: `validation`, `out-of-fold`, `training`, `given` or
            `made-up`.
        size: The export's size in bytes.
        run_size: The size of the run's weights in bytes.
        seconds: The latency per image on this CPU, excluding decoding.
        fp32_seconds: The latency of an fp32 export, if `precision` is not fp32 and the format supports it.
    """

    path: Path
    precision: str
    check: ExportCheck
    checked_on: str
    size: int
    run_size: int
    seconds: float
    run_seconds: float
    fp32_seconds: float | None
    notes: list[str]

    def __fspath__(self) -> str:
        return str(self.path)

    def summary(self) -> str:
        """Return the comparison as the `export` command prints it."""
        check = self.check
        fp32_suffix = (
            "" if self.fp32_seconds is None else f"; fp32 export {_format_milliseconds(self.fp32_seconds)}"
        )
        rows = {
            "agreement": f"{format_percent(check.agreement)} (max output shift {check.max_shift:.2g})",
            "accuracy": "not measured"
            if check.accuracy is None
            else f"{format_percent(check.accuracy)} (run {format_percent(check.run_accuracy)})",
            "size": f"{self.size / 1e6:.2f} MB (run {self.run_size / 1e6:.2f} MB)",
            "latency": f"{_format_milliseconds(self.seconds)} per image on this CPU "
            f"(run {_format_milliseconds(self.run_seconds)}{fp32_suffix})",
        }
        image_count_text = format_count(check.images, f"{self.checked_on} image")
        heading = f"Wrote {self.path} in {self.precision}. Compared with its run on {image_count_text}:"
        return "\n".join([heading, *(f"  {label:<11}{text}" for label, text in rows.items()), *self.notes])


def _format_milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.1 else f"{1000 * seconds:,.0f} ms"
