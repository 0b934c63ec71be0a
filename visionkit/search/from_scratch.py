"""Criteria and hyperparameters for training without pretrained weights."""

from torch import nn

from visionkit.models.runtime.batching import has_cpu_bfloat16
from visionkit.recipes.schema import StageConfig, create_config
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.search.transfer import has_batch_norm
from visionkit.utils.formatting import format_count

# With fewer epochs, the model does not overfit, and augmentation only slows convergence.
_MIN_AUGMENTATION_EPOCHS = 10
_LARGE_DATASET_SIZE = 10_000
_BATCH_SIZE_BY_MIN_COUNT = ((_LARGE_DATASET_SIZE, 128), (3000, 64), (250, 32))
COMPACT_MODEL_NAME = "compact_convnet"
# Small images use pretrained weights, unless their size is below `MIN_PRETRAINED_IMAGE_SIZE`,
# their count is at least `_MIN_FROM_SCRATCH_IMAGES`, or their classes are linearly separable.
MIN_PRETRAINED_IMAGE_SIZE = 32
_MIN_FROM_SCRATCH_IMAGES = 20_000


def get_reason(builder: RecipeBuilder) -> str | None:
    """Return the reason to train from scratch, or None if pretrained weights are expected to help."""
    image_size = max(builder.data.store.typical_size)
    if not builder.data.store.has_small_images:
        return None
    if image_size < MIN_PRETRAINED_IMAGE_SIZE:
        return f"at {image_size} px, the images are too small for pretrained weights to help"
    builder.data.require_trainable()
    if builder.train_count >= _MIN_FROM_SCRATCH_IMAGES:
        return f"the images are small ({image_size} px), and the dataset is large"
    if builder.is_linearly_separable:
        return f"the images are small ({image_size} px), and need no pretrained features"
    return None


def plan_training(builder: RecipeBuilder, model: nn.Module) -> None:
    is_compact = builder.recipe.model.name == COMPACT_MODEL_NAME
    # Larger datasets need fewer epochs: 20 for 1,000 images, and 5 for 50,000.
    base_epochs = min(max(200 / builder.train_count ** (1 / 3), 4), 30) * (1 if builder.is_cpu else 2)
    # Muon requires bfloat16 support, and user-specified `optimizer` options assume AdamW.
    supports_muon = not builder.is_user_specified("optimizer") and (not builder.is_cpu or has_cpu_bfloat16())
    if builder.is_best_plan and is_compact and builder.train_count >= _LARGE_DATASET_SIZE and supports_muon:
        _plan_muon_training(builder, min(round(7 * base_epochs), 100))
    else:
        learning_rate = 1e-2 if is_compact else 3e-3 if has_batch_norm(model) else 1e-3
        epochs = min(round(5 * base_epochs), 100) if builder.is_best_plan else round(base_epochs)
        _plan_adamw_training(builder, epochs, learning_rate)
    builder.configure_schedule(warmup=0.1)
    builder.set_defaults(stages=[StageConfig(name="train")])
    if is_compact and builder.recipe.batch_size >= 64:
        builder.set_defaults(precision="mixed")
    builder.add_reason(
        f"Training for {format_count(builder.recipe.epochs, 'epoch')} on {builder.train_count:,} images."
    )


def _plan_adamw_training(builder: RecipeBuilder, epochs: int, learning_rate: float) -> None:
    image_count = builder.train_count
    batch_size = next((size for min_count, size in _BATCH_SIZE_BY_MIN_COUNT if image_count >= min_count), 8)
    optimizer = create_config("adamw", lr=learning_rate, weight_decay=0.05 if builder.is_best_plan else 0.2)
    builder.set_defaults(epochs=epochs, batch_size=batch_size, optimizer=optimizer)
    builder.configure_loss(smoothing=0.1)
    if builder.is_best_plan or (
        builder.recipe.epochs >= _MIN_AUGMENTATION_EPOCHS and not builder.is_linearly_separable
    ):
        augmentations = [create_config("shift", fraction=0.05)]
        if builder.is_best_plan:
            augmentations.append(create_config("erase"))
        builder.configure_augmentations(augmentations, mirror_average=builder.is_best_plan)


def _plan_muon_training(builder: RecipeBuilder, epochs: int) -> None:
    """Configure Muon, whose faster convergence allows stronger regularization."""
    builder.set_defaults(epochs=epochs, batch_size=256, optimizer=create_config("muon"))
    builder.configure_loss(smoothing=0.2)
    builder.configure_augmentations(
        [create_config("shift", fraction=0.07), create_config("erase", fraction=0.45, p=0.75)],
        mirror_average=True,
    )
