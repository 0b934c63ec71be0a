"""Distillation into the head of a frozen student.

The student's cross-fitted heads learn from all labels outside the test split. The Engine trains one more head
on the teacher's outputs, without the validation images, which then decide its weight in the blend.
"""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor, nn

from visionkit.engine import Engine, History
from visionkit.engine.inputs import TensorData
from visionkit.errors import OptionError
from visionkit.models import Classifier
from visionkit.models.ridge import clip_feature_std
from visionkit.pipeline.branch_outputs import extract_branch_outputs, gather_global_features
from visionkit.pipeline.crossfit.fitting import crossfit_head, require_linear_view
from visionkit.pipeline.distillation import add_teacher_loss
from visionkit.pipeline.engine_arguments import build_engine_arguments
from visionkit.pipeline.job import FitResult, LinearHeadFit, OutOfFoldLogits, TrainingJob

_MAX_COMPONENT_COUNT = 1536
_MIN_SCALE_COUNT = 512
_CHUNK_SIZE = 512


def fit_distilled_head(job: TrainingJob) -> FitResult:
    """Fit the head of `job.model`, with a distilled head if that lowers the loss on the validation split."""
    assert job.teacher is not None
    model = require_linear_view(job)
    if len(model.list_members()) > 1 or hasattr(model, "units"):
        raise OptionError(
            f"A student with crossfit=true must have only a linear head; got {job.recipe.model.name}."
        )
    baseline = crossfit_head(job, use_validation=True)
    assert baseline.out_of_fold is not None
    if not np.isin(baseline.out_of_fold.indices, job.data.splits["val"]).any():
        job.teacher.messages.append("The teacher's outputs are not used: there are no validation images.")
        return baseline
    head, history = _train_head(job, model)
    result = crossfit_head(job, use_validation=True, known_fits=baseline.member_fits, validation_heads=[head])
    assert result.validation is not None
    baseline_loss, loss = (
        _compute_loss(job, held_out, result.validation.indices)
        for held_out in (baseline.out_of_fold, result.validation)
    )
    is_better = loss < baseline_loss
    job.teacher.messages.append(
        f"The distilled head is {'kept' if is_better else 'discarded'}: the loss on "
        f"{len(result.validation.indices):,} validation images is {loss:.4f} with it, and "
        f"{baseline_loss:.4f} with the labels alone."
    )
    if not is_better:
        result = crossfit_head(job, use_validation=True, known_fits=baseline.member_fits)
    history = History([*history, result.history[-1] | {"epoch": len(history) + 1}])
    return dataclasses.replace(result, history=history, best_epoch=len(history))


def _compute_loss(job: TrainingJob, held_out: OutOfFoldLogits, indices: np.ndarray) -> float:
    """Return the mean loss of those rows of `held_out` that are among the 1-D dataset `indices`."""
    mask = np.isin(held_out.indices, indices)
    task = job.data.task
    outputs, _ = task.predict_uncalibrated(held_out.logits[mask])
    return float(task.compute_losses(job.data.labels[held_out.indices[mask]], outputs, balanced=True).mean())


def _train_head(job: TrainingJob, model: Classifier) -> tuple[LinearHeadFit, History]:
    """Train a linear head on the training and unlabelled images. Its logits are those of train and val."""
    assert job.teacher is not None
    recipe = job.recipe
    dataset = job.teacher.data
    outputs = extract_branch_outputs(dataclasses.replace(job, data=dataset.merge_train_and_val()), model)
    indices = np.concatenate([job.data.splits["train"], job.teacher.unlabelled_indices])
    sample_indices = np.sort(np.random.default_rng(recipe.seed).permutation(indices)[:_MAX_COMPONENT_COUNT])
    sample = torch.from_numpy(gather_global_features(model, outputs, sample_indices))
    mean, projection = _fit_whitening(sample, model.feature_slices)

    def whiten_features(rows: np.ndarray) -> Tensor:
        chunks = np.array_split(rows, math.ceil(len(rows) / _CHUNK_SIZE))
        features = (torch.from_numpy(gather_global_features(model, outputs, chunk)) for chunk in chunks)
        return torch.cat([(values - mean) @ projection for values in features])

    labelled_indices = job.data.merge_train_and_val().splits["train"]
    train_data, val_data = (
        TensorData(whiten_features(rows), dataset.labels[rows], dataset.task, dataset_indices=rows)
        for rows in (indices, job.data.splits["val"])
    )
    layer = nn.Linear(projection.shape[1], dataset.num_classes, device="meta").to_empty(device=job.device)
    layer.load_state_dict(
        {"weight": torch.zeros_like(layer.weight), "bias": torch.tensor(job.teacher.mean_logits)}
    )
    [(stage, epochs)] = recipe.allocate_epochs()
    engine = Engine(layer, **build_engine_arguments(job, stage, layer))
    add_teacher_loss(engine, job, student_width=0)
    history = engine.train(train_data, epochs, val=val_data, passes=stage.passes, stage=stage.name)
    weight = layer.weight.detach().cpu() @ projection.T
    bias = layer.bias.detach().cpu() - weight @ mean
    logits = torch.from_numpy(gather_global_features(model, outputs, labelled_indices)) @ weight.T + bias
    return LinearHeadFit(slice(0, len(mean)), weight.numpy(), bias.numpy(), logits.numpy()), history


def _fit_whitening(sample: Tensor, feature_slices: list[slice]) -> tuple[Tensor, Tensor]:
    """Return the (num_features,) mean and (num_features, num_samples) damped PCA whitening of `sample`.

    `sample` has shape (num_samples, num_features). Gradient descent does not converge on the raw features,
    which are strongly correlated. Each of `feature_slices` gets the same total variance.
    """
    mean = sample.mean(dim=0)
    scale = torch.zeros_like(mean)
    for columns in feature_slices:
        std = clip_feature_std(sample[:, columns].std(dim=0, correction=0))
        scale[columns] = 1 / (std * (len(std) * len(feature_slices)) ** 0.5)
    inputs = (sample - mean) * scale
    eigenvalues, eigenvectors = torch.linalg.eigh(inputs @ inputs.T)
    eigenvalues = eigenvalues.clamp_min(1e-4)
    # Adam moves each weight equally far, so fewer components must be larger to reach the same logits.
    factors = (max(len(sample), _MIN_SCALE_COUNT) / (eigenvalues * (eigenvalues + 1))).sqrt()
    return mean, scale[:, None] * (inputs.T @ (eigenvectors * factors))
