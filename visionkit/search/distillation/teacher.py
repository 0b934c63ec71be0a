"""The teacher's outputs, computed once for each image."""

import copy
import dataclasses

import numpy as np
import torch

from visionkit.datasets import ImageDataset
from visionkit.datasets.inferred_groups import InferredGroups
from visionkit.datasets.partition import EXCLUDED_SPLIT, Partition
from visionkit.datasets.splitting import draw_stratified_indices
from visionkit.datasets.unlabelled import UnlabelledImages
from visionkit.model_card import ModelCard
from visionkit.models import Classifier
from visionkit.models.ridge import clip_feature_std
from visionkit.ood import OodDetector
from visionkit.pipeline.branch_outputs import extract_branch_outputs
from visionkit.pipeline.job import TeacherOutputs, TrainingJob
from visionkit.pipeline.scorer import DatasetScorer
from visionkit.tasks import ClassificationTask

_COMPONENT_COUNT = 128
_FIT_SAMPLE_SIZE = 1024
_OOD_SAMPLE_SIZE = 256
_CHUNK_SIZE = 2048


def compute_teacher_outputs(
    teacher_job: TrainingJob, model_card: ModelCard, unlabelled: UnlabelledImages | None
) -> tuple[TeacherOutputs, UnlabelledImages | None]:
    """Return the outputs on the training and unlabelled images, and `unlabelled` with only those to use.

    The other rows are placeholders. Unlabelled images are excluded if they are related to a validation
    image, or out-of-distribution for the teacher, whose outputs would then be arbitrary.
    """
    dataset = teacher_job.data
    task = dataset.task
    train_indices = dataset.splits["train"]
    val_indices = dataset.splits["val"]
    unlabelled_indices = val_indices[:0]
    if unlabelled:
        unlabelled = unlabelled.exclude_images(unlabelled.find_related(val_indices), "validation_groups")
        unlabelled_indices = unlabelled.indices
        dataset = _append_images(dataset, unlabelled)
    scorer = _create_scorer(dataclasses.replace(teacher_job, data=dataset), model_card)

    def sample_features(indices: np.ndarray, max_count: int) -> np.ndarray:
        sample_indices = draw_stratified_indices(indices, dataset.labels, max_count)
        return scorer.compute_outputs(sample_indices, keep_features=True).features

    fit_features = sample_features(train_indices, _FIT_SAMPLE_SIZE)
    mean, projection = _fit_projection(fit_features)
    detector = None
    if len(unlabelled_indices) and len(val_indices):  # the stored detector does not match a refitted head
        detector = OodDetector.fit(
            *(sample_features(i, _OOD_SAMPLE_SIZE) for i in (train_indices, val_indices))
        )
    logits = np.zeros((len(dataset), dataset.num_classes), np.float32)
    features = np.zeros((len(dataset), projection.shape[1]), np.float32)
    outlier_mask = np.zeros(len(dataset), bool)
    indices = np.concatenate([train_indices, unlabelled_indices])
    for chunk in np.array_split(indices, -(-len(indices) // _CHUNK_SIZE)):
        outputs = scorer.compute_outputs(chunk, keep_features=True)
        logits[chunk] = outputs.logits
        features[chunk] = (outputs.features - mean) @ projection
        outlier_mask[chunk] = detector.detect_outliers(outputs.features) if detector else False
    # The teacher's calibration is not applied, because it was fitted on the validation labels.
    targets, predictions = task.predict_uncalibrated(logits)
    targets = targets if isinstance(task, ClassificationTask) else task.to_targets(predictions)
    dataset.labels[unlabelled_indices] = predictions[unlabelled_indices]
    if unlabelled:
        unlabelled = unlabelled.exclude_images(outlier_mask[unlabelled_indices], "out_of_distribution")
        unlabelled_indices = unlabelled.indices
    mean_logits = logits[train_indices].mean(axis=0)
    return TeacherOutputs(dataset, unlabelled_indices, targets, features, mean_logits, []), unlabelled


def _append_images(dataset: ImageDataset, unlabelled: UnlabelledImages) -> ImageDataset:
    """Return `dataset` with the `unlabelled` images in its training split, and zeros as their labels."""
    image_count = len(unlabelled.store)
    added_count = image_count - len(dataset)
    split_names = np.array([*dataset.partition.split_names, *[EXCLUDED_SPLIT] * added_count], "U5")
    split_names[unlabelled.indices] = "train"
    extended = copy.copy(dataset)
    extended.store = unlabelled.store
    extended.labels = np.pad(dataset.labels, [(0, added_count), (0, 0)][: dataset.labels.ndim])
    extended.partition = Partition(split_names, [])
    extended.splits = dataset.splits | {"train": np.flatnonzero(split_names == "train")}
    extended.inferred_groups = InferredGroups(unlabelled.groups, [None] * image_count)
    return extended


def _create_scorer(job: TrainingJob, model_card: ModelCard) -> DatasetScorer:
    """Return the teacher's scorer. Cached branch outputs are reused, so a second call is nearly free."""
    cached_outputs = None
    if isinstance(job.model, Classifier):
        branch_job = dataclasses.replace(job, data=job.data.merge_train_and_val())
        cached_outputs = extract_branch_outputs(branch_job, job.model)
    return DatasetScorer.from_model(job.model, model_card, job.data, job.device, cached_outputs)


def _fit_projection(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (num_features,) mean and (num_features, num_components) PCA of (num_samples, num_features).

    The components are half whitened, so that the first few do not dominate, and have a mean variance of 1.
    """
    mean = features.mean(axis=0)
    std = clip_feature_std(features.std(axis=0))
    standardized = torch.from_numpy((features - mean) / std)
    _, singular_values, components = torch.linalg.svd(standardized, full_matrices=False)
    projection = (components.T / (singular_values + 1e-3).sqrt())[:, :_COMPONENT_COUNT]
    projection /= (standardized @ projection).square().mean().sqrt() + 1e-6
    return mean, projection.numpy() / std[:, None]
