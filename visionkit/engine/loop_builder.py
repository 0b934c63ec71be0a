"""Construction of a `TrainingLoop` from an Engine and the arguments of one `train` call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from visionkit.augmentations import BatchAugmentation, ImageAugmentation
from visionkit.datasets import ImageDataset
from visionkit.engine import memory_format, resume_settings
from visionkit.engine.batch_sources import BatchSource, LoaderBatchSource
from visionkit.engine.callbacks.base import Callback
from visionkit.engine.data_adapter import DataAdapter
from visionkit.engine.default_preprocessing import infer_tensor_preprocessing
from visionkit.engine.inputs import EngineData, prepare_training_data, require_supported_options
from visionkit.engine.loop import TrainingLoop
from visionkit.engine.optimizers import add_parameter_group, get_loss_parameters, initialize_momentum
from visionkit.engine.resume_settings import describe_component
from visionkit.engine.state import State
from visionkit.engine.targets import read_targets, resolve_augmentation_classes, resolve_class_names
from visionkit.engine.transforms import TorchvisionTransforms
from visionkit.errors import OptionError
from visionkit.losses.objective import create_objective
from visionkit.model_card import ModelCard
from visionkit.models.runtime.batching import to_memory_format
from visionkit.models.runtime.micro_batching import estimate_micro_batch_size
from visionkit.models.serialization import get_architecture
from visionkit.registry import build
from visionkit.tasks import Task, create_task
from visionkit.tasks.classification import require_supervision
from visionkit.utils import progress

if TYPE_CHECKING:
    from visionkit.engine.engine import Engine

_FINE_TUNING_LR = 2e-4


class TrainArguments(NamedTuple):
    epochs: int
    passes: int
    stages: list[str]
    resume: bool


def build_training_loop(engine: Engine, user_data: Any, val: Any, arguments: TrainArguments) -> TrainingLoop:
    model = engine.model
    device = engine.device
    processes = engine.processes
    data, val_data = prepare_training_data(user_data, val)
    data = engine._resolve_task(data)
    require_supervision(engine.task, "Gradient descent")
    if isinstance(data, ImageDataset) and engine.task == create_task(engine.task.name):
        data = data.fit_label_scale()  # only once, because the model's outputs depend on the scale
        engine.task = engine._evaluator.task = data.task
    dataset = data if isinstance(data, ImageDataset) else None
    image_augmentations = [item for item in engine.augmentations if isinstance(item, ImageAugmentation)]
    is_resampled = engine.oversample or arguments.passes > 1
    require_supported_options(data, per_image=bool(image_augmentations), sampling=is_resampled)
    if dataset is not None:
        dataset.require_trainable()
    processes.broadcast_weights(model)
    data_adapter = engine._create_data_adapter(
        data, is_training=True, cache_frozen=not engine.augmentations and val_data is None, fuse_frozen=True
    )
    for augmentation in image_augmentations:
        if isinstance(augmentation, TorchvisionTransforms) and engine.preprocessing:
            augmentation.validate_normalization(engine.preprocessing)

    def create_training_source() -> BatchSource:
        return data_adapter.create_source(
            dataset.splits["train"] if dataset else None,
            engine.batch_size,
            shuffle=True,
            oversample=engine.oversample,
            passes=arguments.passes,
            augmentations=resolve_augmentation_classes(image_augmentations, dataset.classes)
            if dataset
            else [],
        )

    def rebuild_source() -> tuple[nn.Module, BatchSource]:
        data_adapter.refresh_network()
        return data_adapter.network, create_training_source()

    source = create_training_source()
    sample = source.get_example_input()
    model.eval()
    data_adapter.memory_format, output_count = memory_format.apply_memory_format(data_adapter.network, sample)
    classes = resolve_class_names(data, output_count, engine.task)
    engine._split_tracker.record_training(user_data, data_adapter, classes)
    get_targets = functools.cache(lambda: read_targets(source, engine.task))
    create_objective(engine.task).prepare_loss(engine.loss, get_targets, classes)
    if type(engine.task).fit_constraints is not Task.fit_constraints:  # `get_targets` may read all the data
        train_groups = dataset.groups[dataset.splits["train"]] if dataset else None
        engine.task = engine.task.fit_constraints(engine.task.to_labels(get_targets()), train_groups)
        engine._evaluator.task = engine.task
    if isinstance(engine.loss, nn.Module):
        processes.broadcast_weights(engine.loss.to(device))
    preprocessing = engine.preprocessing or infer_tensor_preprocessing(sample)
    autocast_dtype = memory_format.select_autocast_dtype(engine.precision, device, sample, model)
    validator = _create_validator(engine, data_adapter, val_data)
    optimizer = _prepare_optimizer(engine)
    state = State(
        model=model,
        optimizer=optimizer,
        callbacks=engine.callbacks,
        card=ModelCard(
            classes, preprocessing, get_architecture(model), takes_tensors=dataset is None, task=engine.task
        ),
        data=dataset,
        processes=processes,
        scaler=torch.amp.GradScaler(device.type, enabled=autocast_dtype is torch.float16),
        epochs=arguments.epochs,
        steps_per_epoch=math.ceil(len(source) / engine.accumulation),
        stages=arguments.stages,
        resume=arguments.resume,
        validates=validator is not None,
        earlier=engine._split_tracker.list_previous_images(),
        settings=_collect_resume_settings(engine, data, source)
        | resume_settings.describe_optimizer(optimizer)
        | {"preprocessing": preprocessing and resume_settings.describe_preprocessing(preprocessing)}
        | {"passes": arguments.passes, "the window": resume_settings.describe_window(preprocessing)},
    )
    if processes.count == 1:
        inputs = to_memory_format(sample, data_adapter.memory_format)
        batch_size = source.batch_size or 1
        state._micro_batcher.max_size = estimate_micro_batch_size(data_adapter.network, inputs, batch_size)
    else:
        first_batch_labels = None
        if isinstance(source, LoaderBatchSource):
            first_batch_labels = source.peek_first_batch().labels.nan_to_num(-1).tolist()
        processes.require_equal_settings(
            {**state.settings, "epochs": arguments.epochs, "the first batch": first_batch_labels}
        )
    return TrainingLoop(
        state, data_adapter.network, engine.loss, source, run_validation=validator or dict,
        augmentations=[item for item in engine.augmentations if isinstance(item, BatchAugmentation)],
        accumulation_steps=engine.accumulation, memory_format=data_adapter.memory_format,
        autocast_dtype=autocast_dtype, device=device, seed=engine.seed, rebuild_source=rebuild_source,
        eval_layers=engine._frozen_layers.list_eval_layers(model),
    )  # fmt: skip


def _collect_resume_settings(engine: Engine, data: EngineData, source: BatchSource) -> dict[str, Any]:
    gradient_callbacks = [
        callback for callback in engine.callbacks if type(callback).on_gradients is not Callback.on_gradients
    ]
    return {
        "data": resume_settings.compute_fingerprint(data),
        "the model": resume_settings.describe_model(engine.model),
        "batch_size": source.batch_size,
        "the number of batches": len(source),
        "loss": describe_component("loss", engine.loss),
        "augmentations": [describe_component("augmentation", item) for item in engine.augmentations],
        "schedule and clipping": [describe_component("callback", item) for item in gradient_callbacks],
        **{name: getattr(engine, name) for name in ("accumulation", "oversample", "seed", "precision")},
    }


def _prepare_optimizer(engine: Engine) -> Optimizer:
    model = engine.model
    optimizer = engine.optimizer
    loss_parameters = get_loss_parameters(engine.loss, model)
    if not isinstance(optimizer, Optimizer):
        optimizer = _create_optimizer(optimizer or "adamw", model, engine.lr)
        add_parameter_group(optimizer, loss_parameters)
    optimizer_params = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if optimizer_params.isdisjoint([*model.parameters(), *loss_parameters]):
        raise OptionError(
            f"`optimizer` has none of the model's parameters among its {len(optimizer_params)} tensors; "
            "create it from model.parameters()."
        )
    if not optimizer_params.issuperset(loss_parameters):
        progress.log_message("Warning: `optimizer` omits parameters of `loss`, so they will not be trained.")
    initialize_momentum(optimizer)
    memory_format.align_optimizer_state(optimizer)
    return optimizer


def _create_optimizer(
    factory: str | Callable[..., Optimizer], model: nn.Module, lr: float | None
) -> Optimizer:
    is_fine_tuning = getattr(model, "pretrained", False) and not getattr(model, "backbone_frozen", False)
    if not lr and is_fine_tuning and factory in ("adam", "adamw"):
        lr = _FINE_TUNING_LR
    options = {"lr": lr} if lr else {}
    if isinstance(factory, str):
        return build("optimizer", factory, params=[*model.named_parameters()], **options)
    return factory(model.parameters(), **options)


def _create_validator(
    engine: Engine, data_adapter: DataAdapter, val_data: EngineData | None
) -> Callable[[], dict[str, float]] | None:
    if val_data is not None:
        val_adapter = engine._create_data_adapter(engine._split_tracker.align_labels(val_data, engine.task))
        return lambda: engine._evaluator.evaluate_model(val_adapter, None).metrics
    if isinstance(data_adapter.data, ImageDataset) and len(indices := data_adapter.data.splits["val"]):
        return lambda: engine._evaluator.evaluate_model(data_adapter, indices).metrics
    return None
