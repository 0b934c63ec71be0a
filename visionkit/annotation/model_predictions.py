"""A trained model's predictions for the images that the dataset does not label."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from visionkit import __version__
from visionkit.annotation.class_names import match_class_name
from visionkit.annotation.image_pool import ImagePool
from visionkit.annotation.rows import ManifestRow
from visionkit.datasets.cache.array_cache import compute_cache_key
from visionkit.datasets.cache.row_cache import load_records
from visionkit.deploy.predictor import Predictor
from visionkit.images.hashing import compute_content_hash
from visionkit.runs import RunFile
from visionkit.tasks import require_classification

CONFIDENCE_THRESHOLD = 0.8
_CHUNK_SIZE = 256


@dataclass(frozen=True)
class PoolPredictions:
    """Predictions with one row per pool image. Rows are zero where `predicted_mask` is false.

    Attributes:
        classes: The model's classes, resolved to the manifest's class names.
        label_matrix: Shape (num_images, num_classes); the labels that the model's thresholds select.
        uncertain_mask: Shape (num_images,); true if the confidence is below the run's review threshold,
            which defaults to `CONFIDENCE_THRESHOLD`.
    """

    classes: list[str]
    predicted_mask: np.ndarray
    probabilities: np.ndarray
    label_matrix: np.ndarray
    uncertain_mask: np.ndarray
    ood_mask: np.ndarray


def predict_image_pool(
    predictor: Predictor,
    model_path: str | os.PathLike[str],
    image_pool: ImagePool,
    rows: Sequence[ManifestRow],
    existing_classes: Sequence[str],
) -> PoolPredictions:
    shape = (len(predictor.classes),)
    flag_fields = [(name, "?") for name in ("is_predicted", "is_ood", "needs_review")]
    record_dtype = np.dtype([("probabilities", "<f4", shape), ("labels", "?", shape), *flag_fields])

    def compute_records(indices: list[int]) -> dict[int, np.ndarray]:
        records = {}
        predictions = predictor.predict([rows[index].path for index in indices])
        for index, prediction in zip(indices, predictions, strict=True):
            if prediction.error is None:
                scores = ([*prediction.probabilities.values()], np.isin(predictor.classes, prediction.given))
                flag_values = (True, prediction.unfamiliar, prediction.needs_review)
                records[index] = np.array((*scores, *flag_values), record_dtype)
        return records

    path = Path(model_path).expanduser()
    weights_hash = compute_content_hash(path / RunFile.WEIGHTS if path.is_dir() else path)
    cache_key = compute_cache_key(__version__, predictor.card.to_json(), weights_hash)
    digests = {
        index: image_pool.digests[index]
        for index, row in enumerate(rows)
        if not row.annotation.is_prelabelled
    }
    records = load_records("Predicting", cache_key, digests, record_dtype, compute_records, _CHUNK_SIZE)
    pool_records = np.zeros(len(image_pool), record_dtype)
    for index, record in records.items():
        pool_records[index] = record
    if predictor.card.review:
        uncertain_mask = pool_records["needs_review"] & ~pool_records["is_ood"]
    else:
        task = require_classification(predictor.card.task, "`review`")
        confidence = task.compute_confidence(
            pool_records["probabilities"], task.from_label_matrix(pool_records["labels"])
        )
        uncertain_mask = confidence < CONFIDENCE_THRESHOLD
    uncertain_mask &= pool_records["is_predicted"]
    classes = [match_class_name(existing_classes, name) for name in predictor.classes]
    return PoolPredictions(
        classes,
        pool_records["is_predicted"],
        pool_records["probabilities"],
        pool_records["labels"],
        uncertain_mask,
        pool_records["is_ood"],
    )
