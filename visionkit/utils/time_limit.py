"""The wall-clock limit of a run."""

import contextlib
import math
import re
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from visionkit.errors import OptionError

_SECONDS_BY_UNIT = {"h": 3600, "m": 60, "s": 1}
_TERM_PATTERN = r"(\d*\.?\d+)\s*(h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)\s*"
_abort_time: ContextVar[float] = ContextVar("abort_time", default=math.inf)


class DeadlineExceededError(Exception):
    """Raised by `check_deadline` to abandon optional work."""


@dataclass(frozen=True)
class TimeLimit:
    """A limit of `seconds`, counted from the monotonic time `start_time`."""

    seconds: float
    start_time: float = field(default_factory=time.monotonic)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def remaining_seconds(self) -> float:
        return self.seconds - self.elapsed_seconds


def parse_duration(value: float | str) -> float:
    """Return the seconds of a number, or of text such as `90`, `5m` or `1h30m`."""
    text = str(value).strip().lower()
    seconds = math.nan
    if re.fullmatch(f"(?:{_TERM_PATTERN})+", text):
        terms = re.findall(_TERM_PATTERN, text)
        seconds = sum(float(number) * _SECONDS_BY_UNIT[unit[0]] for number, unit in terms)
    with contextlib.suppress(ValueError):
        seconds = float(text)
    if not 0 < seconds < math.inf:
        raise OptionError(f"`time_limit` must be a positive duration, such as 90s, 5m or 1h; got {value!r}.")
    return seconds


def format_duration(seconds: float) -> str:
    """Format `seconds`, rounded up, as `parse_duration` reads them."""
    return f"{math.ceil(seconds)}s" if seconds <= 120 else f"{math.ceil(seconds / 60)}m"


@contextlib.contextmanager
def abort_after(seconds: float) -> Iterator[None]:
    """Make `check_deadline` raise once `seconds` have passed."""
    with _abort_time.set(time.monotonic() + seconds):
        yield


def check_deadline() -> None:
    if time.monotonic() > _abort_time.get():
        raise DeadlineExceededError
