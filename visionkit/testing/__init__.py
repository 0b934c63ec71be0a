"""Conformance checks for component authors. The built-in components pass the same checks.

Each check takes a registered name, a factory or an instance, followed by the factory's options. It returns
None, or raises a `ContractError` that names the violated requirement.

Example:
    >>> check_loss("focal", gamma=1.0)
"""

from visionkit.testing.augmentations import check_augmentation
from visionkit.testing.callbacks import check_callback
from visionkit.testing.candidates import check_candidate
from visionkit.testing.contract import ContractError
from visionkit.testing.datasets import check_dataset
from visionkit.testing.formats import check_format
from visionkit.testing.losses import check_loss
from visionkit.testing.models import check_model

__all__ = [
    "ContractError",
    "check_augmentation",
    "check_callback",
    "check_candidate",
    "check_dataset",
    "check_format",
    "check_loss",
    "check_model",
]
