"""The recipe schema."""

import json
import os
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from visionkit.errors import OptionError
from visionkit.images.windows import parse_scaling

MAX_FOLD_COUNT = 100
PositiveInt = Annotated[int, Field(ge=1)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
NestedDict = dict[str, Any]
# The `preprocessing` fields that a model factory also accepts, with the names of its options.
MODEL_OPTION_BY_FIELD = {"size": "image_size", "width": "image_width", "channels": "in_channels"}


class RecipeSection(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    def replace_fields(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def dump_specified(self) -> NestedDict:
        """Return the explicitly set fields, omitting defaults."""
        return self.model_dump(exclude_unset=True)


class ComponentConfig(RecipeSection):
    """A registered name and its options. Without a name, the options apply to the default component."""

    model_config = ConfigDict(extra="allow")
    name: str | None = None

    @property
    def options(self) -> NestedDict:
        return dict(self.model_extra or {})


def create_config(name: str, **options: Any) -> ComponentConfig:
    return ComponentConfig(name=name, **options)


class SplitConfig(RecipeSection):
    val: UnitInterval | None = None
    test: UnitInterval = 0.15
    seed: Annotated[int, Field(ge=0)] = 0
    duplicates: Literal["near", "pixels", "exact"] = "near"
    keep_leaks: bool = False


class PreprocessingConfig(RecipeSection):
    """Overrides of the model's default preprocessing."""

    size: PositiveInt | None = None
    width: PositiveInt | None = None
    channels: PositiveInt | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    crop_from: PositiveInt | None = None
    clahe: bool = False
    mask_blend: UnitInterval = 0.0
    window: Any = "auto"

    @field_validator("window")
    @classmethod
    def _validate_window(cls, value: Any) -> Any:
        try:
            parse_scaling(value, len(value) if isinstance(value, list | tuple) else 1)
        except OptionError:
            raise ValueError('must be "auto", "each", [black, white], or one such pair per channel') from None
        return json.loads(json.dumps(value, default=list))


class OperatingPointConfig(RecipeSection):
    """An operating point: positive classes versus the rest, at a target sensitivity or specificity."""

    positive: str | list[str] | None = None
    negative: str | list[str] | None = None
    sensitivity: Annotated[float, Field(gt=0, le=1)] | None = None
    specificity: Annotated[float, Field(gt=0, le=1)] | None = None

    @field_validator("positive", "negative", mode="before")
    @classmethod
    def _coerce_class_names(cls, value: Any) -> Any:
        if isinstance(value, list):
            return [str(name) for name in value]
        return str(value) if isinstance(value, int) else value

    @model_validator(mode="after")
    def _validate_exclusive_fields(self) -> Self:
        if (self.positive is None) == (self.negative is None):
            raise ValueError(
                f"set exactly one of `positive` and `negative`; got {self.positive!r} and {self.negative!r}"
            )
        if (self.sensitivity is None) == (self.specificity is None):
            raise ValueError(
                "set exactly one of `sensitivity` and `specificity`, for example to 0.95; got "
                f"{self.sensitivity} and {self.specificity}"
            )
        return self


class ReviewConfig(RecipeSection):
    """Selective prediction: the target accuracy of the predictions that are accepted without review."""

    accuracy: Annotated[float, Field(gt=0, lt=1)]


class AnomalyConfig(RecipeSection):
    """Anomaly detection: the fraction of new normal images that may exceed the threshold."""

    false_alarm_rate: Annotated[float, Field(ge=1e-6, le=0.5)] = 0.01


class StageConfig(RecipeSection):
    """One call of `Engine.train`. Unset fields default to the recipe's top-level values.

    Attributes:
        crossfit: Fit the head by cross-fitting on frozen features. Only a first stage may do so.
        max_steps: End the run's training after this many steps of the stage. A time limit records it.
    """

    name: str
    crossfit: bool | None = None
    max_steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    passes: PositiveInt = 1
    freeze: bool | int | None = None
    batch_size: PositiveInt | None = None
    loss: ComponentConfig | None = None
    optimizer: ComponentConfig | None = None
    augmentations: list[ComponentConfig] | None = None
    callbacks: list[ComponentConfig] | None = None


class DistillationConfig(RecipeSection):
    """How a student learns from its teacher, which is the run in `start`.

    Attributes:
        loss: A registered loss, whose targets are the teacher's probabilities.
        weight: The weight of that loss. The loss on the labels has the weight `1 - weight`.
        feature_weight: The weight of the mean squared error in predicting the teacher's features. It
            applies only to a student that is trained in stages.
    """

    loss: ComponentConfig = create_config("distillation")
    weight: UnitInterval = 0.9
    feature_weight: Annotated[float, Field(ge=0)] = 2.0

    @field_validator("loss", mode="before")
    @classmethod
    def _add_loss_name(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"name": value}
        return {"name": "distillation"} | value if isinstance(value, dict) else value


class ExportConfig(RecipeSection):
    """The limits of the exported model, and the default `precision` of `export`.

    Attributes:
        max_size: The maximum file size, in megabytes.
        max_latency: The maximum time for one image on one CPU core, decoding included, in milliseconds.
    """

    max_size: Annotated[float, Field(gt=0)] | None = None
    max_latency: Annotated[float, Field(gt=0)] | None = None
    precision: Literal["fp32", "fp16", "int8"] | None = None


class ParentRunConfig(RecipeSection):
    """The parent run of an update, a pruning run or a student.

    Attributes:
        checksum: The checksum of the parent's weights.
        keep: The fraction of operations that pruning keeps.
        corrections: The content hashes of the oversampled images.
        label: The update's `--label`.
        group: The update's `--group`.
        format: The update's `--format`.
        old_data: The update's `--old-data`.
    """

    run: str
    checksum: str
    keep: Annotated[float, Field(gt=0, lt=1)] | None = None
    corrections: list[str] = []
    label: str | None = None
    group: str | None = None
    format: str | None = None
    old_data: str | None = None


class BackboneConfig(RecipeSection):
    """The run whose backbone initializes the model, and the checksum of that run's weights.

    Attributes:
        classes: Set if `finetune` keeps the run's head: the run's classes, in the new model's order.
    """

    run: str
    checksum: str | None = None
    classes: list[str] | None = None


class Recipe(RecipeSection):
    """The settings of a run.

    Attributes:
        candidates: The plans, candidates and models that the search evaluates. Defaults to those of `plan`.
        candidate: The registered candidate whose `fit` method replaces the built-in cross-fitting.
        finetuned_members: The recipes that train an ensemble's last members before its head is cross-fitted.
        unlabelled: A directory of unlabelled images, or false to ignore a table's unlabelled rows.
        pseudo_labels: Whether the search has chosen to refit the head with the unlabelled images.
    """

    description: str = ""
    plan: Literal["auto", "best", "small"] | None = None
    candidates: list[str] | None = None
    reasons: list[str] = []
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    epochs: PositiveInt = 10
    batch_size: PositiveInt = 32
    accumulation: PositiveInt = 1
    oversample: bool = False
    mirror_average: bool = False
    crossfit: bool = False
    candidate: str | None = None
    unlabelled: str | Literal[False] | None = None
    pseudo_labels: bool | None = None
    finetune: bool | None = None
    precision: Literal["auto", "mixed", "fp32"] = "auto"
    folds: Annotated[int, Field(ge=2, le=MAX_FOLD_COUNT)] | str | None = None
    by: list[str] = []
    data: NestedDict = {}
    split: SplitConfig = SplitConfig()
    preprocessing: PreprocessingConfig = PreprocessingConfig()
    model: ComponentConfig = ComponentConfig()
    loss: ComponentConfig = ComponentConfig()
    optimizer: ComponentConfig = ComponentConfig()
    checkpoint: NestedDict = {}
    augmentations: list[ComponentConfig] = []
    callbacks: list[ComponentConfig] = []
    stages: list[StageConfig] = []
    operating_point: OperatingPointConfig | None = None
    review: ReviewConfig | None = None
    anomaly: AnomalyConfig | None = None
    export: ExportConfig | None = None
    start: ParentRunConfig | None = None
    distillation: DistillationConfig | None = None
    backbone: BackboneConfig | None = None
    finetuned_members: list[Recipe] | None = None

    @model_validator(mode="after")
    def _validate_stages(self) -> Self:
        stage_names = [stage.name for stage in self.stages]
        if len(set(stage_names)) < len(self.stages):
            raise ValueError(f"stages: each `name` must be unique; got {stage_names}")
        if any(stage.epochs is None for stage in self.stages[:-1]):
            raise ValueError(
                "stages: every stage except the last requires `epochs`; got "
                f"{[stage.epochs for stage in self.stages]}"
            )
        if self.crossfit and (self.augmentations or self.mirror_average or len(self.stages) > 1):
            raise ValueError(
                "`crossfit` extracts features once, so it excludes `augmentations`, `mirror_average` "
                f"and multiple `stages`; got {len(self.augmentations)} augmentations, "
                f"mirror_average={self.mirror_average} and {len(self.stages)} stages"
            )
        if any(stage.crossfit for stage in [*self.stages[1:], *self.stages[-1:]]):
            raise ValueError(f"stages: only the first of several may set `crossfit`; got {stage_names}")
        freezes = [self.model.options.get("freeze"), *(stage.freeze for stage in self.stages)]
        last_freeze = next((freeze for freeze in reversed(freezes) if freeze is not None), None)
        if self.finetune and (self.crossfit or last_freeze is True):
            raise ValueError(
                "`finetune` trains the backbone, so it excludes `crossfit` and a final freeze=true; got "
                f"crossfit={self.crossfit} and freeze={last_freeze}"
            )
        return self

    @model_validator(mode="after")
    def _validate_distillation(self) -> Self:
        if self.distillation and (self.start is None or self.folds):
            raise ValueError(
                "`distillation` requires a teacher in [start], and excludes `folds`; got "
                f"start={self.start and self.start.run} and folds={self.folds}. "
                "Use `visionkit distill RUN`, or delete the [distillation] table"
            )
        return self

    @field_validator("candidates", mode="before")
    @classmethod
    def _split_candidate_names(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = [name.strip() for name in value.split(",") if name.strip()]
        if value == []:
            raise ValueError("must have at least one name, such as auto")
        return value

    @field_validator("unlabelled", mode="before")
    @classmethod
    def _make_path_absolute(cls, value: Any) -> Any:
        return os.path.abspath(os.path.expanduser(value)) if isinstance(value, str | os.PathLike) else value

    @field_validator("by", mode="before")
    @classmethod
    def _coerce_column_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def subgroup_columns(self) -> list[str]:
        """The columns for subgroup scores: `by`, plus `folds` if it names a column."""
        return list(dict.fromkeys([*self.by, *([self.folds] if isinstance(self.folds, str) else [])]))

    @property
    def is_unplanned(self) -> bool:
        return self.plan is not None and not self.stages

    @property
    def has_validation_split(self) -> bool:
        """Whether validation images are held out. Otherwise they are merged into the training split."""
        return not self.crossfit or bool(self.finetuned_members or self.distillation)

    @property
    def keeps_parent_head(self) -> bool:
        return bool(self.finetune and self.backbone and self.backbone.classes)

    def get_stage_setting(self, stage: StageConfig, key: str) -> Any:
        return getattr(self if getattr(stage, key) is None else stage, key)

    def limit_steps(self, stage_name: str, max_steps: int) -> Self:
        """Return a copy whose training ends after `max_steps` steps of the stage `stage_name`."""
        stages = [
            stage.replace_fields(max_steps=max_steps) if stage.name == stage_name else stage
            for stage in self.stages or [StageConfig(name=stage_name)]
        ]
        return self.replace_fields(stages=stages)

    def allocate_epochs(self) -> list[tuple[StageConfig, int]]:
        """Return each stage with its epoch count. The last stage gets the remainder of the total `epochs`.

        If `epochs` is too small, earlier stages are shortened to leave one epoch for each later stage.
        """
        stages = self.stages or [StageConfig(name="train")]
        remaining_epochs = self.epochs
        schedule = []
        for later_stage_count, stage in zip(range(len(stages) - 1, -1, -1), stages, strict=True):
            epochs = remaining_epochs
            if later_stage_count:
                epochs = min(epochs, stage.epochs or epochs, max(remaining_epochs - later_stage_count, 1))
            if epochs:
                schedule.append((stage, epochs))
            remaining_epochs -= epochs
        return schedule
