"""Extraction of the outputs of a job's frozen branches, sharded between the processes of the run."""

import numpy as np
from torch import nn

from visionkit.datasets.cache.features import get_frozen_features
from visionkit.datasets.unlabelled import UnlabelledImages
from visionkit.engine.distributed import DistributedContext
from visionkit.models import Classifier
from visionkit.models.runtime.inference import supports_reduced_precision
from visionkit.pipeline.job import TrainingJob

_CHUNK_SIZE = 512


def extract_branch_outputs(
    job: TrainingJob,
    model: Classifier,
    unlabelled: UnlabelledImages | None = None,
    *,
    view: nn.Module | None = None,
) -> list[np.ndarray]:
    """Return the (num_images, num_outputs) outputs of each branch of `model`. Every rank must call this.

    A branch may run in reduced precision. Such outputs are never used for testing, so they are computed only
    for the training images. With `folds`, every image is tested, so one float32 pass serves all folds.
    With `unlabelled`, only those images are computed, and the rows are those of its store.
    `view` is an augmentation that precedes each branch, and is also computed only for the training images.
    """
    can_reduce_precision = job.recipe.precision != "fp32" and not job.recipe.folds
    branch_outputs = []
    for branch in model.branches:
        is_reduced = can_reduce_precision and supports_reduced_precision(branch)
        indices = job.data.splits["train"] if is_reduced or view else None
        outputs = get_frozen_features(
            unlabelled.store if unlabelled else job.data.store,
            nn.Sequential(view, branch) if view else branch,
            job.preprocessing,
            job.device,
            indices=unlabelled.indices if unlabelled else indices,
            reduced_precision=is_reduced,
            processes=DistributedContext(job.device),
        )
        assert outputs is not None
        branch_outputs.append(outputs)
    return branch_outputs


def gather_global_features(
    model: Classifier, branch_outputs: list[np.ndarray], indices: np.ndarray
) -> np.ndarray:
    """Return the (num_samples, num_features) non-patch features of `indices`, in chunks to limit memory."""
    units = getattr(model, "units", None)
    branch_features = [branch_outputs[0][:, units.patch_value_count if units else 0 :], *branch_outputs[1:]]
    chunks = np.array_split(indices, -(-len(indices) // _CHUNK_SIZE))
    return np.concatenate(
        [np.hstack([features[chunk] for features in branch_features], dtype=np.float32) for chunk in chunks]
    )
