"""An example search candidate: linear discriminant analysis (LDA) on frozen features."""

import numpy as np
from sklearn.covariance import ledoit_wolf_shrinkage
from visionkit.search import (
    FitResult,
    FoldAssignment,
    SearchCandidate,
    TrainingJob,
    extract_features,
    set_output_layer,
)

_MIN_SHRINKAGE = 0.01
_MIN_VARIANCE = 1e-6
_ABSENT_CLASS_LOGIT = -1e4


def shrinkage_lda() -> SearchCandidate:
    """Fit linear discriminant analysis with Ledoit-Wolf shrinkage on MobileNetV3's features."""
    return ShrinkageLDA("mobilenet_v3", title="Shrinkage LDA", operation_count=0.22e9)


class ShrinkageLDA(SearchCandidate):
    """A head that models each class as a Gaussian with a shared covariance. It has no hyperparameters."""

    def create_recipe(self, builder, trials):
        # LDA requires one label for each image.
        return None if builder.data.task.is_multilabel else super().create_recipe(builder, trials)

    def fit(self, job: TrainingJob) -> FitResult:
        features = extract_features(job).astype(np.float64)
        assignment = FoldAssignment.from_job(job)

        def fit_subset(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            # `update` oversamples corrected images.
            rows = np.repeat(np.flatnonzero(mask), assignment.repeat_counts[mask])
            return fit_lda(features[rows], assignment.labels[rows], assignment.num_classes)

        logits = np.zeros((len(features), assignment.num_classes))
        for fold in np.unique(assignment.folds[assignment.holdout_mask]):
            fold_mask = assignment.folds == fold
            weight, bias = fit_subset(~fold_mask)
            logits[fold_mask] = features[fold_mask] @ weight.T + bias
        set_output_layer(job, *fit_subset(np.ones(len(features), bool)))
        return FitResult(out_of_fold=assignment.select_holdout(logits))


def fit_lda(features: np.ndarray, labels: np.ndarray, num_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (num_classes, num_features) weights and (num_classes,) biases."""
    counts = np.bincount(labels, minlength=num_classes)
    center = features.mean(axis=0)
    means = np.eye(num_classes)[labels].T @ (features - center) / np.maximum(counts, 1)[:, None]
    residuals = features - center - means[labels]
    shrinkage = max(ledoit_wolf_shrinkage(residuals, assume_centered=True), _MIN_SHRINKAGE)
    covariance = (1 - shrinkage) * residuals.T @ residuals / len(residuals)
    covariance += (shrinkage * residuals.var() + _MIN_VARIANCE) * np.eye(len(covariance))
    weight = np.linalg.solve(covariance, means.T).T
    bias = np.log(np.maximum(counts, 1) / len(labels)) - (weight * (center + means / 2)).sum(axis=1)
    # The features are not Gaussian, so LDA is overconfident. This scale is within the range of calibration.
    scale = np.sqrt(features.shape[1])
    return weight / scale, np.where(counts > 0, bias / scale, _ABSENT_CLASS_LOGIT)
