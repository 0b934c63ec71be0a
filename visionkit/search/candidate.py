"""The `SearchCandidate` component: a model, and the way in which the search trains it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from visionkit.pipeline.crossfit.fitting import crossfit_head
from visionkit.pipeline.job import FitResult, TrainingJob
from visionkit.pipeline.stages import fit_stages
from visionkit.recipes.schema import PreprocessingConfig, Recipe, StageConfig, create_config
from visionkit.registry import get_registry
from visionkit.runs import RunDirectory
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.search.trial import Trial

# The models whose head is trained with the Engine, and not only in closed form.
PATCH_MODELS = ("dinov2_patches", "mobilenet_patches", "mobilenet_shallow", "ensemble")
DEFAULT_IMAGE_SIZE = 224
_SMALL_IMAGE_INPUT_SIZE = 160
# The model input is square unless the median aspect ratio is at least `_MIN_STRIP_ASPECT_RATIO`.
_MIN_STRIP_ASPECT_RATIO = 1.9
_MAX_STRIP_ASPECT_RATIO = 8
_SIZE_MULTIPLE = 8
_EPOCHS = 5
_BATCH_SIZE = 32
_MIN_STEPS = 200
_SMALL_DATASET_SIZE = 4000


@dataclass
class SearchCandidate:
    """A model that the search evaluates. By default, its backbone is frozen and its head is cross-fitted.

    Override `create_recipe` to train it with other settings, or `fit` to fit its head with another algorithm.

    Args:
        model: A registered model name.
        options: The model's options.
        title: The name in the leaderboard. Defaults to the candidate's registered name.
        operation_count: The multiply-adds for a 224 x 224 image, or 0 if unknown. A plan skips a candidate
            that exceeds its compute budget.
        margin: The loss reduction, in standard errors, by which it must beat the best earlier candidate. A
            negative margin selects it unless it is clearly worse.
        replaces: The models whose features `model` contains, which a blend with it omits.
    """

    model: str
    options: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    title: str = ""
    operation_count: float = 0
    margin: float = 1
    replaces: Sequence[str] = ()
    # Set by the search if the user named this candidate, which should then run whatever its expected gain.
    is_requested: bool = field(default=False, init=False)

    def create_recipe(self, builder: RecipeBuilder, trials: Sequence[Trial]) -> Recipe | None:
        """Return the recipe to evaluate, or None to be skipped.

        Args:
            builder: The user's settings and the dataset. `builder.set_defaults` preserves those settings.
            trials: The results of the earlier candidates.
        """
        parameters = get_registry("model").get_parameters(self.model)
        # Other models may support only their own input size.
        if "image_width" in parameters or self.operation_count or builder.user_recipe.model.name:
            has_small_images = builder.data.store.has_small_images
            set_input_size(builder, _SMALL_IMAGE_INPUT_SIZE if has_small_images else DEFAULT_IMAGE_SIZE)
        builder.set_defaults(model=create_config(self.model, **self.options))
        return configure_crossfit(builder)

    def fit(self, job: TrainingJob) -> FitResult:
        """Train `job.model` in place, without using the test split, and return its held-out logits.

        An override must be deterministic, and return `out_of_fold` logits for `splits["train"]`.
        It is called again for `folds`, `update` and a repeated run. The search measures its time.
        """
        if job.recipe.crossfit:
            return crossfit_head(job)
        assert job.checkpoint_directory is not None
        return fit_stages(job, RunDirectory(job.checkpoint_directory), resume=True)


def compute_median_size(builder: RecipeBuilder) -> tuple[float, float]:
    """Return the median `(height, width)` of the training images; test images must not affect the plan."""
    width, height = np.median(builder.data.store.sizes[builder.data.splits["train"]], axis=0)
    return float(height), float(width)


def set_input_size(builder: RecipeBuilder, image_size: int) -> None:
    """Default to about `image_size ** 2` pixels, keeping the aspect ratio of elongated images."""
    if builder.is_user_specified("preprocessing.size", "preprocessing.crop_from", "model.image_size"):
        return
    height, width = compute_median_size(builder)
    config = PreprocessingConfig(size=image_size)
    if max(height / width, width / height) >= _MIN_STRIP_ASPECT_RATIO:
        scale = math.sqrt(min(max(height / width, 1 / _MAX_STRIP_ASPECT_RATIO), _MAX_STRIP_ASPECT_RATIO))
        input_height, input_width = (
            max(32, int(length) // _SIZE_MULTIPLE * _SIZE_MULTIPLE)
            for length in (image_size * scale, image_size / scale)
        )
        config = PreprocessingConfig(size=input_height, width=input_width)
    builder.set_defaults(preprocessing=config)


def configure_crossfit(builder: RecipeBuilder) -> Recipe:
    """Complete the recipe that cross-fits the head of `builder.recipe.model`."""
    builder.set_defaults(crossfit=True)
    if builder.data.store.channels not in (1, 3):
        builder.set_defaults(preprocessing=PreprocessingConfig(channels=builder.data.store.channels))
    if builder.recipe.model.name not in PATCH_MODELS:
        builder.set_defaults(epochs=1, stages=[StageConfig(name="head")])
        return builder.recipe
    builder.set_defaults(
        epochs=_EPOCHS, batch_size=_BATCH_SIZE, optimizer=create_config("adamw", lr=1e-2, weight_decay=0.5)
    )
    builder.set_defaults(loss=builder.select_loss(smoothing=0.05, is_weighted=True))
    builder.configure_schedule(warmup=0.1)
    image_count = builder.train_count + len(builder.data.splits["val"])
    passes = math.ceil(_MIN_STEPS * builder.recipe.batch_size / (_EPOCHS * image_count))
    min_passes = 2 if image_count < _SMALL_DATASET_SIZE else 1
    builder.set_defaults(stages=[StageConfig(name="patch head", passes=max(passes, min_passes))])
    return builder.recipe
