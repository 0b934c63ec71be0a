"""The candidates that are trained in stages, and the probe that predicts whether fine-tuning pays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from visionkit.datasets.duplicate_index import FEATURE_MODEL
from visionkit.models.linear_view import create_linear_view
from visionkit.models.pruning import count_operations
from visionkit.recipes import components
from visionkit.recipes.schema import Recipe, StageConfig, create_config
from visionkit.registry import register
from visionkit.search import single_model
from visionkit.search.candidate import SearchCandidate
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.search.transfer import LORA_LEARNING_RATE, get_finetuning_batch_size
from visionkit.search.trial import MIN_VALIDATION_IMAGES, Trial, compute_loss_reduction

COVARIANCE_MODEL = "mobilenet_covariance"
SHALLOW_MODEL = "mobilenet_shallow"
# A quick run fine-tunes only within these bounds on its training images, its trials' scores, and the result
# of `estimate_finetuning_gain`.
_MIN_QUICK_TRAIN_IMAGES = 800
_MAX_QUICK_SCORE = 0.9
_MIN_PROBE_REDUCTION = 0.2
# `auto` fine-tunes another model only if its multiply-adds per image, times its epochs, are at most this,
# on a CPU.
_AUTO_OPERATION_BUDGET = 4e9
_MIN_EPOCHS = 3
# Training processes about this many images in total, or twice as many if it is promising and there is time.
_SAMPLE_COUNT = 7000
_MAX_EPOCHS = 10
# Keep the last epoch: selecting one by the validation images would bias their comparison with frozen models.
_LAST_EPOCH_CHECKPOINT = {"tolerance": 1.0}


def estimate_finetuning_gain(trials: Sequence[Trial]) -> float:
    """Return how much a patch head on MobileNetV3's early stages lowers the loss of its linear probe.

    A large reduction shows that the pretrained late stages discard what the task needs, and that these images
    suffice to learn it. Fine-tuning extends that learning to the earlier layers.
    """
    trial_by_model = {trial.job.recipe.model.name: trial for trial in reversed(trials)}
    if not {FEATURE_MODEL, SHALLOW_MODEL} <= trial_by_model.keys():
        return 0.0
    reduction = compute_loss_reduction(trial_by_model[FEATURE_MODEL], trial_by_model[SHALLOW_MODEL])
    return reduction.mean - reduction.standard_error if reduction else 0.0


def can_finetune_quickly(builder: RecipeBuilder, trials: Sequence[Trial]) -> bool:
    """Return whether a quick run has the training images and the errors from which fine-tuning could gain."""
    if builder.user_recipe.folds or builder.train_count < _MIN_QUICK_TRAIN_IMAGES:
        return False
    return all(len(trial.indices) > 0 and trial.estimate.value < _MAX_QUICK_SCORE for trial in trials)


def _should_finetune(builder: RecipeBuilder, trials: Sequence[Trial], model_name: str) -> bool:
    dataset = builder.data
    val_indices = dataset.splits["val"]
    is_missing_class = np.any(
        (dataset.counts(dataset.splits["train"]) > 0) & (dataset.counts(val_indices) == 0)
    )
    if builder.is_user_specified("crossfit") or len(val_indices) < MIN_VALIDATION_IMAGES or is_missing_class:
        return False
    # CUDA makes a trial affordable. Only for the shallow model does the test predict its result.
    if not builder.is_quick or (builder.device.type == "cuda" and model_name != SHALLOW_MODEL):
        return True
    return can_finetune_quickly(builder, trials) and estimate_finetuning_gain(trials) >= _MIN_PROBE_REDUCTION


@dataclass(kw_only=True)
class FinetuningCandidate(SearchCandidate):
    """A patch model that is fine-tuned, starting from its cross-fitted head.

    Args:
        learning_rate: The peak learning rate.
        head_factor: The head's learning rate, as a multiple of `learning_rate`.
        cpu_frozen_stages: The number of leading stages that stay frozen on a CPU, where they cost the most.
    """

    learning_rate: float
    head_factor: float = 1.0
    cpu_frozen_stages: int = 0

    def create_recipe(self, builder: RecipeBuilder, trials: Sequence[Trial]) -> Recipe | None:
        if trials and not self.is_requested and not _should_finetune(builder, trials, self.model):
            return None
        head_recipe = super().create_recipe(builder.copy(), trials)
        assert head_recipe is not None
        head_stage = head_recipe.stages[0].replace_fields(
            crossfit=True,
            augmentations=[],
            **{key: getattr(head_recipe, key) for key in ("epochs", "batch_size", "optimizer", "callbacks")},
        )
        is_promising = not builder.is_cpu or estimate_finetuning_gain(trials) >= _MIN_PROBE_REDUCTION
        epochs = min(_SAMPLE_COUNT / builder.train_count, _MAX_EPOCHS)
        epochs = max(round(2 * epochs if is_promising and not builder.is_quick else epochs), _MIN_EPOCHS)
        builder.configure_schedule(warmup=0.2)
        # Whole-pixel shifts preserve fine textures and sizes, which a rotation or zoom would alter.
        builder.configure_augmentations([create_config("shift", fraction=0.06)], mirror_average=False)
        freeze = self.cpu_frozen_stages if builder.is_cpu else 0
        builder.set_defaults(
            model=head_recipe.model,
            preprocessing=head_recipe.preprocessing,
            loss=head_recipe.loss,
            epochs=head_recipe.epochs + epochs,
            batch_size=get_finetuning_batch_size(builder.train_count),
            optimizer=create_config(
                "adamw", lr=self.learning_rate, weight_decay=0.05, head_factor=self.head_factor
            ),
            checkpoint=_LAST_EPOCH_CHECKPOINT,
            stages=[head_stage, StageConfig(name="fine-tune", freeze=freeze)],
        )
        return builder.recipe


@register("candidate", "shallow_finetune")
def create_shallow_finetuning() -> SearchCandidate:
    """Fine-tune MobileNetV3's early stages with their patch head."""
    return FinetuningCandidate(
        SHALLOW_MODEL,
        title="Fine-tuned shallow MobileNetV3",
        operation_count=0.16e9,
        margin=0,
        learning_rate=2e-3,
        cpu_frozen_stages=2,
    )


def _create_lora_candidate(size: str, scale: float, operation_count: float) -> SearchCandidate:
    options = {"size": size, "scale": scale, "auxiliary": False}
    return FinetuningCandidate(
        "dinov2_patches",
        options | {"lora_rank": 8, "drop_path_rate": 0.1},
        title=f"DINOv2-{size.title()} with LoRA",
        operation_count=operation_count,
        margin=0,
        learning_rate=LORA_LEARNING_RATE,
        head_factor=0.1,
    )


@register("candidate", "dinov2_small_lora")
def create_dinov2_small_lora() -> SearchCandidate:
    """Fine-tune DINOv2-Small with LoRA and drop-path."""
    return _create_lora_candidate("small", 0.75, 3.5e9)


@register("candidate", "dinov2_base_lora")
def create_dinov2_base_lora() -> SearchCandidate:
    """Fine-tune DINOv2-Base with LoRA and drop-path."""
    return _create_lora_candidate("base", 1.0, 23.8e9)


class ModelProbe(SearchCandidate):
    """A user's model with a frozen backbone. It is skipped unless the model ends in a linear layer."""

    def create_recipe(self, builder: RecipeBuilder, trials: Sequence[Trial]) -> Recipe | None:
        recipe = super().create_recipe(builder, trials)
        assert recipe is not None
        components.validate_recipe(recipe)
        return (
            recipe if create_linear_view(*components.build_model(recipe, builder.data.num_classes)) else None
        )


class StagedCandidate(SearchCandidate):
    """A user's model, trained as `--model` trains it. If `model` is empty, the plan selects one."""

    def create_recipe(self, builder: RecipeBuilder, trials: Sequence[Trial]) -> Recipe | None:
        probe = next((trial for trial in trials if trial.job.recipe.model.name == self.model), None)
        is_optional = probe is not None and getattr(probe.job.model, "pretrained", True)
        if is_optional and not _should_finetune(builder, trials, self.model):
            return None
        if self.model:
            builder = builder.copy(model=create_config(self.model, **self.options))
            builder = builder.copy(finetune=single_model.has_pretrained_weights(builder) or None)
        builder.set_defaults(checkpoint=_LAST_EPOCH_CHECKPOINT)
        job = single_model.plan_stages(builder)
        if is_optional and builder.is_quick:
            height, width, channels = job.preprocessing.shape
            operation_count = count_operations(job.model, torch.zeros(1, channels, height, width))
            if operation_count * job.recipe.epochs > builder.device_speedup * _AUTO_OPERATION_BUDGET:
                return None
        return job.recipe.replace_fields(reasons=[])
