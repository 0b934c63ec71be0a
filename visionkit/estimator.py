"""A scikit-learn estimator that trains with `visionkit.train`."""

import os
import tempfile
import tomllib
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets, is_multilabel
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from visionkit.datasets import ImageDataset
from visionkit.datasets.formats.in_memory import create_array_dataset
from visionkit.deploy import load
from visionkit.deploy.backend import ModelOutputs
from visionkit.errors import DataError, VisionkitWarning
from visionkit.pipeline.image_outputs import compute_cached_outputs, compute_streamed_outputs
from visionkit.pipeline.run import Run
from visionkit.prediction import predict_from_logits
from visionkit.recipes.loader import RecipeLike
from visionkit.runs import RunDirectory, RunFile
from visionkit.tasks import Predictions
from visionkit.utils import progress
from visionkit.utils.storage import write_atomically
from visionkit.workflows.train import train

# In float32, the features that one fold caches for training also serve the predictions of another.
_DEFAULT_SETTINGS = {"split.test": 0.0, "precision": "fp32"}
# For fewer images, validating a cache entry costs more than inference.
_MIN_CACHED_IMAGE_COUNT = 32


class ImageClassifier(ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn classifier for images. `fit` runs `train` without a test split or a report.

    `X` is a sequence of paths, PIL images or arrays, or one array of shape (num_images, H, W[, C]).
    The other parameters equal those of `train`.

    `fit` sets `classes_`, the (num_classes,) sorted labels or the column indices of a multi-label `y`, and
    `predictor_`, the fitted model as `load` returns it.

    Args:
        random_state: The `seed` of `train`, or a `RandomState` to draw it from. None is the recipe's seed.
        verbose: Whether to print progress and the audit's warnings to standard error.
    """

    def __init__(
        self,
        recipe: RecipeLike | None = None,
        *,
        model: str | os.PathLike[str] | None = None,
        finetune: bool = False,
        candidates: str | Sequence[str] | None = None,
        time_limit: float | str | None = None,
        loss: str | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        batch_size: int | None = None,
        image_size: int | None = None,
        settings: Mapping[str, Any] | None = None,
        device: str = "auto",
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.recipe = recipe
        self.model = model
        self.finetune = finetune
        self.candidates = candidates
        self.time_limit = time_limit
        self.loss = loss
        self.epochs = epochs
        self.lr = lr
        self.batch_size = batch_size
        self.image_size = image_size
        self.settings = settings
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Select, train and calibrate a model. Unreadable images are excluded, with a warning.

        Args:
            X: The images.
            y: The (num_images,) labels, or a multi-label 0/1 matrix of shape (num_images, num_classes).
            groups: The (num_images,) patient or scene ids, which the internal cross-validation never divides.
        """
        dataset, classes = _create_dataset(X, y, groups)
        # A grid from `np.arange` or `np.logspace` has NumPy scalars, which recipes reject.
        options = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in self.get_params(deep=False).items()
        }
        seed = options.pop("random_state")
        if not isinstance(seed, int | None):
            seed = int(check_random_state(seed).randint(2**31 - 1))
        options["settings"] = {**_DEFAULT_SETTINGS, **(self.settings or {})}
        with progress.enable_output(options.pop("verbose")), tempfile.TemporaryDirectory() as directory:
            run = train(dataset, directory, seed=seed, report=False, **options)
            self.predictor_ = load(run, device=self.device)
            paths = (run.folder / file for file in RunFile if file != RunFile.RESUME)
            self._run_files = {path.name: path.read_bytes() for path in paths if path.exists()}
        model_classes = self.predictor_.classes  # the recipe's `data.order` may have reordered them
        if set(model_classes) != set(dataset.classes):
            raise DataError(f"`data.order` must list only the classes of `y`; got {model_classes}.")
        self._output_indices = np.array([*map(model_classes.index, dataset.classes)])
        self.classes_ = classes
        # Only frozen features recur in other fits. The limit keeps bulk prediction from filling the cache.
        is_frozen = tomllib.loads(self._run_files[RunFile.RECIPE].decode())["crossfit"]
        self._max_cached_image_count = 2 * len(dataset) if is_frozen else 0
        for message in [*_describe_unreadable_images(dataset), *run.metrics.get("notes", ())]:
            warnings.warn(message, VisionkitWarning, stacklevel=2)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return (num_images,) labels from `classes_`, or a multi-label (num_images, num_classes) matrix."""
        _, predicted = self._compute_predictions(X)
        if self.predictor_.card.task.is_multilabel:
            return predicted.astype(int)
        classes_by_output = self.classes_[self._output_indices.argsort()]
        return classes_by_output[predicted]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the calibrated probabilities (num_images, num_classes), in the order of `classes_`."""
        return self._compute_predictions(X)[0][:, self._output_indices]

    def transform(self, X: Any) -> np.ndarray:
        """Return the float32 embeddings (num_images, num_features) that the model's head receives."""
        return self._compute_outputs(X, keep_features=True).features

    def save(self, out: str | os.PathLike[str]) -> Run:
        """Write the model as a run in the directory `out`, which must not already contain a run."""
        check_is_fitted(self)
        run_directory = RunDirectory(Path(out).expanduser())
        with run_directory.acquire_lock():
            run_directory.reject_overwrite(resume=False)
            for name, content in self._run_files.items():
                write_atomically(run_directory.path / name, content)
        return Run(run_directory.path, run_directory.read_metrics())

    def _compute_predictions(self, X: Any) -> Predictions:
        return predict_from_logits(self._compute_outputs(X, keep_features=False).logits, self.predictor_.card)

    def _compute_outputs(self, X: Any, *, keep_features: bool) -> ModelOutputs:
        check_is_fitted(self)
        images = _validate_images(X)
        dataset = create_array_dataset(images, np.zeros(len(images), int))
        use_cache = _MIN_CACHED_IMAGE_COUNT <= len(dataset) <= self._max_cached_image_count
        compute_outputs = compute_cached_outputs if use_cache else compute_streamed_outputs
        with progress.enable_output(self.verbose):
            return compute_outputs(self.predictor_, dataset, keep_features=keep_features)

    @property
    def _n_features_out(self) -> int:
        """The embedding width, which `get_feature_names_out` reads."""
        pixels = np.zeros((1, *self.predictor_.preprocessing.shape), np.uint8)
        return self.predictor_.backend(pixels).features.shape[1]

    def __getstate__(self) -> dict[str, Any]:
        """Store the model as run files only, which are independent of the device and of module classes."""
        return {name: value for name, value in super().__getstate__().items() if name != "predictor_"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_run_files" in state:
            with tempfile.TemporaryDirectory() as directory:
                self.predictor_ = load(self.save(directory), device=self.device)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        tags.input_tags.string = True
        tags.classifier_tags.multi_label = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        tags.non_deterministic = self.time_limit is not None
        return tags


def _validate_images(X: Any) -> Any:
    """Return `X` as a sequence of images. A table with one column, as from a `ColumnTransformer`, is one."""
    if isinstance(X, str | bytes | os.PathLike) or not hasattr(X, "__len__"):
        raise DataError(f"`X` must be a list or an array of images or paths; got one {type(X).__name__}.")
    if getattr(X, "ndim", None) != 2:
        return X
    table = np.asarray(X)
    if table.shape[1:] != (1,) or table.dtype.kind not in "OUT":
        raise DataError(
            f"A 2-D `X` must be one column of paths or images; got shape {X.shape} and dtype {table.dtype}. "
            "Reshape pixels to (num_images, H, W) or (num_images, H, W, C)."
        )
    return table[:, 0]


def _create_dataset(X: Any, y: Any, groups: Any) -> tuple[ImageDataset, np.ndarray]:
    """Return the dataset and the (num_classes,) value of `classes_`."""
    if y is None:
        raise DataError("ImageClassifier requires y to be passed, but the target y is None.")
    images = _validate_images(X)
    if is_multilabel(y):
        labels = check_array(y, accept_sparse=False, input_name="y")
        classes = np.arange(labels.shape[1])
        names = [str(name) for name in getattr(y, "columns", classes)]
        return create_array_dataset(images, labels, names, groups, task="multi"), classes
    y = column_or_1d(y, warn=True)
    check_classification_targets(y)
    classes, labels = np.unique(y, return_inverse=True)
    if len(classes) == 1:
        raise DataError(f"`y` must have 2 or more classes; got 1 class, {classes.tolist()[0]!r}.")
    return create_array_dataset(images, labels, [*map(str, classes)], groups, task="single"), classes


def _describe_unreadable_images(dataset: ImageDataset) -> list[str]:
    errors = dataset.store.decode_errors
    return [
        f"Excluded {len(errors):,} of {len(dataset):,} images that cannot be read, such as "
        f"{dataset.paths[index]}: {errors[index]}"
        for index in sorted(errors)[:1]
    ]
