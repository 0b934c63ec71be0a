"""The Engine, which trains, validates and tests any model."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from visionkit.augmentations import Augmentation
from visionkit.datasets import ImageDataset, open_data
from visionkit.datasets.intensity_windows import describe_windows, resolve_auto_window
from visionkit.engine import adapters, memory_format, seeding
from visionkit.engine.callbacks.base import Callback
from visionkit.engine.data_adapter import DataAdapter
from visionkit.engine.default_preprocessing import infer_model_preprocessing
from visionkit.engine.distributed import DistributedContext
from visionkit.engine.evaluator import Evaluator, MetricFunction
from visionkit.engine.frozen_layers import FrozenLayerTracker
from visionkit.engine.inputs import EngineData, TensorData, apply_task, prepare_prediction_data
from visionkit.engine.loop_builder import TrainArguments, build_training_loop
from visionkit.engine.lr_finder import RateSearch, find_learning_rate
from visionkit.engine.results import History, Result
from visionkit.engine.split_tracker import SplitTracker
from visionkit.engine.targets import detect_task, has_unknown_targets
from visionkit.errors import DataError, OptionError
from visionkit.images import Preprocessing
from visionkit.losses import CrossEntropy
from visionkit.losses.objective import create_objective
from visionkit.models.runtime.devices import raise_if_device_error, select_device
from visionkit.models.runtime.mps import use_mps_fallbacks
from visionkit.models.serialization import apply_recorded_window, record_intensity_window
from visionkit.prediction import require_finite_outputs
from visionkit.registry import get_registry, get_spec
from visionkit.tasks import create_task
from visionkit.tasks.class_order import resolve_order
from visionkit.utils import progress
from visionkit.utils.allocator import raise_malloc_thresholds


class Engine:
    """A trainer that handles the device, precision and optimizer step. Callbacks add all other behavior.

    Args:
        model: Any module that returns logits of shape (batch_size, num_classes).
        loss: A registered name or a loss function. Defaults to cross-entropy, or to binary cross-entropy
            for multi-label classification.
        optimizer: A registered name, or a torch optimizer instance or class. Defaults to fused AdamW.
        callbacks: Callbacks, registered names, or torch or timm schedulers. They run in list order.
        lr: The learning rate, if the Engine creates the optimizer. Defaults to the optimizer's default: for
            Adam and AdamW 1e-3, or 2e-4 when fine-tuning a pretrained backbone.
        augmentations: Augmentations, registered names or torchvision transforms. Per-image augmentations
            run first, in list order, followed by per-batch augmentations.
        metrics: A mapping from name to `function(labels, probabilities) -> float`. Each metric appears in
            the history as `val_NAME`, where any callback can monitor it.
        task: A registered task, such as `single` or `regression`. By default it is inferred from the labels;
            a DataLoader's target rows that all sum to 1 are soft labels.
        preprocessing: The conversion of images to model inputs. A model from `build` provides its own.
        batch_size: The global batch size, summed over all processes.
        accumulation: The number of batches per optimizer step (gradient accumulation).
        oversample: Whether to sample every class with equal probability.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        precision: `auto`, `mixed` or `fp32`, for training steps. Evaluation always uses float32.
        seed: The seed for shuffling, augmentation and dropout. Defaults to that of `seed_everything`, or 0.
        progress: Whether to print progress to standard error.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: adapters.LossFunction | str | None = None,
        optimizer: adapters.OptimizerLike = None,
        callbacks: Sequence[Callback | LRScheduler | str | Mapping[str, Any]] = (),
        *,
        lr: float | None = None,
        augmentations: Sequence[Augmentation | str | Callable[..., Any]] | Callable[..., Any] = (),
        metrics: Mapping[str, MetricFunction] | None = None,
        task: str | None = None,
        preprocessing: Preprocessing | None = None,
        batch_size: int = 32,
        accumulation: int = 1,
        oversample: bool = False,
        device: str | torch.device = "auto",
        precision: memory_format.Precision = "auto",
        seed: int | None = None,
        progress: bool = True,
    ) -> None:
        _require_positive(batch_size=batch_size, accumulation=accumulation)
        if precision not in ("auto", "mixed", "fp32"):
            raise OptionError(f"`precision` must be 'auto', 'mixed' or 'fp32'; got {precision!r}.")
        self.device = select_device(device)
        self.model = model.to(self.device)
        self.loss = CrossEntropy() if loss is None else adapters.resolve_loss(loss)
        self.task = create_task(task or "single")
        self._is_task_fixed = task is not None
        self._default_loss = self.loss if loss is None else None
        if isinstance(self.loss, nn.Module):
            self.loss.to(self.device)
        self.callbacks = adapters.resolve_callbacks(callbacks)
        self.lr = lr
        self.optimizer = adapters.resolve_optimizer(optimizer, lr, self.callbacks)
        self.augmentations = adapters.resolve_augmentations(augmentations)
        self.preprocessing = preprocessing or getattr(get_spec(model), "preprocessing", None)
        self.batch_size = batch_size
        self.accumulation = accumulation
        self.oversample = oversample
        self.precision = precision
        self.progress = progress
        self.seed = seeding.get_default_seed() if seed is None else seed
        self.processes = DistributedContext(self.device)
        self._evaluator = Evaluator(self.loss, self.task, metrics or {}, self.processes, self.device)
        self._split_tracker = SplitTracker()
        self._frozen_layers = FrozenLayerTracker()
        self._stages: list[str] = []

    def train(
        self,
        data: Any,
        epochs: int = 10,
        *,
        val: Any = None,
        passes: int = 1,
        stage: str = "train",
        resume: bool = False,
    ) -> History:
        """Train the model, validating after every epoch.

        Args:
            data: Images (an `ImageDataset` or any input of `open_data`), which are split into training,
                validation and test sets; or a `DataLoader` or float tensors `(inputs, labels)`, used unsplit.
            epochs: The number of epochs. With `resume`, it includes the completed epochs.
            val: Separate validation data, in any format that `data` accepts.
            passes: The number of passes over the data per epoch, to lengthen very short epochs.
            stage: The name of this call within a multi-stage run.
            resume: Whether to resume from the state saved by the `Checkpoint` callback, if there is one.
        """
        _require_positive(epochs=epochs, passes=passes)
        self._adapt_components()
        if resume and all(type(callback).on_restore is Callback.on_restore for callback in self.callbacks):
            raise OptionError(
                "`resume=True` requires a Checkpoint in `callbacks` to locate the run; got "
                f"{[type(callback).__name__ for callback in self.callbacks]}."
            )
        raise_malloc_thresholds()
        with self._enter_runtime_context():
            arguments = TrainArguments(epochs, passes, [*self._stages, stage], resume)
            loop = build_training_loop(self, data, val, arguments)
            loop.run_stage()
        self._stages.append(stage)
        return History(loop.state.history)

    def find_lr(self, data: Any, *, start: float = 1e-6, end: float = 1.0, steps: int = 100) -> RateSearch:
        """Suggest a learning rate from a range test on a copy of the model. The Engine is not modified.

        Args:
            data: The data, as for `train`. Only the training split is used.
            start: The initial learning rate.
            end: The final learning rate, unless the loss diverges earlier.
            steps: The number of learning rates to test.
        """
        self._adapt_components()
        return find_learning_rate(self, data, start, end, steps)

    def validate(self, data: Any) -> Result:
        """Evaluate the validation split of `data`, selected as in `test`."""
        return self._evaluate_split(data, "val")

    def test(self, data: Any) -> Result:
        """Evaluate the test split of the training data, or of data with a predefined split.

        Other data is evaluated in full. An untrained Engine cannot identify the training data, so it splits
        a dataset, directory or manifest as `train` would, and evaluates arrays and loaders in full.
        """
        return self._evaluate_split(data, "test")

    def predict(self, images: Any) -> np.ndarray:
        """Return probabilities of shape (num_samples, num_classes) or, in regression, values in 1 column.

        `images` is any input of `Predictor.predict`, a `DataLoader` or a dataset. Float tensors are not
        preprocessed, unless the model was trained on images and their values are in [0, 1].
        """
        with self._enter_runtime_context():
            data = prepare_prediction_data(
                images, self.preprocessing, trained_on_images=self._split_tracker.is_trained_on_images
            )
            if isinstance(data, ImageDataset) and data.store.decode_errors:
                index, reason = min(data.store.decode_errors.items())
                raise DataError(f"Cannot read {data.paths[index]}: {reason}")
            data_adapter = dataclasses.replace(self._create_data_adapter(data), has_labels=False)
            logits, _ = self._evaluator.compute_logits(data_adapter, None)
            return self.task.predict_uncalibrated(require_finite_outputs(logits.numpy()))[0]

    def _adapt_components(self) -> None:
        """Re-resolve `loss`, `callbacks`, `optimizer` and `augmentations`, which the user may reassign."""
        self.loss = adapters.resolve_loss(self.loss)
        self.callbacks = adapters.resolve_callbacks(self.callbacks)
        self.optimizer = adapters.resolve_optimizer(self.optimizer, self.lr, self.callbacks)
        self.augmentations = adapters.resolve_augmentations(self.augmentations)
        self._evaluator.loss = self.loss

    @contextlib.contextmanager
    def _enter_runtime_context(self) -> Iterator[None]:
        """Isolate RNG state and translate errors. On exit, restore the contiguous format for user code."""
        self._frozen_layers.record_eval_layers(self.model)
        with (
            progress.enable_output(self.progress),
            seeding.preserve_rng_state(self.device),
            self.processes.translate_errors(),
        ):
            try:
                with use_mps_fallbacks(self.device):
                    yield
            except (RuntimeError, MemoryError) as error:
                raise_if_device_error(error)
                raise
            finally:
                memory_format.restore_contiguous_format(self.model.eval())
                if isinstance(self.optimizer, Optimizer):
                    memory_format.align_optimizer_state(self.optimizer)

    def _resolve_task(self, data: EngineData, *, persist: bool = True) -> EngineData:
        """Infer the task from `data` unless it is already fixed, and return `data` converted to that task."""
        if not self._is_task_fixed:
            self.task = detect_task(data)
        objective = create_objective(self.task)
        loss = adapters.resolve_loss(self.loss)
        default_factory = get_registry("loss").get_factory(objective.default_loss)
        if loss is self._default_loss and type(loss) is not default_factory:
            loss = default_factory()
        loss = objective.adapt_loss(loss, lambda: has_unknown_targets(data))
        self._evaluator.loss = loss
        self._evaluator.task = self.task
        if persist:
            self.loss = loss
            self._is_task_fixed = True
        if isinstance(data, TensorData):
            return apply_task(data, self.task)
        if not isinstance(data, ImageDataset):
            return data
        if self.task.is_ordered and not data.task.is_ordered:
            return data.with_classes(resolve_order(data.classes, self._split_tracker.classes), self.task)
        return data.with_classes(data.classes, self.task)

    def _create_data_adapter(
        self, data: EngineData, *, is_training: bool = False, **options: bool
    ) -> DataAdapter:
        if self.preprocessing is None and isinstance(data, ImageDataset):
            self.preprocessing = infer_model_preprocessing(data, self.model)
        if self.preprocessing is not None:
            self.preprocessing = apply_recorded_window(self.preprocessing, self.model)
            if is_training and isinstance(data, ImageDataset):
                if self.preprocessing.window == "auto":
                    self.preprocessing = resolve_auto_window(self.preprocessing, data)
                    for line in describe_windows(self.preprocessing):
                        progress.log_message(line)
                record_intensity_window(self.model, self.preprocessing)
        return DataAdapter(data, self.model, self.preprocessing, self.device, self.task, **options)

    def _evaluate_split(self, user_data: Any, split: str) -> Result:
        if self.task.test_only_classes and isinstance(user_data, str | os.PathLike):
            user_data = open_data(user_data, task=self.task.name)  # those classes determine the split
        with self._enter_runtime_context():
            data, indices = self._split_tracker.select_evaluation_data(user_data, split)
            data = self._split_tracker.align_labels(self._resolve_task(data, persist=False), self.task)
            if indices is not None and not len(indices):
                raise DataError(
                    f"The {split} split is empty: the dataset is too small, or its fraction is 0. Add images "
                    f"to `data` or increase its `{split}` fraction."
                )
            cache_frozen = self._split_tracker.has_cached_features(data)
            data_adapter = self._create_data_adapter(data, cache_frozen=cache_frozen)
            result = self._evaluator.evaluate_model(data_adapter, indices)
            require_finite_outputs(result.logits)
            return result


def _require_positive(**values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, int | np.integer) or value < 1:
            raise OptionError(f"`{name}` must be an integer >= 1; got {value!r}.")
