"""Parsing of file sizes and latencies."""

import math
import re

from visionkit.errors import OptionError

_MEGABYTES_BY_UNIT = {
    "kb": 1e-3,
    "mb": 1,
    "gb": 1e3,
    "kib": 2**10 / 1e6,
    "mib": 2**20 / 1e6,
    "gib": 2**30 / 1e6,
}
_MILLISECONDS_BY_UNIT = {"ms": 1.0, "s": 1e3}


def parse_export_limits(max_size: float | str | None, max_latency: float | str | None) -> dict[str, float]:
    """Return the recipe overrides for the limits that are not None, in megabytes and milliseconds."""
    limits = {
        "max_size": (max_size, _MEGABYTES_BY_UNIT, "megabytes, or a size such as 10MB or 500kB"),
        "max_latency": (max_latency, _MILLISECONDS_BY_UNIT, "milliseconds, or a duration such as 10ms"),
    }
    overrides = {}
    for name, (value, factor_by_unit, description) in limits.items():
        if value is None:
            continue
        match = re.fullmatch(rf"(\d*\.?\d+)\s*({'|'.join(factor_by_unit)})?", str(value).strip().lower())
        number = float(match[1]) * factor_by_unit.get(match[2], 1) if match else 0
        if not 0 < number < math.inf:
            raise OptionError(f"`{name}` must be a positive number of {description}; got {value!r}.")
        overrides[f"export.{name}"] = number
    return overrides
