"""Inference and scoring on a dataset, using the pixel and feature caches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn

from visionkit import report
from visionkit.cases.model import index_cases
from visionkit.datasets import ImageDataset
from visionkit.datasets.audit.findings import has_only_duplicate_groups
from visionkit.datasets.cache.features import get_frozen_features
from visionkit.datasets.cache.pixels import PixelArray
from visionkit.datasets.cache.row_subset import has_rows
from visionkit.deploy.backend import InferenceBackend, ModelOutputs, run_inference
from visionkit.deploy.torch_backend import TorchBackend
from visionkit.evaluation import OperatingScores, score_operating_point
from visionkit.evaluation.arrays import UNKNOWN_LABEL
from visionkit.model_card import ModelCard
from visionkit.models import Classifier
from visionkit.models.runtime.inference import optimize_for_inference
from visionkit.models.runtime.runner import InferenceRunner
from visionkit.pipeline.report_images import compute_report_heatmaps, list_heatmap_methods
from visionkit.prediction import predict_from_logits, require_finite_outputs
from visionkit.tasks import OperatingThreshold, Predictions, require_classification

_OOD_CHUNK_SIZE = 4096
# Maps (batch_size,) dataset indices to the (batch_size, num_outputs) outputs of one branch.
type _BranchReader = Callable[[np.ndarray], torch.Tensor]


@dataclass(frozen=True)
class DatasetScorer:
    """A model's predictions and scores on the images of `data`.

    Attributes:
        cached_outputs: Each branch's (num_images, num_outputs) outputs from cross-fitting. They may be
            approximate, so only `compute_outputs` uses them.
    """

    backend: InferenceBackend
    model_card: ModelCard
    data: ImageDataset
    cached_outputs: list[np.ndarray] | None = None
    model_source: object = "The model"

    @classmethod
    def from_model(
        cls,
        model: nn.Module,
        model_card: ModelCard,
        dataset: ImageDataset,
        device: torch.device,
        cached_outputs: list[np.ndarray] | None = None,
    ) -> DatasetScorer:
        return cls(TorchBackend(model, model_card, device), model_card, dataset, cached_outputs)

    def compute_outputs(self, indices: np.ndarray, *, keep_features: bool = False) -> ModelOutputs:
        """Return outputs for calibration, from `cached_outputs` if they have all (num_samples,) `indices`."""
        if self.cached_outputs and all(has_rows(outputs, indices) for outputs in self.cached_outputs):
            return self._run_model(self._create_branch_backend(self.cached_outputs), indices, keep_features)
        return self._run_model(self._exact_backend, indices, keep_features)

    @cached_property
    def _exact_backend(self) -> InferenceBackend:
        """The backend that matches prediction, and skips the branches whose float32 outputs are cached."""
        backend = self.backend
        preprocessing = self.model_card.preprocessing
        if not (isinstance(backend, TorchBackend) and isinstance(backend.model, Classifier)):
            return backend
        if preprocessing is None or self.model_card.mirror_average:
            return backend
        branch_outputs = [
            get_frozen_features(self.data.store, branch, preprocessing, backend.device, compute=False)
            for branch in backend.model.branches
        ]
        if all(outputs is None for outputs in branch_outputs):
            return backend
        return self._create_branch_backend(branch_outputs)

    def _create_branch_backend(self, branch_outputs: Sequence[np.ndarray | None]) -> _CachedFeatureBackend:
        """Return a backend that reads each (num_images, num_outputs) array, or runs the branch if None."""
        backend = self.backend
        assert isinstance(backend, TorchBackend)
        assert isinstance(backend.model, Classifier)
        device = backend.device

        def create_reader(branch: nn.Module, outputs: np.ndarray | None) -> _BranchReader:
            if outputs is not None:
                return lambda indices: torch.from_numpy(outputs[indices]).to(device)
            pixels = self._load_pixels()
            runner = InferenceRunner(
                optimize_for_inference(branch, device), device, self.model_card.preprocessing
            )
            return lambda indices: runner.run_batch(pixels[indices])[0]

        readers = list(map(create_reader, backend.model.branches, branch_outputs, strict=True))
        return _CachedFeatureBackend(backend, readers, backend.batch_size)

    def _run_model(self, backend: InferenceBackend, indices: np.ndarray, keep_features: bool) -> ModelOutputs:
        inputs = (
            np.arange(len(self.data)) if isinstance(backend, _CachedFeatureBackend) else self._load_pixels()
        )
        outputs = run_inference(backend, inputs, indices, keep_features=keep_features)
        require_finite_outputs(outputs.logits, self.model_source)
        return outputs

    def _predict_logits(self, indices: np.ndarray) -> np.ndarray:
        return self._run_model(self._exact_backend, indices, keep_features=False).logits

    def predict(self, indices: np.ndarray) -> Predictions:
        """Return probabilities and predictions for `indices`, zero-padded to `self.data.num_classes`."""
        num_classes = len(self.model_card.classes)
        logits = self._predict_logits(indices) if len(indices) else np.zeros((0, num_classes))
        padding = [(0, 0), (0, self.data.num_classes - logits.shape[1])]
        probabilities, predictions = predict_from_logits(logits, self.model_card)
        return np.pad(probabilities, padding), np.pad(predictions, padding[: predictions.ndim])

    def compute_results(
        self, indices: np.ndarray, train_labels: np.ndarray | None = None, logits: np.ndarray | None = None
    ) -> report.Results:
        """Score the model's predictions on the (num_samples,) `indices`.

        If (num_samples, num_classes) `logits` are passed, inference and heatmaps are skipped.
        Otherwise, a model of cases is scored once for each case, which its deciding image represents.
        `train_labels`, of shape (num_train,) or (num_train, num_classes), determine the baseline scores.
        """
        model_card = self.model_card
        dataset = self.data
        scored_logits, ood_mask = self._predict_with_ood(indices) if logits is None else (logits, None)
        if logits is None and model_card.case_model:
            image_cells = [dataset.columns[index] for index in indices]
            outputs = model_card.case_model.combine_images(model_card.task, scored_logits, image_cells)
            if ood_mask is not None:
                cases = index_cases(image_cells)
                ood_mask = np.array([ood_mask[case].any() for case in cases])
                ood_mask |= [model_card.case_model.is_unfamiliar(image_cells[case[0]]) for case in cases]
            scored_logits = outputs.logits
            indices = indices[outputs.select_images()]
        labels = dataset.labels[indices]
        groups = dataset.groups[indices]
        paths = [dataset.paths[index] for index in indices]
        probabilities, predictions = predict_from_logits(scored_logits, model_card)

        def compute_heatmaps(
            selected_paths: Sequence[str], classes: Sequence[int]
        ) -> list[tuple[np.ndarray, np.ndarray]]:
            selected_indices = indices[[paths.index(path) for path in selected_paths]]
            pixels = self._load_pixels()[selected_indices]
            original_sizes = dataset.store.sizes[selected_indices]
            return compute_report_heatmaps(self.backend, model_card, pixels, original_sizes, classes)

        scores = model_card.task.compute_scores(
            labels,
            probabilities,
            model_card.classes,
            predicted=predictions,
            groups=groups,
            train_labels=train_labels,
        )
        operating_points = [
            _evaluate_operating_point(point, model_card, labels, predictions, groups)
            for point in model_card.task.list_operating_points(model_card.calibration)
        ]
        return report.Results(
            scores,
            paths,
            labels,
            probabilities,
            predictions,
            temperature=None if model_card.temperature == 1 else model_card.temperature,
            operating_point=operating_points[0] if operating_points else None,
            other_operating_points=operating_points[1:],
            unfamiliar=ood_mask,
            review_rule=model_card.review,
            thresholds=model_card.task.list_fitted_thresholds(),
            explain=compute_heatmaps if logits is None else None,
            heatmap_methods=list_heatmap_methods(self.backend),
            task_name=model_card.task.name,
            clusters=groups,
            unit="case" if model_card.case_model else "image",
            groups_are_duplicates=has_only_duplicate_groups(dataset),
            cells=[dataset.cells_of(index) | dataset.get_inferred_group_column(index) for index in indices],
        )

    def _predict_with_ood(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return (num_samples, num_classes) logits, and the (num_samples,) OOD mask if review needs it."""
        if not self.model_card.review or (detector := self.model_card.detector) is None:
            return self._predict_logits(indices), None
        logits = []
        ood_masks = []
        for chunk in np.array_split(indices, -(-len(indices) // _OOD_CHUNK_SIZE)):
            outputs = self._run_model(self._exact_backend, chunk, keep_features=True)
            logits.append(outputs.logits)
            ood_masks.append(detector.detect_outliers(outputs.features))
        return np.concatenate(logits), np.concatenate(ood_masks)

    def _load_pixels(self) -> PixelArray:
        assert self.model_card.preprocessing is not None
        return self.data.store.get_pixels(self.model_card.preprocessing)


def _evaluate_operating_point(
    point: OperatingThreshold,
    model_card: ModelCard,
    labels: np.ndarray,
    predictions: np.ndarray,
    groups: np.ndarray,
) -> report.OperatingPoint:
    class_mask = np.isin(model_card.classes, point.positive)
    task = require_classification(model_card.task, "An operating point")
    targets, decisions = (
        task.to_label_matrix(values, len(class_mask))[:, class_mask].max(axis=1)
        for values in (labels, predictions)
    )
    observed_mask = targets != UNKNOWN_LABEL
    scores = OperatingScores(
        0, 0, None, None, dict.fromkeys(("sensitivity", "specificity", "precision", "npv"))
    )
    if observed_mask.any():
        scores = score_operating_point(
            targets[observed_mask], decisions[observed_mask], [1], groups[observed_mask]
        )
    return report.OperatingPoint(
        point.positive, point.threshold, scores, point.sensitivity, point.specificity
    )


class _ClassifierHead(nn.Module):
    """The layers after a classifier's branches, from (batch_size, num_outputs) to logits and features."""

    def __init__(self, model: Classifier, branch_widths: list[int]) -> None:
        super().__init__()
        self.model = model
        self._branch_widths = branch_widths

    def forward(self, branch_outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = self.model.compute_pooled_features(branch_outputs.split(self._branch_widths, dim=1))
        return self.model.head(features), self.model.select_embedding(features)


@dataclass
class _CachedFeatureBackend:
    """A backend whose inputs are dataset indices, so that branch outputs can come from the cache."""

    backend: TorchBackend
    readers: list[_BranchReader]
    batch_size: int

    def __call__(self, batch: np.ndarray) -> ModelOutputs:
        model = self.backend.model
        device = self.backend.device
        assert isinstance(model, Classifier)
        branch_outputs = [read_outputs(batch).float() for read_outputs in self.readers]
        head = _ClassifierHead(model.to(device), [outputs.shape[1] for outputs in branch_outputs])
        outputs = InferenceRunner(head, device).run_batch(torch.cat(branch_outputs, dim=1))
        return ModelOutputs(*(values.cpu().numpy() for values in outputs))

    def compute_heatmaps(self, pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return self.backend.compute_heatmaps(pixels, classes)
