"""Translation of a recipe's stage to the arguments of an Engine."""

import functools
from typing import Any

from torch import nn

from visionkit.engine.optimizers import add_parameter_group, get_loss_parameters
from visionkit.pipeline.job import TrainingJob
from visionkit.recipes import components, tracking
from visionkit.recipes.schema import StageConfig


def build_engine_arguments(job: TrainingJob, stage: StageConfig, model: nn.Module) -> dict[str, Any]:
    """Return the `Engine` keyword arguments for `stage`."""
    recipe = job.recipe
    get_setting = functools.partial(job.recipe.get_stage_setting, stage)
    loss = components.build_component("loss", get_setting("loss"))
    optimizer = components.build_optimizer(get_setting("optimizer"), model)
    add_parameter_group(optimizer, get_loss_parameters(loss, model))
    return {
        "loss": loss,
        "optimizer": optimizer,
        "callbacks": [
            components.build_component("callback", config)
            for config in get_setting("callbacks")
            if not tracking.is_tracker(config)
        ],
        "augmentations": [
            components.build_component("augmentation", config) for config in get_setting("augmentations")
        ],
        "batch_size": get_setting("batch_size"),
        "device": job.device,
        **recipe.model_dump(include={"accumulation", "oversample", "precision", "seed"}),
    }
