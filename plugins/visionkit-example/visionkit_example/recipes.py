"""An example recipe. Its factory returns a dictionary, or the path of a TOML file in the package."""

from pathlib import Path


def small_scans() -> Path:
    return Path(__file__).with_name("small_scans.toml")
