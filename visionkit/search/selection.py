"""The search: evaluates candidates in order, blends them, and selects the best within the time limit."""

import dataclasses
import math
import shutil
import time
from pathlib import Path

import numpy as np

from visionkit.datasets import ImageDataset, SplitSettings
from visionkit.datasets.intensity_windows import resolve_auto_window
from visionkit.datasets.splitting import count_groups_per_class
from visionkit.engine.distributed import DistributedContext
from visionkit.errors import DivergedError, ModelError, OptionError, PluginError
from visionkit.pipeline.crossfit.custom_fit import complete_custom_fit
from visionkit.pipeline.crossfit.fitting import require_linear_view
from visionkit.pipeline.fit import CANDIDATES_DIRECTORY_NAME, get_checkpoint_directory
from visionkit.pipeline.job import TrainingJob
from visionkit.recipes import components
from visionkit.recipes.schema import Recipe
from visionkit.search import ensembles, plans
from visionkit.search.candidate import DEFAULT_IMAGE_SIZE, SearchCandidate
from visionkit.search.frozen_candidates import is_resolution_limited
from visionkit.search.plans import PlannedCandidate
from visionkit.search.pseudo_labels import (
    has_unlabelled_images,
    reword_unlabelled_warning,
    run_pseudo_label_trial,
)
from visionkit.search.ranking import Ranking
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.search.scheduling import Scheduler
from visionkit.search.shared_features import cache_probe_features
from visionkit.search.trial import Trial, create_trial
from visionkit.utils import progress
from visionkit.utils.allocator import release_free_memory
from visionkit.utils.time_limit import DeadlineExceededError, abort_after

# Multiply-adds allowed for one candidate's pass over the dataset on a CPU: about 15 minutes on two cores.
_CPU_OPERATION_BUDGET = 2e14
# The search stops once the lower confidence bound of the score reaches this value.
_TARGET_SCORE_BY_PLAN = {"auto": 0.97, "small": 0.97, "best": 0.995}
# Except in `best`, it also stops if this many independent images are all predicted correctly.
_MIN_GROUPS_FOR_PERFECT_SCORE = 40
# With fewer groups in the median class, a test split would contain at most one group per class.
_MIN_GROUPS_FOR_TEST_SPLIT = 10


def select_candidate(builder: RecipeBuilder, run_path: Path) -> TrainingJob:
    """Return the trained job of the best candidate or blend, with the decisions in `recipe.reasons`."""
    builder.data = _drop_small_test_split(builder)
    reword_unlabelled_warning(builder)
    return _Search(builder, run_path).run_search()


class _Search:
    """The state of one search.

    Frozen candidates are compared on all cross-validated images. Fine-tuned candidates hold out only the
    validation split, so they are compared last, with the best frozen trial on those images.
    """

    def __init__(self, builder: RecipeBuilder, run_path: Path) -> None:
        self._builder = builder
        self._run_path = run_path
        self._merged_data = builder.data.merge_train_and_val()
        self._ranking = Ranking(builder)
        self._scheduler = Scheduler(builder.cost_model)
        self._trials: list[Trial] = []

    def run_search(self) -> TrainingJob:
        builder = self._builder
        self._merged_data.require_trainable()
        with progress.enable_output(False):  # or fine-tuning would repeat the warnings of `_merged_data`
            builder.data.report_findings()
        staged_results = []
        has_skipped = False
        for planned in plans.list_candidates(builder):
            if not planned.is_requested and self._meets_target():
                has_skipped = True
            elif trial := self._try_candidate(planned):
                self._trials.append(trial)
                if trial.job.recipe.crossfit:
                    self._rank_trial(planned.candidate, trial)
                else:
                    staged_results.append((planned.candidate, trial))
        if has_skipped:
            builder.add_reason("More expensive models are skipped: the score already meets the target.")
        for candidate, trial in staged_results:
            self._rank_trial(candidate, trial)
        self._try_pseudo_labels()
        return self._create_selected_job()

    def _try_pseudo_labels(self) -> None:
        builder = self._builder
        directory = builder.user_recipe.unlabelled
        baseline = self._ranking.best_trial
        if baseline is None or not has_unlabelled_images(builder):
            return
        if not directory and self._meets_target():
            builder.add_reason("The unlabelled images are not used: the score already meets the target.")
        elif trial := run_pseudo_label_trial(builder, baseline, self._scheduler):
            self._ranking.add_trial(trial, margin=0)

    def _meets_target(self) -> bool:
        trial = self._ranking.best_trial
        if trial is None or not len(trial.indices):
            return False
        is_perfect = trial.estimate.value == 1 and trial.groups.max() + 1 >= _MIN_GROUPS_FOR_PERFECT_SCORE
        if is_perfect and not self._builder.is_best_plan:
            return True
        return trial.score_lower_bound >= _TARGET_SCORE_BY_PLAN[str(self._builder.user_recipe.plan)]

    def _try_candidate(self, planned: PlannedCandidate) -> Trial | None:
        """Return the candidate's trial, or None if it is skipped. The first trial is never skipped."""
        candidate = planned.candidate
        try:
            recipe = candidate.create_recipe(self._builder.copy(), self._trials)
            if not isinstance(recipe, Recipe | None):
                raise PluginError(
                    f"The candidate {planned.name!r} must return a Recipe or None from `create_recipe`; got "
                    f"{type(recipe).__name__}."
                )
            if recipe is None and planned.is_requested:
                self._builder.add_reason(
                    f"{candidate.title} is skipped: it is inapplicable or not expected to help here."
                )
            if recipe is None or not self._is_within_budget(planned, recipe):
                return None
            return self._run_trial(candidate, self._create_job(planned, recipe))
        except DeadlineExceededError:
            reason = "It does not fit in the time limit."
        except DivergedError:
            if not self._trials:
                raise
            reason = "Its training diverged."
        except ModelError as error:
            if planned.is_requested or not self._trials:
                raise
            reason = f"{str(error).partition(' Check')[0]} See `visionkit fetch`."
        self._builder.add_reason(f"{candidate.title} is skipped. {reason}")
        return None

    def _is_within_budget(self, planned: PlannedCandidate, recipe: Recipe) -> bool:
        builder = self._builder
        if not self._trials:
            return True
        size = recipe.preprocessing.size or DEFAULT_IMAGE_SIZE
        scale = size * (recipe.preprocessing.width or size) / DEFAULT_IMAGE_SIZE**2
        operation_count = len(builder.data) * planned.candidate.operation_count * scale
        self._scheduler.require_operations(operation_count)
        budget = builder.device_speedup * _CPU_OPERATION_BUDGET * (4 if builder.is_best_plan else 1)
        # A training step costs about three forward passes.
        pass_count = 1 if recipe.crossfit else 3 * recipe.allocate_epochs()[-1][1]
        if planned.is_requested or builder.cost_model.time_limit or pass_count * operation_count <= budget:
            return True
        builder.add_reason(
            f"{planned.candidate.title} is skipped: {len(builder.data):,} images exceed its compute budget "
            f"on this device. To try it, pass --candidates {builder.user_recipe.plan},{planned.name}."
        )
        return False

    def _create_job(self, planned: PlannedCandidate, recipe: Recipe) -> TrainingJob:
        dataset = self._merged_data if recipe.crossfit else self._builder.data
        if type(planned.candidate).fit is not SearchCandidate.fit:
            if not recipe.crossfit:
                raise OptionError(
                    f"The candidate {planned.name} overrides `fit`, so it must set crossfit=true."
                )
            recipe = recipe.replace_fields(candidate=planned.name)
        components.validate_recipe(recipe)
        model, preprocessing = components.build_model(recipe, dataset.num_classes)
        # All trials share one intensity window, so that they can be blended.
        preprocessing = resolve_auto_window(preprocessing, self._merged_data)
        job = TrainingJob(recipe, dataset, model, preprocessing, self._builder.device)
        if recipe.crossfit:
            require_linear_view(job)
        return job

    def _run_trial(self, candidate: SearchCandidate, job: TrainingJob) -> Trial:
        job, max_seconds = self._scheduler.schedule_job(job, is_optional=bool(self._trials))
        message = f"Trying {candidate.title}"
        if not job.recipe.crossfit:
            job = dataclasses.replace(job, checkpoint_directory=get_checkpoint_directory(job, self._run_path))
            message += self._scheduler.describe_training(job)
        progress.log_message(message)
        start_time = time.perf_counter()
        # Several processes would not agree on when to abort, and would then deadlock.
        with abort_after(max_seconds if DistributedContext(job.device).count == 1 else math.inf):
            cache_probe_features(self._builder, job)
            fit_result = candidate.fit(job)
        if job.recipe.candidate:
            fit_result = complete_custom_fit(fit_result, job)
        recipe = job.recipe.limit_steps(*fit_result.step_limit) if fit_result.step_limit else job.recipe
        job = dataclasses.replace(job, recipe=recipe, fit_result=fit_result, deadline=None)
        self._scheduler.reserve_evaluation(job)
        release_free_memory()  # the next model's tensors have other sizes, and would fragment the heap
        return create_trial(candidate.title, job, time.perf_counter() - start_time)

    def _rank_trial(self, candidate: SearchCandidate, trial: Trial) -> None:
        """Rank `trial`, and then its blend with the members of the best trial so far."""
        previous_best = self._ranking.best_trial
        old_members = (previous_best.members or (previous_best,)) if previous_best else ()
        kept_members = [item for item in old_members if item.job.recipe.model.name not in candidate.replaces]
        members = (*kept_members, trial)
        if not ensembles.can_blend(members):
            self._ranking.add_trial(trial, candidate.margin)
            return
        if len(kept_members) < len(old_members):  # a variant of one member competes only with that member
            self._ranking.record_trial(trial)
        else:  # a new model displaces the others only if it is clearly better
            self._ranking.add_trial(trial, max(candidate.margin, 1))
        self._ranking.add_trial(ensembles.blend_trials(self._builder, members), candidate.margin)

    def _create_selected_job(self) -> TrainingJob:
        builder = self._builder
        if (trial := self._ranking.best_trial) is None:
            raise OptionError(
                f"None of `candidates` applies to this dataset; got {builder.recipe.candidates}."
            )
        builder.add_reason(f"The selected model is {trial.title}.")
        job = trial.job
        if job.recipe.finetuned_members:
            builder.add_reason(
                "It is calibrated on the validation split. The cross-validated scores and the suspected "
                "label errors are those of its frozen members."
            )
        elif job.recipe.crossfit:
            image_count = len(job.data.splits["train"])
            builder.add_reason(f"It is trained on all {image_count:,} images outside the test split.")
        if not builder.is_best_plan and is_resolution_limited(builder, [trial]):
            builder.add_reason(
                "The images are heavily downscaled. If details a few pixels wide matter, try --recipe best."
            )
        DistributedContext(job.device).run_on_rank_zero(lambda: self._delete_unused_checkpoints(trial))
        recipe = job.recipe.replace_fields(reasons=builder.recipe.reasons)
        return dataclasses.replace(job, recipe=recipe, leaderboard=self._ranking.list_entries())

    def _delete_unused_checkpoints(self, selected_trial: Trial) -> None:
        used_paths = {trial.job.checkpoint_directory for trial in (selected_trial, *selected_trial.members)}
        root = self._run_path / CANDIDATES_DIRECTORY_NAME
        for path in {*root.glob("[0-9a-f]" * 12)} - used_paths:
            shutil.rmtree(path)
        if root.is_dir() and not any(root.iterdir()):
            root.rmdir()


def _drop_small_test_split(builder: RecipeBuilder) -> ImageDataset:
    dataset = builder.data
    counts = count_groups_per_class(
        dataset.labels[dataset.readable], dataset.groups[dataset.readable], dataset.num_classes
    )
    is_specified = (
        dataset.user_splits is not None
        or builder.is_user_specified("split.test")
        or dataset.settings.test != SplitSettings().test
    )
    if is_specified or np.median(counts[counts > 0]) >= _MIN_GROUPS_FOR_TEST_SPLIT:
        return dataset
    builder.add_reason(
        "Too few images for a test split: all are used for training, and the score is cross-validated."
    )
    return dataset.resplit(test=0.0)
