"""Fitting of a model's drift reference to its held-out predictions."""

import numpy as np

from visionkit.deploy.drift import measure_images
from visionkit.evaluation.drift import MIN_IMAGE_COUNT, DriftReference
from visionkit.images.statistics import STATISTIC_NAMES
from visionkit.model_card import ModelCard
from visionkit.pipeline.scorer import DatasetScorer
from visionkit.tasks import ClassificationTask

_MAX_IMAGE_COUNT = 1000
_MAX_IMAGES_PER_GROUP = 20


def fit_drift_reference(
    scorer: DatasetScorer,
    model_card: ModelCard,
    indices: np.ndarray,
    logits: np.ndarray,
    features: np.ndarray | None,
    detector_indices: np.ndarray,
) -> DriftReference | None:
    """Summarize the held-out images `indices`, or return None if there are too few.

    Args:
        model_card: The calibrated model card, with its out-of-distribution detector.
        logits: The (num_samples, num_outputs) held-out logits.
        features: The (num_samples, num_features) features, or None to compute them with `scorer`.
        detector_indices: The images to which the detector was fitted. Their distances are too low.
    """
    if len(indices) < MIN_IMAGE_COUNT:
        return None
    assert model_card.preprocessing is not None
    dataset = scorer.data
    rows = _sample_groups(dataset.groups[indices])
    indices = indices[rows]
    logits = logits[rows]
    features = (
        scorer.compute_outputs(indices, keep_features=True).features if features is None else features[rows]
    )
    pixels = dataset.store.get_pixels(model_card.preprocessing)
    sizes = dataset.store.sizes[indices].tolist()
    images = measure_images(model_card, (pixels[index] for index in indices), sizes, logits, features)
    if not (fitted_mask := np.isin(indices, detector_indices)).all():
        images.statistics[fitted_mask, len(STATISTIC_NAMES)] = np.nan
    label_matrix = images.probabilities
    correct_mask = np.zeros(len(indices), bool)
    if isinstance(task := model_card.task, ClassificationTask):
        label_matrix = task.to_label_matrix(dataset.labels[indices], dataset.num_classes)
        correct_mask = task.is_correct(
            dataset.labels[indices], task.predict(logits, model_card.calibration)[1]
        )
    return DriftReference.fit(images, label_matrix, correct_mask, dataset.groups[indices])


def _sample_groups(groups: np.ndarray) -> np.ndarray:
    """Return the indices of a sample of whole (num_samples,) `groups`, which preserves their correlation."""
    if len(groups) <= _MAX_IMAGE_COUNT:
        return np.arange(len(groups))
    rng = np.random.default_rng(0)
    keys = rng.permutation(groups.max() + 1)[groups]
    order = np.lexsort([rng.random(len(groups)), keys])
    sorted_keys = keys[order]
    ranks = np.arange(len(groups)) - np.searchsorted(sorted_keys, sorted_keys)
    max_rank = max(_MAX_IMAGES_PER_GROUP, _MAX_IMAGE_COUNT // len(np.unique(groups)))
    return np.sort(order[ranks < max_rank][:_MAX_IMAGE_COUNT])
