"""Training of a recipe's stages with the Engine."""

import copy
import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from visionkit.datasets import ImageDataset
from visionkit.datasets.cache.features import get_frozen_features
from visionkit.engine import Callback, Checkpoint, Engine, History, State
from visionkit.engine.distributed import DistributedContext
from visionkit.errors import OptionError
from visionkit.losses.objective import create_objective
from visionkit.models import Classifier
from visionkit.models.heads import FeatureStandardizer
from visionkit.pipeline.crossfit.fitting import crossfit_head, require_linear_view
from visionkit.pipeline.distillation import configure_student_engine, select_student_data
from visionkit.pipeline.engine_arguments import build_engine_arguments
from visionkit.pipeline.initial_validation import INITIAL_STAGE, SingleStepCallback
from visionkit.pipeline.job import FitResult, TrainingJob
from visionkit.recipes import components, tracking
from visionkit.recipes.schema import StageConfig
from visionkit.runs import RunDirectory, RunFile
from visionkit.utils.schema import declare_stored_name


@declare_stored_name("_PartOfJob")
@dataclass
class _JobMetadataCallback(Callback):
    """Callback that records the parent run's images and marks the model as unfinished until calibration."""

    job: TrainingJob

    def on_train_start(self, state: State) -> None:
        state.card = dataclasses.replace(state.card, finished=False)
        state.earlier = self.job.parent_run_images


@declare_stored_name("StepLimit")
@dataclass
class _StepLimitCallback(Callback):
    """Callback that ends a stage after `max_steps` steps, or at the monotonic time `deadline`.

    Attributes:
        deadline_step: The step count at which `deadline` ended the stage, also before an interruption.
    """

    max_steps: int | None
    deadline: float | None
    deadline_step: int | None = None

    def on_step_end(self, state: State) -> None:
        deadline = self.deadline
        if self.max_steps is not None and state.step >= self.max_steps:
            state.stop_now = True
        elif deadline is not None and state.processes.run_on_rank_zero(lambda: time.monotonic() >= deadline):
            self.deadline_step = state.step
            state.stop_now = True

    def state_dict(self) -> dict[str, Any]:
        return {"deadline_step": self.deadline_step}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        # If it equals `max_steps`, the recipe already records it.
        self.deadline_step = None if saved["deadline_step"] == self.max_steps else saved["deadline_step"]


def validate_stages(job: TrainingJob) -> None:
    """Validate each stage's optimizer, loss and `freeze` against the model, before any image is read."""
    recipe = job.recipe
    model = job.model
    for index, (stage, _) in enumerate(recipe.allocate_epochs()):
        with components.prefix_errors(f"stages.{index}.optimizer" if stage.optimizer else "optimizer"):
            components.build_optimizer(stage.optimizer or recipe.optimizer, model)
        with components.prefix_errors(f"stages.{index}.loss" if stage.loss else "loss"):
            loss = components.build_component("loss", stage.loss or recipe.loss)
            create_objective(job.data.task).adapt_loss(loss, has_unknown_targets=lambda: False)
        if stage.freeze is not None and not isinstance(model, Classifier):
            raise OptionError(
                f"In the recipe, stages.{index}.freeze: {recipe.model.name} has no stages to freeze; "
                f"got {stage.freeze!r}. Remove the setting."
            )
        if stage.crossfit:
            require_linear_view(job)


def fit_stages(job: TrainingJob, run_directory: RunDirectory, *, resume: bool) -> FitResult:
    """Train `job.model` in place, and restore the best weights, which are saved in `run_directory`."""
    recipe = job.recipe
    checkpoint = Checkpoint(run_directory.path, **job.recipe.checkpoint)
    history = History()
    is_frozen = recipe.allocate_epochs()[0][0].freeze is True or recipe.model.options.get("freeze") is True
    if recipe.keeps_parent_head:
        _validate_initial_model(job, checkpoint, resume=resume)
    elif is_frozen and not job.is_warm_start:
        _fit_feature_standardization(job)
    for stage, epochs in recipe.allocate_epochs():
        if stage.freeze is not None and isinstance(job.model, Classifier):
            job.model.freeze(stage.freeze)
        if stage.crossfit:
            distributed = DistributedContext(job.device)
            if not (resume and distributed.run_on_rank_zero(lambda: run_directory.has_file(RunFile.RESUME))):
                crossfit_head(
                    dataclasses.replace(job, recipe=recipe.replace_fields(stages=[stage], epochs=epochs))
                )
            continue
        engine = _create_engine(job, stage, checkpoint)
        step_limit = _StepLimitCallback(stage.max_steps, job.deadline)
        engine.callbacks += [step_limit] if stage.max_steps or job.deadline or resume else []
        history = engine.train(
            _select_stage_data(job, stage), epochs, passes=stage.passes, stage=stage.name, resume=resume
        )
        if step_limit.deadline_step is not None:
            return FitResult(
                history, checkpoint.best_epoch, step_limit=(stage.name, step_limit.deadline_step)
            )
        if stage.max_steps:
            break
    return FitResult(history, checkpoint.best_epoch)


def _validate_initial_model(job: TrainingJob, checkpoint: Checkpoint, *, resume: bool) -> None:
    model = job.model
    frozen_stages = getattr(model, "frozen_stages", 0)
    if isinstance(model, Classifier):
        model.freeze(False)  # or the Engine would cache the frozen stages' outputs for a single step
    engine = _create_engine(job, INITIAL_STAGE, checkpoint)
    engine.callbacks += [SingleStepCallback()]
    engine.train(job.data, 1, stage=INITIAL_STAGE.name, resume=resume)
    if isinstance(model, Classifier):
        model.freeze(frozen_stages)


def _select_stage_data(job: TrainingJob, stage: StageConfig) -> ImageDataset:
    train_indices = job.data.splits["train"]
    if job.repeat_counts is not None:
        train_indices = train_indices.repeat(job.repeat_counts[train_indices])
    if job.teacher:
        return select_student_data(job, stage, train_indices)
    dataset = copy.copy(job.data)
    dataset.splits = dataset.splits | {"train": train_indices}
    return dataset


def _create_engine(job: TrainingJob, stage: StageConfig, checkpoint: Checkpoint) -> Engine:
    model = job.model.to(job.device)
    engine = Engine(model, preprocessing=job.preprocessing, **build_engine_arguments(job, stage, model))
    if job.teacher:
        configure_student_engine(engine, job)
    trackers = tracking.get_active_trackers(RunDirectory(checkpoint.folder))
    engine.callbacks += [_JobMetadataCallback(job), checkpoint, *trackers]
    return engine


def _fit_feature_standardization(job: TrainingJob) -> None:
    """Fit per-feature means and one shared scale, making the learning rate independent of the backbone."""
    model = job.model
    if isinstance(model, Classifier) and isinstance(model.head[0], FeatureStandardizer):
        features = get_frozen_features(job.data.store, model.backbone, job.preprocessing, job.device)
        assert features is not None
        train_indices = job.data.splits["train"]
        sampled_features = features[train_indices[:: -(-len(train_indices) // 5000)]]
        mean = sampled_features.mean(axis=0, dtype=np.float64)
        scale = np.full_like(mean, np.sqrt(np.mean((sampled_features - mean) ** 2)))
        model.standardize_features(torch.from_numpy(mean), torch.from_numpy(scale))
