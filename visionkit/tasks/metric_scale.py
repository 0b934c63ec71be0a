"""The display format and the direction of a summary metric."""

import math
from dataclasses import dataclass

from visionkit.evaluation import Interval
from visionkit.utils.formatting import format_interval, format_percent

_SIGNIFICANT_DIGITS = 3


@dataclass(frozen=True)
class MetricScale:
    """The scale of a metric that is displayed as a plain number.

    Attributes:
        decimal_count: The number of decimals. If None, it is chosen for 3 significant digits.
        is_error: Whether the metric is unbounded and lower is better. Otherwise its best value is 1.
    """

    decimal_count: int | None = None
    is_error: bool = False

    is_percentage = False
    difference_unit = ""

    def format_number(self, value: float, sign: str = "") -> str:
        """Format `value` without a unit, as for a difference. `sign` is `+` to always show the sign."""
        magnitude = math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 0
        decimal_count = self.decimal_count or max(0, _SIGNIFICANT_DIGITS - 1 - magnitude)
        return f"{value:{sign}z.{decimal_count}f}"

    def format_value(self, value: float | None) -> str:
        return "undefined" if value is None else self.format_number(value)

    def format_interval(self, interval: Interval | None) -> str:
        if interval is None:
            return "undefined"
        return f"{self.format_number(interval.low)} to {self.format_number(interval.high)}"


class PercentageScale(MetricScale):
    """The scale of a fraction for which higher is better. Differences are in percentage points."""

    is_percentage = True
    difference_unit = " points"

    def format_number(self, value: float, sign: str = "") -> str:
        return f"{100 * value:{sign}.1f}"

    def format_value(self, value: float | None) -> str:
        return format_percent(value)

    def format_interval(self, interval: Interval | None) -> str:
        return "undefined" if interval is None else format_interval(interval)
