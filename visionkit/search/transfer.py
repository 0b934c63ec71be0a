"""Transfer learning plans: a head on cached frozen features, or fine-tuning of the backbone."""

import contextlib
import math

from torch import nn

from visionkit.datasets.duplicate_index import FEATURE_MODEL
from visionkit.errors import OptionError
from visionkit.images import Preprocessing
from visionkit.models import Classifier
from visionkit.models.heads import FeatureStandardizer
from visionkit.models.lora import get_lora_rank, list_adaptable_layers
from visionkit.models.runtime.batching import has_grouped_convolution
from visionkit.recipes.schema import StageConfig, create_config
from visionkit.recipes.training_settings import SettingEffect, list_settings
from visionkit.registry import get_registry
from visionkit.search.probes import LinearProbe
from visionkit.search.recipe_builder import RecipeBuilder

# Fine-tuning is skipped if a linear probe reaches this validation score.
_TARGET_SCORE = 0.97
_HEAD_STEPS = 200
_HEAD_BATCH_SIZE = 128
_MIN_PASSES = 10
_LORA_OPTIONS = {"lora_rank": 8, "drop_path_rate": 0.1}
LORA_LEARNING_RATE = 2e-4  # a higher rate disrupts the features that a fitted head relies on
# A fitted head has small weights on unstandardized features, so Adam's steps would soon overwrite them.
_FITTED_HEAD_FACTOR = 0.01


def configure_lora(builder: RecipeBuilder, model: nn.Module) -> bool:
    """Default a transformer to LoRA and drop-path. Return whether `model` must be rebuilt to apply them."""
    config = builder.recipe.model
    if get_lora_rank(model) or list_adaptable_layers(model):
        registry = get_registry("model")
        name = str(config.name)
        for option, value in _LORA_OPTIONS.items() if "lora_rank" in registry.get_parameters(name) else ():
            with contextlib.suppress(OptionError):  # torchvision's models have no `drop_path_rate`
                registry.check_options(name, [option], deferred_options=["num_classes"])
                builder.set_defaults(model=create_config(name, **{option: value}))
    return builder.recipe.model != config


def should_finetune(builder: RecipeBuilder, probe: LinearProbe | None) -> bool:
    if builder.user_recipe.finetune:
        return True
    if builder.user_recipe.model.options.get("freeze") is True:
        return False
    specified_keys = [key for key in list_settings(SettingEffect.FINETUNE) if builder.is_user_specified(key)]
    if specified_keys == ["epochs"] and builder.user_recipe.epochs == 1:
        return False
    if specified_keys or probe is None:
        return True
    return (probe.compute_score() or 0) < _TARGET_SCORE


def plan_training(builder: RecipeBuilder, model: Classifier, preprocessing: Preprocessing) -> None:
    probe = None
    recipe = builder.user_recipe
    if not (recipe.finetune or builder.is_user_specified(*list_settings(SettingEffect.FINETUNE))):
        probe = LinearProbe(builder.data, model.backbone, preprocessing, builder.device)
    score = probe.compute_score() if probe else None
    task = builder.data.task
    metric_name = task.metric_names[task.selection_metric]
    score_text = task.get_metric_scale(task.selection_metric).format_value(score)
    probe_note = f": a linear probe has a validation {metric_name} of {score_text}" if score else ""
    head_stage = _create_head_stage(builder, model)
    if not should_finetune(builder, probe):
        builder.configure_loss(smoothing=0.0)
        builder.set_defaults(epochs=10 if builder.user_recipe.augmentations else 1)
        passes = (
            1 if builder.user_recipe.augmentations else math.ceil(head_stage.passes / builder.recipe.epochs)
        )
        builder.set_defaults(batch_size=head_stage.batch_size, optimizer=head_stage.optimizer)
        builder.configure_schedule(warmup=0.1)
        builder.set_defaults(stages=[StageConfig(name="head", passes=passes, freeze=True)])
        builder.add_reason(f"Only the head is trained, on frozen features{probe_note}.")
        return
    # On a CPU, early stages are the most expensive to fine-tune and improve the score the least.
    stage_count = len(model.stages) - (model.new_stages if recipe.finetune else 0)
    freeze = builder.user_recipe.model.options.get("freeze", stage_count // 2 if builder.is_cpu else False)
    if recipe.finetune and freeze == stage_count:
        raise OptionError(f"`finetune` requires a trainable stage; got freeze={freeze} of {stage_count}.")
    # `head_stage` provides a fallback checkpoint if fine-tuning scores worse. Batch norm shifts the features
    # during fine-tuning, so such models include `head_stage` only if the features are already cached.
    shares_audit_features = (
        builder.recipe.model.name == FEATURE_MODEL and preprocessing == builder.data.store.audit_preprocessing
    )
    is_cached = shares_audit_features or probe is not None
    needs_head_stage = is_cached or not has_batch_norm(model) or (recipe.finetune and recipe.backbone)
    has_head_stage = needs_head_stage and recipe.epochs != 1 and not recipe.keeps_parent_head
    initial_stages = [head_stage] if has_head_stage else []
    builder.set_defaults(stages=[*initial_stages, StageConfig(name="fine-tune", freeze=freeze)])
    new_head_factor = 1.0 if initial_stages else 5.0
    plan_finetuning(builder, model, _FITTED_HEAD_FACTOR if recipe.keeps_parent_head else new_head_factor)
    scope = f"The last {-freeze % stage_count} of {stage_count} stages are" if freeze else "The backbone is"
    lora_note = f", with LoRA of rank {rank}" if (rank := get_lora_rank(model)) else ""
    builder.add_reason(f"{scope} fine-tuned at {preprocessing.size} px{lora_note}{probe_note}.")
    if recipe.keeps_parent_head:
        builder.add_reason(
            "Training starts from the parent run's head, and is kept only if it scores better."
        )


def plan_finetuning(builder: RecipeBuilder, model: nn.Module, head_factor: float = 1.0) -> None:
    """Configure the fine-tuning stage. This also applies to a pretrained model without stages or a head."""
    builder.set_defaults(stages=[StageConfig(name="fine-tune")])
    epochs = min(max(round(3200 / builder.train_count), 5), 20) * (1 if builder.is_cpu else 2)
    builder.configure_loss(smoothing=0.1)
    builder.configure_schedule(warmup=0.2)
    builder.configure_augmentations([create_config("warp"), create_config("lighting")], mirror_average=True)
    builder.set_defaults(
        epochs=len(builder.recipe.stages) - 1 + epochs + (1 if builder.is_best_plan else 0),
        batch_size=get_finetuning_batch_size(builder.train_count),
        optimizer=create_config("adamw", lr=_select_learning_rate(model), head_factor=head_factor),
    )


def get_finetuning_batch_size(image_count: int) -> int:
    return 16 if image_count < 5000 else 32


def _create_head_stage(builder: RecipeBuilder, model: Classifier) -> StageConfig:
    """Return a stage for L2-regularized logistic regression, with less weight decay for more data."""
    batch_size = (
        builder.user_recipe.batch_size if builder.is_user_specified("batch_size") else _HEAD_BATCH_SIZE
    )
    optimizer = create_config("adam", lr=1e-3)
    if isinstance(model.head[0], FeatureStandardizer):
        weight_decay = round(min(0.1, 170 / builder.train_count), 5)
        optimizer = create_config("adam", lr=1e-2, weight_decay=weight_decay, decay_only=["head.*.weight"])
    disables_callbacks = builder.is_user_specified("callbacks") and not builder.user_recipe.callbacks
    return StageConfig(
        name="head",
        epochs=1,
        passes=max(math.ceil(_HEAD_STEPS * batch_size / builder.train_count), _MIN_PASSES),
        freeze=True,
        batch_size=batch_size,
        optimizer=optimizer,
        augmentations=[],
        callbacks=[] if disables_callbacks else [create_config("cosine_lr", warmup=0.1)],
    )


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())


def _select_learning_rate(model: nn.Module) -> float:
    """Return the fine-tuning learning rate: lower without batch norm (ViT, VGG), to avoid forgetting."""
    if get_lora_rank(model):
        return LORA_LEARNING_RATE
    if not has_batch_norm(model):
        return 1e-4
    return 1e-3 if has_grouped_convolution(model) else 7e-4
