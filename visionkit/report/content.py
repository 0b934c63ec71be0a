"""The input data of a report. Sections whose data is missing are omitted from the page."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from visionkit.evaluation import LabelScores, OperatingScores, Scores
from visionkit.evaluation.anomaly_metrics import AnomalyScores
from visionkit.evaluation.regression_metrics import RegressionScores
from visionkit.evaluation.selective_prediction import SelectiveScores, compute_selective_scores
from visionkit.model_card import ReviewPolicy
from visionkit.report.leaderboard import InputScore, LeaderboardEntry
from visionkit.tasks import Task, create_task, infer_task, require_classification

Explainer = Callable[[Sequence[str], Sequence[int]], Sequence[tuple[NDArray[Any], NDArray[Any]]]]
AnyScores = Scores | LabelScores | RegressionScores | AnomalyScores
ImageLookup = Callable[[str], NDArray[Any] | None]

# The maximum width and height of an embedded image, in pixels.
THUMBNAIL_SIZE = 224
LARGE_IMAGE_SIZE = 720


class Caution(NamedTuple):
    """A warning in the report: a short `claim`, and a `detail` with the values and the remedy.

    Attributes:
        evidence: The id of the HTML element that the warning links to, such as `conflicts`.
    """

    claim: str
    detail: str
    evidence: str = ""


@dataclass(frozen=True)
class OperatingPoint:
    """A decision threshold selected on validation data, with its metrics on the evaluated images.

    Attributes:
        positive: The names of the classes whose summed probability is compared with `threshold`.
        sensitivity: The target sensitivity, or None if the target is `specificity`.
    """

    positive: Sequence[str]
    threshold: float
    scores: OperatingScores
    sensitivity: float | None = None
    specificity: float | None = None


class PerGroup(NamedTuple):
    """Group-level metrics. `mixed` counts the groups that are excluded because their labels differ."""

    scores: AnyScores
    mixed: int = 0


class Subgroup(NamedTuple):
    """The metrics of the images that have the same value in a metadata column.

    Attributes:
        shortfall: The accuracy gap to other images of the same classes, or None if it is not significant.
        averaged_over: The classes in the macro averages. If it is empty, the macro metrics are None.
    """

    scores: AnyScores
    shortfall: float | None = None
    averaged_over: Sequence[str] = ()

    def to_dict(self) -> dict[str, Any]:
        subgroup_fields = {"shortfall": self.shortfall, "averaged_over": list(self.averaged_over)}
        return self.scores.to_dict() | subgroup_fields


@dataclass(frozen=True)
class Results:
    """A model's predictions and metrics on labelled images.

    Attributes:
        paths: Each sample's key for `ReportContent.picture`.
        labels: True class indices, shape (num_samples,), or a (num_samples, num_classes) label matrix.
        probabilities: Calibrated probabilities, shape (num_samples, num_classes).
        predicted: Predictions in the format of `labels`. Defaults to the argmax or, for multi-label
            classification, to `probabilities >= 0.5`.
        split: The split name shown in the report, as in "120 test images".
        temperature: The temperature of temperature scaling, if the model has one.
        other_operating_points: The operating points of additional labels.
        unfamiliar: Out-of-distribution flags, shape (num_samples,). Used with `review_rule`.
        thresholds: The per-label decision thresholds of a multi-label model.
        explain: A callback that takes paths and one class index for each. It returns, for each, the uint8
            input image and a 2-D heatmap of any size with values in [0, 1].
        clusters: Ids of the independent cases, shape (num_samples,).
        cells: Each sample's `group`, if it has one, and its other metadata columns.
        per_group: The metrics with one prediction per user-specified group.
        groups_are_duplicates: Whether the user-specified groups identify only duplicates instead of cases.
        by: Subgroup metrics, by column and then by value.
        by_overall: By column, the metrics of all images over the classes common to its subgroups.
        task_name: The registered task name. Defaults to the built-in task with the format of `labels`.
        heatmap_methods: The names of the methods that `explain` combines, such as `Grad-CAM`.
        unit: What each sample is: an `image` or a `case`.
        calibration_scores: The 1-D out-of-fold scores of normal images that set an anomaly threshold.
    """

    scores: AnyScores
    paths: Sequence[str]
    labels: NDArray[Any]
    probabilities: NDArray[Any]
    predicted: NDArray[Any] | None = None
    split: str = "test"
    temperature: float | None = None
    operating_point: OperatingPoint | None = None
    explain: Explainer | None = None
    other_operating_points: Sequence[OperatingPoint] = ()
    thresholds: Sequence[float] = ()
    unfamiliar: NDArray[Any] | None = None
    review_rule: ReviewPolicy | None = None
    clusters: NDArray[Any] | None = None
    cells: Sequence[Mapping[str, str]] = ()
    per_group: PerGroup | None = None
    by: Mapping[str, Mapping[str, Subgroup]] = field(default_factory=dict)
    groups_are_duplicates: bool = False
    by_overall: Mapping[str, Subgroup] = field(default_factory=dict)
    task_name: str | None = None
    heatmap_methods: Sequence[str] = ()
    unit: str = "image"
    calibration_scores: NDArray[Any] | None = None

    @cached_property
    def task(self) -> Task:
        return create_task(self.task_name) if self.task_name else infer_task(self.labels)

    @property
    def per_case(self) -> PerGroup | None:
        """The group-level metrics `per_group`, or None if the groups are duplicate sets instead of cases."""
        return None if self.groups_are_duplicates else self.per_group

    @property
    def operating_points(self) -> list[OperatingPoint]:
        return [*filter(None, [self.operating_point]), *self.other_operating_points]

    @cached_property
    def selective_scores(self) -> SelectiveScores | None:
        """The coverage and accuracy of the predictions that are accepted without review."""
        if self.review_rule is None:
            return None
        task = require_classification(self.task, "Selective prediction")
        confidence = task.compute_confidence(self.probabilities, self.answers)
        accepted_mask = confidence >= self.review_rule.threshold
        if self.unfamiliar is not None:
            accepted_mask &= ~self.unfamiliar
        correct_mask = task.is_correct(self.labels, self.answers)
        return compute_selective_scores(correct_mask, accepted_mask, self.clusters)

    @property
    def answers(self) -> NDArray[Any]:
        """The predictions, with the shape of `labels`: (num_samples,) or (num_samples, num_classes)."""
        return self.task.apply_decision_rule(self.probabilities) if self.predicted is None else self.predicted


@dataclass(frozen=True)
class CrossValidation:
    """Per-fold metrics, and the out-of-fold predictions that are used to rank label errors.

    Attributes:
        paths: Each sample's key for `ReportContent.picture`.
        labels: Annotated class indices, shape (num_samples,), or a label matrix.
        probabilities: Out-of-fold probabilities, shape (num_samples, num_classes).
        classes: The class names. Defaults to those of the first fold.
        pooled: The results of all out-of-fold predictions, evaluated together.
        names: The name of each fold, such as its held-out site. Defaults to fold numbers.
        note: A limitation of the scores, which is shown wherever they are introduced.
        sets_threshold: Whether the predictions set an anomaly threshold, so that their metrics are not shown.
    """

    folds: Sequence[AnyScores]
    paths: Sequence[str]
    labels: NDArray[Any]
    probabilities: NDArray[Any]
    classes: Sequence[str] = ()
    pooled: Results | None = None
    names: Sequence[str] = ()
    note: str = ""
    sets_threshold: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", self.classes or self.folds[0].classes)

    @property
    def task(self) -> Task:
        return self.pooled.task if self.pooled else infer_task(self.labels)


@dataclass(frozen=True)
class Provenance:
    """Reproducibility metadata: the command line, TOML recipe, library versions and dataset hash."""

    command: str = ""
    recipe: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)
    data_hash: str = ""


@dataclass(frozen=True)
class ReportContent:
    """The input of `write_report`.

    Attributes:
        title: The page heading, such as the name of the run or the dataset.
        facts: Key-value metadata shown below the summary, such as `{"Model": "resnet18"}`.
        picture: Maps a path to a uint8 (height, width, 1 or 3) image. Called only for displayed images.
        label_of: The class name of every readable image, by path. The sample grid is selected from it.
        audit: The audit result, in the format of `visionkit audit --json`.
        history: One row per epoch, in the format of `visionkit.plots.curves`.
        best_epoch: The epoch of the selected checkpoint. Defaults to the last.
        decisions: One sentence per selected setting, with its reason.
        changes: One sentence per difference between the model and its parent run.
        cautions: Warnings to show in addition to those that the report generates.
        score_caveat: A short warning shown next to every metric, such as "inflated by mask blending".
        large_image_lookup: A slower, higher-resolution `picture`, for some errors and label conflicts.
        detail_files: The names of the files with the complete lists that the page truncates. The keys are
            `mistakes`, `suspects`, `audit`, `scores` and `history`.
        leaderboard: The score and cost of each candidate model.
        duplicates: The paths in each set of duplicates. Defaults to those in `audit`.
        input_scores: For a model of cases, the held-out score with each kind of input.
    """

    title: str
    facts: Mapping[str, str] = field(default_factory=dict)
    picture: ImageLookup | None = None
    label_of: Mapping[str, str] = field(default_factory=dict)
    audit: Mapping[str, Any] | None = None
    results: Results | None = None
    history: Sequence[Mapping[str, Any]] = ()
    best_epoch: int | None = None
    cross_validation: CrossValidation | None = None
    decisions: Sequence[str] = ()
    changes: Sequence[str] = ()
    cautions: Sequence[str | Caution] = ()
    score_caveat: str | None = None
    provenance: Provenance | None = None
    large_image_lookup: ImageLookup | None = None
    detail_files: Mapping[str, str] = field(default_factory=dict)
    leaderboard: Sequence[LeaderboardEntry] = ()
    duplicates: Sequence[Sequence[str]] = ()
    input_scores: Sequence[InputScore] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "duplicates", self.duplicates or (self.audit or {}).get("duplicates", ()))

    @property
    def final_fit(self) -> Mapping[str, Any] | None:
        """The last `history` row of a cross-fitted run, which scores the whole model instead of an epoch."""
        row = self.history[-1] if self.history else {}
        return row if row.get("stage") == "head" and row.get("train_loss") is None else None

    @property
    def epochs(self) -> Sequence[Mapping[str, Any]]:
        """The rows of `history` without `final_fit`."""
        return self.history[:-1] if self.final_fit else self.history

    @property
    def unit(self) -> str:
        results = self.results or self.pooled_results
        return results.unit if results else "image"

    @property
    def pooled_results(self) -> Results | None:
        return self.cross_validation.pooled if self.cross_validation else None

    @property
    def task(self) -> Task:
        source = self.results or self.cross_validation
        return source.task if source else create_task((self.audit or {}).get("task", "single"))
