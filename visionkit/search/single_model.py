"""The plan for training one model in stages: its input size, stages and checkpoint."""

import contextlib

from torch import nn

from visionkit.datasets.duplicate_index import FEATURE_MODEL
from visionkit.datasets.intensity_windows import resolve_auto_window
from visionkit.errors import OptionError
from visionkit.images import Preprocessing
from visionkit.models import Classifier
from visionkit.pipeline.job import TrainingJob
from visionkit.recipes import components
from visionkit.recipes.schema import PreprocessingConfig, create_config
from visionkit.registry import get_registry
from visionkit.search import from_scratch, transfer
from visionkit.search.recipe_builder import RecipeBuilder

PRETRAINED_MODEL_BY_PLAN = {
    "auto": FEATURE_MODEL,
    "small": FEATURE_MODEL,
    "best": "timm/vit_small_patch14_dinov2.lvd142m",
}
# A multiple of DINOv2's patch size (14). Fine-tuning at the default input size is too slow on a CPU.
_BEST_PLAN_CPU_IMAGE_SIZE = 168


def plan_stages(builder: RecipeBuilder) -> TrainingJob:
    """Return the untrained job of the user's model, or of the plan's default model."""
    user_recipe = builder.user_recipe
    dataset = builder.data
    model, preprocessing = _select_model(builder)
    if user_recipe.finetune and transfer.configure_lora(builder, model):
        model, preprocessing = components.build_model(builder.recipe, dataset.num_classes)
    dataset.require_trainable()
    preprocessing = resolve_auto_window(preprocessing, dataset)
    if isinstance(model, Classifier) and model.pretrained:
        transfer.plan_training(builder, model, preprocessing)
    elif not isinstance(model, Classifier) and has_pretrained_weights(builder):
        transfer.plan_finetuning(builder, model)
        builder.add_reason("The whole model is fine-tuned: it has no stages to freeze.")
    else:
        from_scratch.plan_training(builder, model)
    # `tolerance` is about one standard error of the validation score.
    tolerance = round(0.4 / max(len(dataset.splits["val"]), 25) ** 0.5, 4)
    if user_recipe.keeps_parent_head:
        tolerance = 0.0  # a fine-tuned epoch must not replace a better starting model
    builder.set_defaults(
        checkpoint={"monitor": f"val_{dataset.task.selection_metric}", "tolerance": tolerance}
    )
    components.validate_recipe(builder.recipe)
    return TrainingJob(builder.recipe, dataset, model, preprocessing, builder.device)


def _select_model(builder: RecipeBuilder) -> tuple[nn.Module, Preprocessing]:
    store = builder.data.store
    input_size = None
    native_size = max(store.typical_size)
    if not builder.is_user_specified("model.name"):
        input_size = _set_default_model(builder, native_size)
    name = str(builder.recipe.model.name)
    parameters = get_registry("model").get_parameters(name)
    components.validate_recipe(builder.recipe)
    is_pretrained = has_pretrained_weights(builder)
    if builder.recipe.finetune and not is_pretrained:
        raise OptionError(
            f"`finetune` requires pretrained weights or a run; got the untrained model {name}. Omit it."
        )
    has_linear_head = getattr(parameters.get("head"), "default", None) == "linear"
    if is_pretrained and has_linear_head and not builder.recipe.keeps_parent_head:
        head = "mlp" if builder.is_user_specified("model.hidden") else "standardized"
        builder.set_defaults(model=create_config(name, head=head))
    should_keep_channels = store.channels not in (1, 3) or (store.has_small_images and not is_pretrained)
    if (
        should_keep_channels
        and "in_channels" in parameters
        and not builder.is_user_specified("model.in_channels")
    ):
        builder.set_defaults(preprocessing=PreprocessingConfig(channels=store.channels))
    if store.has_small_images:
        upscaled_size = 112 if native_size <= from_scratch.MIN_PRETRAINED_IMAGE_SIZE else 168
        input_size = upscaled_size if is_pretrained else native_size
    if (
        input_size
        and "image_size" in parameters
        and not builder.is_user_specified("model.image_size", "preprocessing.crop_from")
    ):
        previous_recipe = builder.recipe
        builder.set_defaults(preprocessing=PreprocessingConfig(size=input_size))
        with contextlib.suppress(OptionError):  # fall back to the model's default size
            return components.build_model(builder.recipe, builder.data.num_classes)
        builder.recipe = previous_recipe
    return components.build_model(builder.recipe, builder.data.num_classes)


def has_pretrained_weights(builder: RecipeBuilder) -> bool:
    name = str(builder.recipe.model.name)
    options = builder.recipe.model.options
    default = getattr(get_registry("model").get_parameters(name).get("pretrained"), "default", False)
    return (
        options.get("pretrained", default) is True
        or "weights" in options
        or builder.recipe.backbone is not None
    )


def _set_default_model(builder: RecipeBuilder, native_size: int) -> int | None:
    """Set the default model, and return its input size, or None for the model's default size."""
    if not builder.recipe.finetune and (reason := from_scratch.get_reason(builder)):
        options = {"depth": 2, "first_width": 32} if builder.is_best_plan else {}
        builder.set_defaults(model=create_config(from_scratch.COMPACT_MODEL_NAME, **options))
        builder.add_reason(f"A compact network is trained from scratch: {reason}.")
        return native_size
    builder.set_defaults(model=create_config(PRETRAINED_MODEL_BY_PLAN[str(builder.user_recipe.plan)]))
    name = "DINOv2-Small" if builder.is_best_plan else "MobileNetV3"
    builder.add_reason(f"The specified settings require training in stages, so only {name} is evaluated.")
    if builder.is_best_plan and builder.is_cpu and transfer.should_finetune(builder, None):
        return _BEST_PLAN_CPU_IMAGE_SIZE
    return None
