"""The interface of the backends that run a model: PyTorch and the exports."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from visionkit.utils import progress


class ModelOutputs(NamedTuple):
    """Logits of shape (num_samples, num_classes) and features of shape (num_samples, num_features)."""

    logits: np.ndarray
    features: np.ndarray


class InferenceBackend(Protocol):
    """A model. If it has a true attribute `is_thread_safe`, several batches are run concurrently."""

    batch_size: int

    def __call__(self, batch: np.ndarray) -> ModelOutputs:
        """Run the model on uint8 pixels (batch_size, height, width, channels) or preprocessed floats."""

    def compute_heatmaps(self, pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Return Grad-CAM heatmaps (batch_size, height, width), or raise `ModelError` if unsupported.

        `pixels` has shape (batch_size, height, width, channels) and `classes` has shape (batch_size,).
        """


def run_inference(
    backend: InferenceBackend, inputs: Any, indices: np.ndarray | None = None, *, keep_features: bool
) -> ModelOutputs:
    """Return the outputs for the (num_selected,) `indices` of the (num_samples, ...) `inputs`.

    Without `keep_features`, the features have shape (num_selected, 0), to save memory.
    """
    indices = np.arange(len(inputs)) if indices is None else indices
    batches = []
    with progress.ProgressBar("Predicting", len(indices)) as progress_bar:
        for start in range(0, len(indices), backend.batch_size):
            outputs = backend(inputs[indices[start : start + backend.batch_size]])
            features = outputs.features if keep_features else outputs.features[:, :0]
            batches.append((outputs.logits, features.copy()))
            progress_bar.update_progress(len(outputs.logits))
    return ModelOutputs(*map(np.concatenate, zip(*batches, strict=True)))
