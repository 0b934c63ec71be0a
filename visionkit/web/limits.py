"""Request limits of the HTTP servers."""

import math
from dataclasses import dataclass

from visionkit.errors import OptionError


@dataclass(frozen=True)
class Limits:
    """Request limits, which together bound the server's memory use.

    Attributes:
        megabytes: The maximum upload size.
        megapixels: The maximum image size, which is checked before decoding.
        uploads: The maximum number of concurrent uploads, including those queued for inference.
        idle_seconds: The timeout for an upload that sends no data.
    """

    megabytes: float = 32
    megapixels: float = 64
    uploads: int = 128
    idle_seconds: float = 30

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                raise OptionError(f"The limit `{name}` must be finite and > 0; got {value}.")
