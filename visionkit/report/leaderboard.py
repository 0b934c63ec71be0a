"""The leaderboard's record, and the table cells that the console and the report share."""

from collections.abc import Sequence
from dataclasses import dataclass

from visionkit.evaluation import Interval
from visionkit.tasks import Task
from visionkit.utils.formatting import capitalize_first_letter, shorten_text
from visionkit.utils.schema import declare_stored_keys

_MISSING_CELL = "n/a"


@declare_stored_keys("candidate", "score", "seconds", "latency_ms", "size_mb", "selected", "loss", "held_out")
@dataclass(frozen=True)
class LeaderboardEntry:
    """The held-out score and the cost of one candidate model.

    Attributes:
        candidate: The display name.
        score: The task's selection metric, never from test images. None without held-out images.
        seconds: The wall-clock training time.
        latency_ms: The inference time for one image on the run's device, in milliseconds.
        size_mb: The size of the float32 weights, in megabytes.
        selected: Whether this is the run's model.
        loss: The calibrated class-weighted loss by which the search selects, if it was computed.
        held_out: The number of held-out images from which `score` was computed.
    """

    candidate: str
    score: float | None
    seconds: float
    latency_ms: float
    size_mb: float
    selected: bool = False
    loss: float | None = None
    held_out: int = 0


@declare_stored_keys("inputs", "score", "interval", "loss", "held_out", "selected")
@dataclass(frozen=True)
class InputScore:
    """The task's primary metric and the calibrated loss with some of the `inputs`, on `held_out` cases."""

    inputs: str
    score: float
    interval: Interval
    loss: float
    held_out: int
    selected: bool


def format_leaderboard_rows(entries: Sequence[LeaderboardEntry], task: Task) -> list[list[str]]:
    """Return the header row, followed by one row for each entry."""
    metric_name = capitalize_first_letter(task.metric_names[task.selection_metric])
    scale = task.get_metric_scale(task.selection_metric)
    rows = [["Candidate", metric_name, "Loss", "Held out", "Time", "Latency", "Size"]]
    rows += [
        [
            shorten_text(entry.candidate, 120),
            _MISSING_CELL if entry.score is None else scale.format_value(entry.score),
            _MISSING_CELL if entry.loss is None else f"{entry.loss:.4f}",
            f"{entry.held_out:,}",
            f"{entry.seconds:,.1f} s",
            f"{entry.latency_ms:,.1f} ms",
            f"{entry.size_mb:,.2f} MB",
        ]
        for entry in entries
    ]
    return rows
