"""Patch heads of all folds, trained jointly with the Engine so that they share each batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.engine import Engine, History
from visionkit.engine.inputs import TensorData
from visionkit.errors import OptionError
from visionkit.models.architectures.patch_units import PatchUnits, pool_responses
from visionkit.pipeline.crossfit.fold_assignment import FOLD_COUNT, FoldAssignment
from visionkit.pipeline.engine_arguments import build_engine_arguments
from visionkit.pipeline.job import LinearHeadFit, TrainingJob

_PATCH_KEEP_FRACTION = 0.75
_DROPOUT_RATE = 0.3
_STATISTICS_SAMPLE_SIZE = 128


@dataclass(frozen=True)
class _CachedPatchArray:
    """Lazy array of cached patch features, with the image's fold appended as the last column."""

    cached_outputs: np.ndarray
    patch_value_count: int
    dataset_indices: np.ndarray
    folds: np.ndarray

    def __len__(self) -> int:
        return len(self.dataset_indices)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        patches = self.cached_outputs[self.dataset_indices[indices], : self.patch_value_count]
        return np.hstack([patches, self.folds[indices, None].astype(patches.dtype)])


class _MaxPooledLinear(torch.autograd.Function):
    """A linear layer and its maximum over (batch_size, num_patches, width) patches, which get no gradient.

    Only one patch of an image affects each unit, so a sparse sum replaces the backward matrix product.
    """

    @staticmethod
    def forward(context: Any, patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        maxima, patch_indices = functional.linear(patches, weight, bias).max(dim=1)
        context.save_for_backward(patches, patch_indices)
        return maxima

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[None, Tensor, Tensor]:
        [gradients] = output_gradients
        patches, patch_indices = context.saved_tensors
        rows = patch_indices.T + patches.shape[1] * torch.arange(len(patches))
        weight_gradients = functional.embedding_bag(
            rows, patches.flatten(0, 1), per_sample_weights=gradients.T.contiguous(), mode="sum"
        )
        return None, weight_gradients, gradients.sum(dim=0)


class _FoldHeads(nn.Module):
    """One head per fold. An image in fold k trains all heads except head k, which predicts it."""

    uses_all_parameters = True

    mean: Tensor | None
    inverse_std: Tensor

    def __init__(self, units: PatchUnits, num_classes: int) -> None:
        super().__init__()
        self.layer = nn.Linear(units.layer.in_features, units.layer.out_features)
        self.outputs = nn.ModuleList(
            nn.Linear(units.output_width // FOLD_COUNT, num_classes) for _ in range(FOLD_COUNT)
        )
        self._mean_pooling = units.mean_pooling
        norm: Any = units.norm
        self.register_buffer("mean", norm and norm.running_mean.clone())
        self.register_buffer("inverse_std", norm and (norm.running_var + norm.eps).rsqrt())

    def forward(self, inputs: Tensor) -> Tensor:
        patches = inputs[:, :-1].unflatten(1, (-1, self.layer.in_features))
        folds = inputs[:, -1].long()
        batch_indices = torch.arange(len(inputs), device=inputs.device)[:, None]
        if not self.training:
            weight, bias = (
                values.unflatten(0, (FOLD_COUNT, -1))[folds] for values in self.layer.parameters()
            )
            responses = torch.baddbmm(bias[:, None], self._standardize(patches).float(), weight.mT)
            pooled_features = pool_responses(responses, mean_pooling=self._mean_pooling)
            return torch.stack([output(pooled_features) for output in self.outputs], dim=1)[
                batch_indices[:, 0], folds
            ]
        keep_count = max(1, round(_PATCH_KEEP_FRACTION * patches.shape[1]))
        patch_ids = torch.rand(patches.shape[:2], device=inputs.device).topk(keep_count, sorted=False).indices
        pooled_features = self._pool_patches(self._standardize(patches[batch_indices, patch_ids]))
        chunks = functional.dropout(pooled_features, _DROPOUT_RATE).chunk(FOLD_COUNT, dim=1)
        logits = torch.stack(
            [output(chunk) for output, chunk in zip(self.outputs, chunks, strict=True)], dim=1
        )
        excluded_folds = torch.where(folds < 0, torch.randint_like(folds, FOLD_COUNT), folds)
        fold_offsets = torch.arange(1, FOLD_COUNT, device=inputs.device)
        return logits[batch_indices, (excluded_folds[:, None] + fold_offsets) % FOLD_COUNT]

    def _pool_patches(self, patches: Tensor) -> Tensor:
        """Map (batch_size, num_patches, width) `patches` to (batch_size, num_features)."""
        if patches.is_cpu and patches.dtype == torch.float32 and not self._mean_pooling:
            maxima = _MaxPooledLinear.apply(patches, self.layer.weight, self.layer.bias)
            return pool_responses(maxima[:, None], mean_pooling=False)
        return pool_responses(self.layer(patches), mean_pooling=self._mean_pooling)

    def _standardize(self, patches: Tensor) -> Tensor:
        """Return the cached (batch_size, num_patches, width) `patches` as the input of `layer`."""
        device_type = patches.device.type
        is_autocast = torch.is_autocast_enabled(device_type)
        if self.mean is not None:
            patches = (patches - self.mean).mul_(self.inverse_std)
        return patches.to(torch.get_autocast_dtype(device_type) if is_autocast else torch.float32)


@torch.no_grad()
def _fit_patch_statistics(units: PatchUnits, cached_outputs: np.ndarray, indices: np.ndarray) -> None:
    """Set the statistics of `units.norm` from a sample of the (num_samples,) `indices`."""
    if (norm := units.norm) is not None:
        sample_indices = indices[:: -(-len(indices) // _STATISTICS_SAMPLE_SIZE)]
        values = torch.from_numpy(cached_outputs[sample_indices, : units.patch_value_count])
        patches = values.float().reshape(-1, norm.num_features)
        for name, statistic in (
            ("running_mean", patches.mean(0)),
            ("running_var", patches.var(0, correction=0)),
        ):
            norm.get_buffer(name).copy_(statistic)


def fit_patch_heads(
    job: TrainingJob,
    patch_units: PatchUnits,
    cached_outputs: np.ndarray,
    first_column: int,
    assignment: FoldAssignment,
) -> tuple[LinearHeadFit, History]:
    """Train `patch_units`, split evenly among the folds. Their features start at index `first_column`.

    `cached_outputs` has shape (num_images, num_outputs).
    """
    recipe = job.recipe
    unit_count = patch_units.layer.out_features
    if unit_count % FOLD_COUNT:
        raise OptionError(f"In the recipe, model.units must be a multiple of {FOLD_COUNT}; got {unit_count}.")
    _fit_patch_statistics(patch_units, cached_outputs, assignment.indices)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        heads = _FoldHeads(patch_units, assignment.num_classes).to(job.device)

    def create_tensor_data(indices: np.ndarray) -> TensorData:
        patches = _CachedPatchArray(
            cached_outputs,
            patch_units.patch_value_count,
            assignment.indices[indices],
            assignment.folds[indices],
        )
        return TensorData(
            patches, assignment.labels[indices], job.data.task, dataset_indices=patches.dataset_indices
        )

    [(stage, epochs)] = recipe.allocate_epochs()
    holdout_indices = np.flatnonzero(assignment.holdout_mask)
    engine = Engine(heads, **build_engine_arguments(job, stage, heads))
    engine.precision = "mixed" if recipe.precision == "auto" else recipe.precision
    train_indices = np.arange(len(assignment.indices)).repeat(assignment.repeat_counts)
    val_data = create_tensor_data(holdout_indices) if len(holdout_indices) else None
    train_data = create_tensor_data(train_indices)
    history = engine.train(train_data, epochs, val=val_data, passes=stage.passes, stage=stage.name)
    logits = np.zeros((len(assignment.indices), assignment.num_classes), np.float32)
    if val_data:
        logits[holdout_indices] = engine.validate(val_data).logits
    patch_units.layer.load_state_dict(heads.layer.state_dict())
    weights, biases = zip(
        *([param.detach().cpu().numpy() for param in output.parameters()] for output in heads.outputs),
        strict=True,
    )
    columns = slice(first_column, first_column + patch_units.output_width)
    return LinearHeadFit(columns, np.hstack(weights) / FOLD_COUNT, np.mean(biases, axis=0), logits), history
