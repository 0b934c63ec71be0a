"""Linear heads that are also fitted on fixed crops of the training images, for data with few of them."""

import dataclasses

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from visionkit.models import Classifier
from visionkit.pipeline.branch_outputs import extract_branch_outputs, gather_global_features
from visionkit.pipeline.crossfit.fold_assignment import FoldAssignment
from visionkit.pipeline.crossfit.linear_heads import fit_linear_head
from visionkit.pipeline.job import LinearHeadFit, TrainingJob


class _CropView(nn.Module):
    """A crop, resized to the input's size. `rows` and `columns` are ranges, as fractions of that size."""

    def __init__(self, rows: tuple[float, float], columns: tuple[float, float], *, is_flipped: bool) -> None:
        super().__init__()
        self._ranges = (rows, columns)
        self._is_flipped = is_flipped

    def forward(self, images: Tensor) -> Tensor:
        size = images.shape[2:]
        rows, columns = (
            slice(int(start * length), round(stop * length))
            for (start, stop), length in zip(self._ranges, size, strict=True)
        )
        view = functional.interpolate(images[:, :, rows, columns], size, mode="bilinear")
        return view.flip(3) if self._is_flipped else view


# The views are fixed, so that their features can be cached.
VIEWS = (_CropView((0, 0.85), (0, 0.72), is_flipped=True), _CropView((0.28, 1), (0.15, 1), is_flipped=False))


def fit_augmented_heads(
    job: TrainingJob, model: Classifier, features: np.ndarray, assignment: FoldAssignment
) -> list[LinearHeadFit]:
    """Fit each feature slice of `model` on the (num_samples, num_features) `features` and on `VIEWS`.

    A view is in the fold of its image. The out-of-fold logits are those of the whole images.
    """
    all_features = np.vstack([features, *extract_view_features(job, model)])
    repeated_assignment = assignment.repeat_samples(1 + len(VIEWS))
    heads = (fit_linear_head(all_features, columns, repeated_assignment) for columns in model.feature_slices)
    return [dataclasses.replace(head, logits=head.logits[: len(features)]) for head in heads]


def extract_view_features(job: TrainingJob, model: Classifier) -> list[np.ndarray]:
    """Return the (num_train, num_features) features of the training split under each of `VIEWS`."""
    indices = job.data.splits["train"]
    return [
        gather_global_features(model, extract_branch_outputs(job, model, view=view), indices)
        for view in VIEWS
    ]
