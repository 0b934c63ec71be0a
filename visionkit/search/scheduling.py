"""Fitting of training jobs into the remaining time."""

import dataclasses
import math
import time

from visionkit.datasets.duplicate_index import FEATURE_MODEL
from visionkit.pipeline.job import TrainingJob
from visionkit.recipes import components
from visionkit.search.cost import CostModel, count_repeats
from visionkit.utils.formatting import format_count
from visionkit.utils.time_limit import DeadlineExceededError, format_duration

# An optional candidate is skipped unless it can train for this many epochs.
_MIN_EPOCHS = 2


class Scheduler:
    """A scheduler that reserves time for testing each trained model. It requires a time limit to act."""

    def __init__(self, cost_model: CostModel) -> None:
        self._cost_model = cost_model
        self._reserved_seconds = 0.0

    def require_operations(self, operation_count: float) -> None:
        """Raise `DeadlineExceededError`, before any download, if `operation_count` cannot fit in time."""
        cost_model = self._cost_model
        # bfloat16 can be several times as fast as the float32 measurement.
        if cost_model.time_limit and operation_count / (4 * cost_model.operations_per_second) > (
            cost_model.remaining_seconds - self._reserved_seconds
        ):
            raise DeadlineExceededError

    def schedule_job(
        self, job: TrainingJob, *, is_optional: bool, can_shorten: bool = True
    ) -> tuple[TrainingJob, float]:
        """Return `job` with its epochs and deadline, and the seconds after which to abandon it.

        Args:
            is_optional: Whether an earlier trial exists, so that this one may be skipped or blended with it.
            can_shorten: Whether the epoch count may be reduced, so that the learning rate schedule completes.

        Raises:
            DeadlineExceededError: `job` is optional and does not fit.
        """
        cost_model = self._cost_model
        recipe = job.recipe
        if cost_model.time_limit is None:
            return job, math.inf
        if recipe.crossfit and not is_optional:
            self._require_time_for_crossfit(job)
            return job, math.inf
        crossfit_seconds = cost_model.estimate_crossfit(job)
        reserved_seconds = self._reserved_seconds + cost_model.estimate_evaluation(job)
        if recipe.crossfit:
            if crossfit_seconds > (budget := cost_model.compute_budget(recipe, reserved_seconds)):
                raise DeadlineExceededError
            return job, budget
        reserved_seconds += crossfit_seconds if is_optional else 0  # blending fits a head on its features
        epoch_seconds = cost_model.estimate_epoch(job)
        budget = cost_model.compute_budget(recipe, reserved_seconds)
        *initial_stages, (_, planned_epochs) = recipe.allocate_epochs()
        epochs = int((budget - (crossfit_seconds if initial_stages else 0)) / epoch_seconds)
        if is_optional and epochs < min(_MIN_EPOCHS, planned_epochs):
            raise DeadlineExceededError
        if can_shorten and max(epochs, 1) < planned_epochs:
            recipe = recipe.replace_fields(epochs=recipe.epochs - planned_epochs + max(epochs, 1))
        return dataclasses.replace(job, recipe=recipe, deadline=time.monotonic() + budget), math.inf

    def _require_time_for_crossfit(self, job: TrainingJob) -> None:
        """Raise if a required `job` does not fit, because cross-fitting has no intermediate result."""
        cost_model = self._cost_model
        if job.recipe.model.name == FEATURE_MODEL:  # `require_minimum` has covered it
            return
        seconds = cost_model.estimate_crossfit(job) + cost_model.estimate_evaluation(job)
        for recipe in job.recipe.finetuned_members or ():
            model, _ = components.build_model(recipe, job.data.num_classes)
            member_job = dataclasses.replace(job, recipe=recipe, model=model)
            seconds += recipe.allocate_epochs()[-1][1] * cost_model.estimate_epoch(member_job)
        if (shortfall := -cost_model.compute_budget(job.recipe, seconds)) > 0:
            raise cost_model.create_shortfall_error(
                shortfall * count_repeats(job.recipe), str(job.recipe.model.name)
            )

    def reserve_evaluation(self, job: TrainingJob) -> None:
        """Reserve the time that the trained `job` needs if it is selected."""
        cost_model = self._cost_model
        if cost_model.time_limit:
            self._reserved_seconds += cost_model.estimate_evaluation(job)
            self._reserved_seconds += 0 if job.recipe.crossfit else cost_model.estimate_crossfit(job)

    def describe_training(self, job: TrainingJob) -> str:
        _, epochs = job.recipe.allocate_epochs()[-1]
        duration = format_duration(epochs * self._cost_model.estimate_epoch(job))
        return f" for {format_count(epochs, 'epoch')}, which takes about {duration}"
