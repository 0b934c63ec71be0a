"""Blending of trials into an ensemble, which reuses their fitted heads."""

import dataclasses
import time
from collections.abc import Sequence

from visionkit.models.linear_view import create_linear_view
from visionkit.pipeline.crossfit.fitting import crossfit_head
from visionkit.pipeline.fit import load_members
from visionkit.pipeline.job import TrainingJob
from visionkit.recipes import components
from visionkit.recipes.overrides import drop_none_values
from visionkit.recipes.schema import MODEL_OPTION_BY_FIELD, NestedDict, PreprocessingConfig, create_config
from visionkit.registry import get_spec
from visionkit.search.candidate import configure_crossfit
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.search.trial import Trial

_ENSEMBLE_OPTIONS = ("num_classes", "pretrained", "freeze", *MODEL_OPTION_BY_FIELD.values())


def can_blend(trials: Sequence[Trial]) -> bool:
    """Return whether one ensemble, which a new process can load, reproduces all of `trials`."""
    jobs = [trial.job for trial in trials]
    return (
        len(jobs) > 1
        and jobs[0].recipe.crossfit
        and all(
            job.preprocessing == jobs[0].preprocessing
            and job.recipe.candidate is None
            and getattr(get_spec(job.model), "provider", None) is not None
            and create_linear_view(job.model, job.preprocessing) is not None
            for job in jobs
        )
    )


def blend_trials(builder: RecipeBuilder, trials: Sequence[Trial]) -> Trial:
    """Return the trial of the ensemble of `trials`, in which the cross-fitted ones come first."""
    start_time = time.perf_counter()
    first_job = trials[0].job
    member_recipes = [trial.job.recipe for trial in trials if not trial.job.recipe.crossfit]
    options = {key: value for key, value in first_job.recipe.model.options.items() if key == "pretrained"}
    model_config = create_config("ensemble", members=[*map(_describe_member, trials)], **options)
    builder = builder.copy(model=model_config)
    preprocessing = first_job.preprocessing
    sizes = drop_none_values(**{field: getattr(preprocessing, field) for field in MODEL_OPTION_BY_FIELD})
    builder.set_defaults(preprocessing=PreprocessingConfig(**sizes))
    recipe = configure_crossfit(builder).replace_fields(finetuned_members=member_recipes or None)
    dataset = trials[-1].job.data
    model, _ = components.build_model(recipe, dataset.num_classes)
    job = TrainingJob(recipe, dataset, model, preprocessing, builder.device)
    load_members(job, [trial.job.model for trial in trials])
    known_fits = [
        trial.job.fit_result.member_fits[0]
        for trial in trials
        if trial.job.recipe.crossfit and trial.job.fit_result
    ]
    fit_result = crossfit_head(job, use_validation=bool(member_recipes), known_fits=known_fits)
    held_out = fit_result.held_out
    assert held_out is not None
    return Trial(
        " + ".join(trial.title for trial in trials),
        dataclasses.replace(job, fit_result=fit_result),
        held_out.indices,
        held_out.logits,
        sum(trial.seconds for trial in trials) + time.perf_counter() - start_time,
        tuple(trials),
    )


def _describe_member(trial: Trial) -> NestedDict:
    spec = get_spec(trial.job.model)
    assert spec is not None
    options = {key: value for key, value in spec.options.items() if key not in _ENSEMBLE_OPTIONS}
    return {"name": spec.name, **drop_none_values(**options)}
