"""Training of a job's model, by cross-fitting or in stages, and saving it to the run directory."""

import contextlib
import dataclasses
import shutil
import tomllib
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from visionkit.datasets.cache.array_cache import compute_cache_key
from visionkit.datasets.index_builder import build_image_index
from visionkit.engine.distributed import DistributedContext
from visionkit.errors import OptionError
from visionkit.model_card import ModelCard
from visionkit.models.linear_view import create_linear_view
from visionkit.models.serialization import get_architecture, serialize_weights
from visionkit.pipeline.crossfit.custom_fit import complete_custom_fit
from visionkit.pipeline.crossfit.distilled_head import fit_distilled_head
from visionkit.pipeline.crossfit.fitting import crossfit_head, require_linear_view
from visionkit.pipeline.crossfit.pseudo_labels import find_obstacle, refit_with_pseudo_labels
from visionkit.pipeline.job import FitResult, TrainingJob
from visionkit.pipeline.stages import fit_stages
from visionkit.recipes import components
from visionkit.registry import build
from visionkit.runs import ImageIndex, RunDirectory, RunFile
from visionkit.runs.resume import require_same_settings
from visionkit.utils import progress
from visionkit.utils.allocator import release_free_memory

CANDIDATES_DIRECTORY_NAME = "candidates"


def get_checkpoint_directory(job: TrainingJob, run_path: Path) -> Path:
    """Return the directory of a candidate's checkpoints, named by a hash of its recipe and images."""
    recipe_dict = tomllib.loads(components.to_toml(job.recipe, job.preprocessing))
    for stage in recipe_dict["stages"]:
        stage.pop("max_steps", None)  # recorded after training
    key = compute_cache_key(recipe_dict, job.data.fingerprint)
    return run_path / CANDIDATES_DIRECTORY_NAME / key[:12]


def load_members(job: TrainingJob, models: Sequence[nn.Module]) -> None:
    """Copy the backbone weights of `models` into the last members of the ensemble `job.model`."""
    members = require_linear_view(job).list_members()
    for member, model in zip(members[-len(models) :], models, strict=True):
        view = create_linear_view(model, job.preprocessing)
        assert view is not None
        member.backbone.load_state_dict(view.backbone.state_dict())
        # Cross-fitting leaves the branches unchanged, so they share the memory of their weights.
        for branch, source_branch in zip(member.branches, view.branches, strict=True):
            branch.load_state_dict(source_branch.state_dict(), assign=True)


def fit_model(job: TrainingJob, run_directory: RunDirectory, *, resume: bool) -> FitResult:
    """Train and save `job.model`. Cross-fitting is deterministic, so `resume` refits on cached features."""
    distributed = DistributedContext(job.device)
    if not job.recipe.crossfit and job.fit_result:
        distributed.run_on_rank_zero(lambda: _move_checkpoint(job, run_directory))
        return job.fit_result
    if not job.recipe.crossfit:
        return fit_stages(job, run_directory, resume=resume)
    image_index = build_image_index(job.data)
    distributed.run_on_rank_zero(
        lambda: _require_same_images(run_directory, image_index.add_parent_images(job.parent_run_images))
    )
    fit_result = job.fit_result or _crossfit_model(job, run_directory)

    def save_run() -> None:
        run_directory.path.mkdir(parents=True, exist_ok=True)
        architecture = get_architecture(job.model)
        model_card = ModelCard(
            job.data.classes, job.preprocessing, architecture, finished=False, task=job.data.task
        )
        release_free_memory()  # the serialized weights are one block, which cannot reuse the free pages
        run_directory.write_model(model_card, serialize_weights(job.model))
        run_directory.write_index_and_split(image_index, job.parent_run_images)
        run_directory.write_history(fit_result.history)

    distributed.run_on_rank_zero(save_run)
    return fit_result


def _crossfit_model(job: TrainingJob, run_directory: RunDirectory) -> FitResult:
    if job.recipe.candidate:
        return complete_custom_fit(build("candidate", job.recipe.candidate).fit(job), job)
    if job.teacher:
        return fit_distilled_head(job)
    shared_settings = {"seed": job.recipe.seed, "preprocessing": job.recipe.preprocessing}
    member_recipes = [
        recipe.replace_fields(**shared_settings) for recipe in job.recipe.finetuned_members or ()
    ]
    member_count = len(require_linear_view(job).list_members())
    if len(member_recipes) >= member_count:
        raise OptionError(
            f"In the recipe, finetuned_members requires a frozen member too; got {len(member_recipes)} "
            f"recipes for {member_count} members."
        )
    if member_recipes and not job.is_warm_start:
        models = [components.build_model(recipe, job.data.num_classes)[0] for recipe in member_recipes]
        for recipe, model in zip(member_recipes, models, strict=True):
            member_job = dataclasses.replace(job, recipe=recipe, model=model, deadline=None)
            directory = get_checkpoint_directory(member_job, run_directory.path)
            fit_stages(member_job, RunDirectory(directory), resume=True)
        load_members(job, models)
    fit_result = crossfit_head(job, use_validation=bool(member_recipes))
    if not job.recipe.pseudo_labels:
        return fit_result
    if obstacle := find_obstacle(job.data):
        raise OptionError(f"In the recipe, pseudo_labels=true cannot apply: {obstacle}.")
    refit_result, summary = refit_with_pseudo_labels(job, fit_result)
    progress.log_message(summary if refit_result else f"Warning: pseudo_labels=true has no effect. {summary}")
    return refit_result or fit_result


def _move_checkpoint(job: TrainingJob, run_directory: RunDirectory) -> None:
    """Move the selected candidate's files into the run, starting with the one that restores the others."""
    assert job.checkpoint_directory is not None
    for file in dict.fromkeys([RunFile.RESUME, *RunFile]):
        if (path := job.checkpoint_directory / file).exists():
            path.replace(run_directory / file)
    shutil.rmtree(job.checkpoint_directory)
    with contextlib.suppress(OSError):  # the directory has other files
        job.checkpoint_directory.parent.rmdir()


def _require_same_images(run_directory: RunDirectory, image_index: ImageIndex) -> None:
    if stored_index := run_directory.read_index():
        stored_key, current_key = (
            repr([(image.content_hash, image.label, image.split) for image in index.images])
            for index in (stored_index, image_index)
        )
        require_same_settings(run_directory, {"data": stored_key}, {"data": current_key})
