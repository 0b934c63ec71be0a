"""A self-contained HTML report with a model's metrics, errors and warnings."""

from visionkit.report.content import (
    Caution,
    CrossValidation,
    OperatingPoint,
    PerGroup,
    Provenance,
    ReportContent,
    Results,
    Subgroup,
)
from visionkit.report.leaderboard import LeaderboardEntry
from visionkit.report.page import write_report

__all__ = [
    "Caution",
    "CrossValidation",
    "LeaderboardEntry",
    "OperatingPoint",
    "PerGroup",
    "Provenance",
    "ReportContent",
    "Results",
    "Subgroup",
    "write_report",
]
