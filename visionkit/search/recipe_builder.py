"""Incremental construction of a recipe during the search."""

from functools import cached_property
from typing import Any

from visionkit.datasets import ImageDataset
from visionkit.losses.objective import create_objective
from visionkit.recipes.schema import ComponentConfig, PreprocessingConfig, Recipe, create_config
from visionkit.search import probes
from visionkit.search.cost import CostModel

# Above this ratio of the largest to the smallest class count, the loss is class-weighted.
_MAX_IMBALANCE_RATIO = 1.5
_MIN_SEPARABLE_SCORE = 0.9
_GPU_SPEEDUP = 30
_SCHEDULER_NAMES = ("cosine_lr", "exponential_lr")


class RecipeBuilder:
    """Builder that adds planned defaults to `recipe` without overriding the settings in `user_recipe`."""

    def __init__(self, user_recipe: Recipe, dataset: ImageDataset, cost_model: CostModel) -> None:
        self.user_recipe = user_recipe
        self.recipe = user_recipe.replace_fields(reasons=[])
        self.data = dataset
        self.cost_model = cost_model
        self.device = cost_model.device
        self.is_best_plan = user_recipe.plan == "best"

    def copy(self, **settings: Any) -> RecipeBuilder:
        """Return a builder without the planned defaults, in which `settings` count as the user's."""
        return RecipeBuilder(self.user_recipe.replace_fields(**settings), self.data, self.cost_model)

    @property
    def is_quick(self) -> bool:
        """Whether extra training time must be justified in advance."""
        return not (self.is_best_plan or self.cost_model.time_limit)

    @property
    def device_speedup(self) -> int:
        return 1 if self.is_cpu else _GPU_SPEEDUP

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def train_count(self) -> int:
        return len(self.data.splits["train"])

    @cached_property
    def is_linearly_separable(self) -> bool:
        """Whether the images are small and a linear probe on their pixels reaches `_MIN_SEPARABLE_SCORE`."""
        if not self.data.store.has_small_images:
            return False
        score = probes.score_pixel_probe(self.data)
        return score is None or score >= _MIN_SEPARABLE_SCORE

    def is_user_specified(self, *keys: str) -> bool:
        """Return whether the user set any of `keys`, which may be dotted."""
        specified_settings = self.user_recipe.dump_specified()
        return any(
            option in specified_settings.get(section, {}) if option else section in specified_settings
            for section, _, option in (key.partition(".") for key in keys)
        )

    def set_defaults(self, **defaults: Any) -> None:
        """Apply `defaults` to unset fields. Component options merge only if `name` is unset or equal."""
        for key, value in defaults.items():
            if key in self.recipe.model_fields_set:
                current_value = getattr(self.recipe, key)
                if isinstance(current_value, dict):
                    value = value | current_value
                elif isinstance(current_value, PreprocessingConfig) or (
                    isinstance(current_value, ComponentConfig) and current_value.name in (None, value.name)
                ):
                    value = value.replace_fields(**current_value.dump_specified())
                else:
                    continue
            self.recipe = self.recipe.replace_fields(**{key: value})

    def add_reason(self, reason: str) -> None:
        self.recipe = self.recipe.replace_fields(reasons=[*self.recipe.reasons, reason])

    def select_loss(self, smoothing: float, *, is_weighted: bool = False) -> ComponentConfig:
        """Return the task's loss. If `is_weighted`, rare classes have larger weights."""
        name, options = create_objective(self.data.task).select_loss(smoothing, is_weighted=is_weighted)
        return create_config(name, **options)

    def configure_loss(self, smoothing: float) -> None:
        loss = self.select_loss(smoothing)
        weighted_loss = self.select_loss(smoothing, is_weighted=True)
        if weighted_loss == loss:  # the task has no separate loss for imbalanced classes
            self.set_defaults(loss=loss)
            return
        class_counts = self.data.counts(self.data.splits["train"])
        imbalance_ratio = class_counts.max() / class_counts[class_counts > 0].min()
        if (
            imbalance_ratio > _MAX_IMBALANCE_RATIO
            and not self.is_user_specified("loss.name")
            and not self.user_recipe.oversample
        ):
            loss = weighted_loss
            self.add_reason(
                f"The loss is class-weighted: the largest class is {imbalance_ratio:.1f} times the smallest."
            )
        self.set_defaults(loss=loss)

    def configure_schedule(self, warmup: float) -> None:
        """Add a cosine schedule, unless the user's callbacks are explicitly empty or include a scheduler."""
        callbacks = self.user_recipe.callbacks
        if self.is_user_specified("callbacks") and (
            not callbacks or any(callback.name in _SCHEDULER_NAMES for callback in callbacks)
        ):
            return
        self.recipe = self.recipe.replace_fields(
            callbacks=[create_config("cosine_lr", warmup=warmup, gives_way=bool(callbacks)), *callbacks]
        )

    def configure_augmentations(self, augmentations: list[ComponentConfig], *, mirror_average: bool) -> None:
        """Set `augmentations` as the default, plus horizontal flips unless the labels are flip-sensitive."""
        if self.is_user_specified("augmentations"):
            return
        if probes.has_flip_sensitive_labels(self.data):
            self.add_reason("Horizontal flips are disabled: in a probe, they change the predicted class.")
            self.set_defaults(augmentations=augmentations)
        else:
            self.set_defaults(
                augmentations=[create_config("flip"), *augmentations], mirror_average=mirror_average
            )
