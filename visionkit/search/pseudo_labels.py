"""The last step of the search: the selected model, refitted with pseudo-labels on unlabelled images."""

import copy
import dataclasses
import math
import re
import time

from visionkit.datasets.unlabelled import list_directory_images
from visionkit.engine.distributed import DistributedContext
from visionkit.errors import OptionError
from visionkit.pipeline.crossfit.pseudo_labels import find_obstacle, refit_with_pseudo_labels
from visionkit.recipes.schema import Recipe
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.search.scheduling import Scheduler
from visionkit.search.trial import Trial
from visionkit.utils import progress
from visionkit.utils.time_limit import DeadlineExceededError, abort_after


def validate_unlabelled(recipe: Recipe) -> None:
    """Raise, before any image is read, if `unlabelled` or `pseudo_labels` is invalid or would be ignored."""
    if recipe.pseudo_labels and (recipe.is_unplanned or recipe.candidate or not recipe.crossfit):
        raise OptionError(
            "In the recipe, pseudo_labels=true is a result of the search, for a built-in cross-fitted head. "
            "Remove it, and pass --unlabelled DIRECTORY."
        )
    if recipe.unlabelled and not (recipe.plan or recipe.pseudo_labels or recipe.distillation):
        raise OptionError(
            f"`unlabelled` requires a recipe with a plan, such as auto; got {recipe.unlabelled}. "
            "Omit --recipe, or pass the directory to `visionkit distill` afterwards."
        )
    if recipe.unlabelled and (recipe.is_unplanned or recipe.pseudo_labels):
        list_directory_images(recipe.unlabelled)


def require_pseudo_label_support(builder: RecipeBuilder, *, is_searched: bool) -> None:
    """Raise, before any training, if the user's `unlabelled` directory could not be used."""
    obstacle = find_obstacle(builder.data)
    if not is_searched:
        obstacle = "they require a cross-fitted head, and this model is trained in stages"
    if (directory := builder.user_recipe.unlabelled) and obstacle:
        raise OptionError(
            f"`train` uses `unlabelled` for pseudo-labels, but {obstacle}. Omit --unlabelled {directory}, "
            "and pass it to `visionkit distill` afterwards."
        )


def has_unlabelled_images(builder: RecipeBuilder) -> bool:
    directory = builder.user_recipe.unlabelled
    return bool(builder.data.unlabelled_rows if directory is None else directory)


def reword_unlabelled_warning(builder: RecipeBuilder) -> None:
    """Correct the reader's warning that it left out unlabelled rows, since the search decides on them."""
    if builder.data.unlabelled_rows and has_unlabelled_images(builder) and not find_obstacle(builder.data):
        warnings = builder.data.warnings
        builder.data.warnings = [
            re.sub(r"^Left out (?=[\d,]+ unlabelled)", "Found ", text) for text in warnings
        ]


def run_pseudo_label_trial(builder: RecipeBuilder, baseline: Trial, scheduler: Scheduler) -> Trial | None:
    """Return `baseline` refitted with pseudo-labels, or add the reason against it and return None."""
    job = baseline.job
    obstacle = find_obstacle(job.data)
    if not job.recipe.crossfit or job.recipe.candidate:
        obstacle = f"they require a cross-fitted head, which {baseline.title} lacks"
    elif not len(baseline.indices):
        obstacle = "no held-out image could show whether they help"
    if not obstacle:
        try:
            _, max_seconds = scheduler.schedule_job(job, is_optional=True)
            # Several processes would not agree on when to abort, and would then deadlock.
            with abort_after(max_seconds if DistributedContext(job.device).count == 1 else math.inf):
                return _refit_trial(builder, baseline)
        except DeadlineExceededError:
            obstacle = "they do not fit in the time limit"
    builder.add_reason(f"The unlabelled images are not used for pseudo-labels: {obstacle}.")
    return None


def _refit_trial(builder: RecipeBuilder, baseline: Trial) -> Trial | None:
    progress.log_message("Trying pseudo-labels")
    start_time = time.perf_counter()
    job = dataclasses.replace(baseline.job, model=copy.deepcopy(baseline.job.model))
    assert job.fit_result is not None
    fit_result, summary = refit_with_pseudo_labels(job, job.fit_result)
    builder.add_reason(summary)
    if fit_result is None:
        return None
    held_out = fit_result.held_out
    assert held_out is not None
    return dataclasses.replace(
        baseline,
        title=f"{baseline.title} with pseudo-labels",
        job=dataclasses.replace(
            job, recipe=job.recipe.replace_fields(pseudo_labels=True), fit_result=fit_result
        ),
        indices=held_out.indices,
        logits=held_out.logits,
        seconds=baseline.seconds + time.perf_counter() - start_time,
    )
