"""Inputs and outputs of the training pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from visionkit.datasets import ImageDataset
from visionkit.engine import History
from visionkit.images import Preprocessing
from visionkit.model_card import ModelCard
from visionkit.recipes.schema import Recipe
from visionkit.report.leaderboard import LeaderboardEntry
from visionkit.runs import RunImage


class OutOfFoldLogits(NamedTuple):
    """The (num_samples,) dataset indices and folds, and the (num_samples, num_classes) held-out logits."""

    indices: np.ndarray
    folds: np.ndarray
    logits: np.ndarray


@dataclass(frozen=True)
class LinearHeadFit:
    """A linear head on a slice of the model's features.

    Attributes:
        columns: The feature slice.
        weight: Weights of shape `(num_classes, num_columns)`, fitted on all samples.
        bias: Biases of shape `(num_classes,)`, fitted on all samples.
        logits: Out-of-fold logits of shape `(num_samples, num_classes)`.
    """

    columns: slice
    weight: np.ndarray
    bias: np.ndarray
    logits: np.ndarray


class MemberFit(NamedTuple):
    """The heads fitted on one model's features, and each branch's (num_images, num_outputs) outputs."""

    heads: list[LinearHeadFit]
    history: History
    cached_outputs: list[np.ndarray]


@dataclass(frozen=True)
class FitResult:
    """The result of training a job's model.

    Attributes:
        out_of_fold: After cross-fitting, the logits that replace a validation split.
        validation: The validation logits of an ensemble with fine-tuned members. `out_of_fold` then has the
            logits of its frozen members.
        member_fits: After cross-fitting, the heads of each member, which a larger ensemble can reuse.
        step_limit: The stage name and step count at which the job's deadline ended training.
        warnings: The limitations of the fit, for the console and the report.
        sets_threshold: Whether `out_of_fold` set the model's threshold, so that it cannot test the model.
    """

    history: History = field(default_factory=History)
    best_epoch: int = 0
    out_of_fold: OutOfFoldLogits | None = None
    validation: OutOfFoldLogits | None = None
    member_fits: Sequence[MemberFit] = ()
    step_limit: tuple[str, int] | None = None
    warnings: Sequence[str] = ()
    sets_threshold: bool = False

    @property
    def held_out(self) -> OutOfFoldLogits | None:
        """The held-out logits of the whole model, or None if it was trained in stages."""
        return self.validation or self.out_of_fold

    @property
    def cached_outputs(self) -> list[np.ndarray]:
        return [outputs for member_fit in self.member_fits for outputs in member_fit.cached_outputs]


class TeacherOutputs(NamedTuple):
    """The targets of distillation, which have one row for each image of `data`.

    Attributes:
        data: The job's dataset, followed by any unlabelled images with the teacher's predictions as labels.
        unlabelled_indices: The (num_unlabelled,) indices in `data` of the unlabelled images to train on.
        targets: The (num_images, num_classes) probabilities or, in regression, standardized values.
        features: The (num_images, num_components) principal components of the teacher's features.
        mean_logits: The (num_classes,) mean over the training images.
        messages: The decisions of training, which appends to this list.
    """

    data: ImageDataset
    unlabelled_indices: np.ndarray
    targets: np.ndarray
    features: np.ndarray
    mean_logits: np.ndarray
    messages: list[str]


@dataclass(frozen=True)
class TrainingJob:
    """A fully resolved recipe, with its dataset, model and device.

    Attributes:
        is_warm_start: Whether `model` has a parent run's weights. If so, feature statistics are not refitted.
        repeat_counts: The (num_images,) occurrence counts in one pass over the training split. Defaults to 1.
        parent_run_images: The training and validation images of the parent runs.
        fit_result: The result of training, if the search has already trained the model.
        leaderboard: The candidates that the search evaluated. Empty if there was no search.
        checkpoint_directory: The directory in which the search trains the model in stages.
        deadline: The monotonic time at which training in stages must end.
        teacher: The outputs that the model learns to match, if the recipe has `distillation`.
    """

    recipe: Recipe
    data: ImageDataset
    model: nn.Module
    preprocessing: Preprocessing
    device: torch.device
    is_warm_start: bool = False
    repeat_counts: np.ndarray | None = None
    parent_run_images: Sequence[RunImage] = ()
    fit_result: FitResult | None = None
    leaderboard: Sequence[LeaderboardEntry] = ()
    checkpoint_directory: Path | None = None
    deadline: float | None = None
    teacher: TeacherOutputs | None = None


@dataclass(frozen=True)
class RunOrigin:
    """Provenance metadata of a run.

    Attributes:
        data_source: The dataset's absolute path or registered name, and its `root`, for locating it later.
        command: The command that reproduces the run.
        metrics_callback: Returns extra entries for `metrics.json`. The `changes` entry is also in the report.
    """

    title: str
    data_source: Mapping[str, Any]
    command: str = ""
    metrics_callback: Callable[[ModelCard], Mapping[str, Any]] = lambda model_card: {}
