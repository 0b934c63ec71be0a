"""A trained candidate with its held-out predictions, and the comparison of two of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from visionkit.engine.distributed import DistributedContext
from visionkit.evaluation.intervals import Estimate
from visionkit.model_card import ModelCard
from visionkit.pipeline.job import TrainingJob
from visionkit.pipeline.scorer import DatasetScorer
from visionkit.tasks import Calibration, Predictions

# With fewer validation images, a model trained in stages can be neither compared nor calibrated reliably.
MIN_VALIDATION_IMAGES = 50


@dataclass(frozen=True, eq=False)
class Trial:
    """The result of evaluating a candidate or a blend.

    Attributes:
        indices: The (num_samples,) sorted dataset indices of the held-out images.
        logits: Their (num_samples, num_classes) logits.
        seconds: The training time. A blend includes that of its members.
        members: For a blend, the trials that it combines.
    """

    title: str
    job: TrainingJob
    indices: np.ndarray
    logits: np.ndarray
    seconds: float
    members: tuple[Trial, ...] = ()

    @property
    def labels(self) -> np.ndarray:
        return self.job.data.labels[self.indices]

    @property
    def groups(self) -> np.ndarray:
        return np.unique(self.job.data.groups[self.indices], return_inverse=True)[1]

    @cached_property
    def predictions(self) -> Predictions:
        """The outputs and predicted labels after calibration on these images."""
        dataset = self.job.data
        task, calibration = dataset.task.fit_calibration(
            self.logits, self.labels, Calibration(dataset.classes)
        )
        return task.predict(self.logits, calibration)

    @cached_property
    def estimate(self) -> Estimate:
        task = self.job.data.task
        return task.estimate_metrics(self.labels, *self.predictions)[task.selection_metric]

    @property
    def score_lower_bound(self) -> float:
        """The lower bound of the score's 95% confidence interval."""
        return self.estimate.compute_interval(self.groups).low

    @cached_property
    def losses(self) -> np.ndarray:
        """The (num_samples,) calibrated cross-entropies, weighted by the class size to the power -0.5."""
        return self.job.data.task.compute_losses(self.labels, self.predictions[0], balanced=True)

    def select_images(self, indices: np.ndarray) -> Self:
        """Return this trial with only those held-out images that are among the dataset `indices`."""
        mask = np.isin(self.indices, indices)
        return self if mask.all() else replace(self, indices=self.indices[mask], logits=self.logits[mask])


def create_trial(title: str, job: TrainingJob, seconds: float) -> Trial:
    """Return the trial of a trained `job`, predicting the validation split if it was trained in stages."""
    assert job.fit_result is not None
    if held_out := job.fit_result.out_of_fold:
        order = np.argsort(held_out.indices)
        return Trial(title, job, held_out.indices[order], held_out.logits[order], seconds)
    dataset = job.data
    indices = dataset.splits["val"]
    model_card = ModelCard(
        dataset.classes, job.preprocessing, None, mirror_average=job.recipe.mirror_average, task=dataset.task
    )
    scorer = DatasetScorer.from_model(job.model, model_card, dataset, job.device)
    logits = np.zeros((0, dataset.num_classes), np.float32)
    if len(indices):
        logits = DistributedContext(job.device).run_on_rank_zero(
            lambda: scorer.compute_outputs(indices).logits
        )
    return Trial(title, job, indices, logits, seconds)


class LossReduction(NamedTuple):
    mean: float
    standard_error: float


def compute_loss_reduction(baseline: Trial, trial: Trial) -> LossReduction | None:
    """Return how much lower the loss of `trial` is on the images that both hold out, or None without any.

    The loss is compared because it has more statistical power than the primary metric.
    """
    baseline = baseline.select_images(trial.indices)
    trial = trial.select_images(baseline.indices)
    if not len(trial.indices):
        return None
    differences = baseline.losses - trial.losses
    group_residuals = np.bincount(trial.groups, differences - differences.mean())
    return LossReduction(float(differences.mean()), float(np.linalg.norm(group_residuals)) / len(differences))
