"""The loss and the images with which the Engine trains a student on its teacher's cached outputs."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from visionkit.datasets import ImageDataset
from visionkit.engine import Callback, Engine, State
from visionkit.engine.optimizers import add_parameter_group
from visionkit.losses.distillation import StudentLoss
from visionkit.losses.objective import create_objective
from visionkit.models.linear_view import create_linear_view
from visionkit.pipeline.job import TrainingJob
from visionkit.recipes import components
from visionkit.recipes.schema import StageConfig
from visionkit.utils.schema import declare_stored_name

UNLABELLED_STAGE_NAME = "unlabelled"


@declare_stored_name("Student")
@dataclass
class _StudentCallback(Callback):
    """Callback that appends the inputs of `output_layer` to the logits in training, for feature matching."""

    labelled_data: ImageDataset
    output_layer: nn.Module | None

    def on_train_start(self, state: State) -> None:
        state.data = self.labelled_data  # pseudo-labels must not be stored in the run's split
        self._hook = self.output_layer and self.output_layer.register_forward_hook(_append_inputs)

    def on_train_end(self, state: State) -> None:
        if hook := getattr(self, "_hook", None):
            hook.remove()


def _append_inputs(layer: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    return torch.cat([logits, inputs[0]], dim=1) if layer.training else logits


def configure_student_engine(engine: Engine, job: TrainingJob) -> None:
    """Make `engine` train `job.model` to match the targets and the features of `job.teacher`."""
    assert job.recipe.distillation is not None
    view = (
        create_linear_view(job.model, job.preprocessing) if job.recipe.distillation.feature_weight else None
    )
    add_teacher_loss(engine, job, view.feature_width if view else 0)
    engine.callbacks.insert(0, _StudentCallback(job.data, view.head[-1] if view else None))


def add_teacher_loss(engine: Engine, job: TrainingJob, student_width: int) -> None:
    """Replace `engine.loss` with a `StudentLoss`, for outputs that include `student_width` features."""
    config = job.recipe.distillation
    assert config is not None
    assert job.teacher is not None
    dataset = job.data
    objective = create_objective(dataset.task)
    targets = dataset.task.to_targets(dataset.labels[dataset.splits["train"]])

    def prepare_loss(loss: Any) -> Any:
        loss = objective.adapt_loss(loss, lambda: bool(np.isnan(targets).any()))
        objective.prepare_loss(loss, lambda: targets, dataset.classes)
        return loss

    engine.loss = loss = StudentLoss(
        prepare_loss(engine.loss),
        prepare_loss(components.build_component("loss", config.loss)),
        job.teacher.targets,
        job.teacher.features,
        student_width,
        config.weight,
        config.feature_weight,
    ).to(job.device)
    assert isinstance(engine.optimizer, torch.optim.Optimizer)
    teacher_parameters = loss.teacher_loss.parameters() if isinstance(loss.teacher_loss, nn.Module) else ()
    add_parameter_group(engine.optimizer, [loss.projection, *teacher_parameters])


def select_student_data(job: TrainingJob, stage: StageConfig, train_indices: np.ndarray) -> ImageDataset:
    """Return the images of `stage`: the 1-D `train_indices`, and the unlabelled images in their own stage.

    All stages share one dataset and differ only in `splits`, so that they can share a checkpoint.
    """
    assert job.teacher is not None
    dataset = copy.copy(job.teacher.data)
    if stage.name == UNLABELLED_STAGE_NAME:
        train_indices = np.concatenate([train_indices, job.teacher.unlabelled_indices])
    dataset.splits = dataset.splits | {"train": train_indices}
    return dataset
