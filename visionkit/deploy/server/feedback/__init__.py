"""Storage of label corrections as a dataset that `update` reads directly."""

from pathlib import Path
from typing import Any, Protocol

from visionkit.deploy.server.feedback.directories import DirectoryFeedbackStore
from visionkit.deploy.server.feedback.files import has_multilabel_feedback
from visionkit.deploy.server.feedback.table import TableFeedbackStore
from visionkit.errors import DataError, OptionError
from visionkit.model_card import ModelCard
from visionkit.tasks import require_classification


class FeedbackStore(Protocol):
    """A content-addressed store: each image is stored once, with its most recent labels."""

    def list_new_classes(self) -> list[str]:
        """Return the classes in the feedback that the model does not have."""

    def add_correction(self, content: bytes, file_name: str, correction: Any) -> dict[str, Any]:
        """Store the unmodified upload, and return the correction with normalised label names."""


def open_feedback_store(directory: Path, model_card: ModelCard) -> FeedbackStore:
    require_classification(model_card.task, "--feedback")
    model_card.reject_cases("--feedback")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # `update` would read only one of the two formats in a mixed directory.
        if has_multilabel_feedback(directory) not in (None, model_card.task.is_multilabel):
            raise DataError(f"it contains feedback for a different task than {model_card.task.name!r}.")
        store_class = TableFeedbackStore if model_card.task.is_multilabel else DirectoryFeedbackStore
        return store_class(directory, model_card.classes)
    except (OSError, DataError) as error:
        reason = f"{error.strerror}." if isinstance(error, OSError) else error
        raise OptionError(f"Cannot store feedback in {directory}: {reason} Use another path.") from error
