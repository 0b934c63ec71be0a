"""The `train` workflow: from a dataset to a trained and evaluated run."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import torch

from visionkit.datasets.options import DatasetKeywords, check_keywords
from visionkit.engine.distributed import DistributedContext
from visionkit.errors import OptionError
from visionkit.models.runtime.devices import select_and_log_device
from visionkit.pipeline.execution import execute_job, lock_run_directory
from visionkit.pipeline.job import RunOrigin
from visionkit.pipeline.run import Run
from visionkit.provenance.parent_run import ParentRun
from visionkit.recipes import components, tracking
from visionkit.recipes.backbone import add_parent_run_overrides, is_run_path
from visionkit.recipes.loader import RecipeLike, read_recipe, read_recipe_dict
from visionkit.recipes.overrides import drop_none_values
from visionkit.recipes.schema import NestedDict, Recipe
from visionkit.runs import RunDirectory, RunFile
from visionkit.runs.resume import require_same_settings
from visionkit.search.continuation.recipes import FINETUNING_STAGE_NAME
from visionkit.search.cost import CostModel
from visionkit.search.distillation.small_plan import build_distilled_job, should_distill
from visionkit.search.job_builder import build_continuation_job, build_job
from visionkit.search.planner import validate_candidates
from visionkit.search.plans import CANDIDATES_BY_PLAN, register_modules
from visionkit.search.pseudo_labels import validate_unlabelled
from visionkit.search.scheduling import Scheduler
from visionkit.utils import progress
from visionkit.utils.display_names import get_dataset_title
from visionkit.utils.quantities import parse_export_limits
from visionkit.utils.shell import format_shell_command
from visionkit.utils.time_limit import TimeLimit, parse_duration


def train(
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    recipe: RecipeLike | None = None,
    model: str | os.PathLike[str] | None = None,
    finetune: bool = False,
    candidates: str | Sequence[str | torch.nn.Module] | None = None,
    time_limit: float | str | TimeLimit | None = None,
    max_size: float | str | None = None,
    max_latency: float | str | None = None,
    unlabelled: str | os.PathLike[str] | None = None,
    loss: str | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    seed: int | None = None,
    folds: int | str | None = None,
    by: str | Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    resume: bool = False,
    report: bool = True,
    **options: Unpack[DatasetKeywords],
) -> Run:
    """Audit and split a dataset, train and test a model, and write a report.

    Args:
        data: A directory, an archive, a label table, a registered name, `(images, labels)`, a DataFrame,
            or a torch or Hugging Face dataset.
        out: The run directory. It must not already contain a run. Defaults to a new directory in the system's
            temporary directory, which the result's `folder` names.
        recipe: A registered name, a TOML file, or an equivalent dictionary. Defaults to `auto`.
        model: A registered name, or a run whose backbone and preprocessing are used for transfer learning.
            This and the arguments up to `settings` override the recipe.
        finetune: Fine-tune the backbone. If `model` is a run with the same classes, start from its head.
        candidates: What the search evaluates: plans such as `auto`, registered candidates, registered models
            and torch modules.
        time_limit: The wall-clock limit of the whole run, in seconds or as text such as `5m`.
        max_size: The maximum size of the export, in megabytes or as text such as `10MB`.
        max_latency: The export's maximum time for an image on one core, in milliseconds or as `10ms`.
        unlabelled: A directory of unlabelled images. They and a table's unlabelled rows get pseudo-labels,
            which are kept if they lower the loss on held-out labelled images.
        loss: A registered loss name.
        epochs: The total number of epochs over all stages.
        lr: The learning rate.
        batch_size: The global batch size over all processes.
        image_size: The model's input size in pixels.
        seed: The seed for weight initialisation, shuffling and augmentation. The split uses `split.seed`.
        folds: The number of cross-validation folds, or a column with one fold per value.
        by: Columns, such as a site, for whose values subgroup metrics are computed.
        settings: Recipe overrides by dotted key, such as `{"split.seed": 1}`.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        resume: Resume the run in `out` with its stored recipe, or start it if there is no checkpoint.
        report: Write `report.html`, and search for the shortcuts that it lists. Neither affects the model.
        **options: The dataset options in `DatasetKeywords`.
    """
    if resume and out is None:
        raise OptionError("`resume` requires `out`, the directory of the run to resume; got None.")
    if not isinstance(time_limit, TimeLimit | None):
        time_limit = TimeLimit(parse_duration(time_limit))
    keywords = check_keywords("train", options)
    root = keywords.pop("root", None)  # `root` is machine-specific and not stored in the recipe
    if not isinstance(model, str | os.PathLike | None) or not isinstance(loss, str | None):
        raise OptionError(
            f"`model` and `loss` must be registered names; got {type(model).__name__} and "
            f"{type(loss).__name__}. Register yours, pass it in `candidates`, or use `Engine`."
        )
    overrides = drop_none_values(
        model=model, loss=loss, epochs=epochs, batch_size=batch_size, seed=seed, folds=folds
    )
    overrides |= drop_none_values(finetune=finetune or None, unlabelled=unlabelled)
    if candidates is not None:
        candidates = [candidates] if isinstance(candidates, torch.nn.Module) else candidates
        overrides["candidates"] = candidates if isinstance(candidates, str) else register_modules(candidates)
    overrides |= drop_none_values(by=by if by is None or isinstance(by, str) else [*by] or None)
    overrides |= drop_none_values(**{"optimizer.lr": lr, "preprocessing.size": image_size})
    overrides |= {f"data.{name}": value for name, value in keywords.items()}
    overrides |= parse_export_limits(max_size, max_latency) | dict(settings or {})
    if model is not None and is_run_path(model):
        overrides = add_parent_run_overrides(model, overrides)
    torch_device = select_and_log_device(device)
    context = DistributedContext(torch_device)
    if out is None:
        out = context.run_on_rank_zero(lambda: tempfile.mkdtemp(prefix="visionkit-run-"))
        progress.log_message(f"The run is written to the temporary directory {out}. Pass `out` to keep it.")
    run_directory = RunDirectory(Path(out).expanduser())
    with lock_run_directory(run_directory, context, resume=resume):
        config = context.run_on_rank_zero(lambda: _resolve_recipe(recipe, overrides, run_directory))
        components.validate_recipe(config)
        validate_candidates(config)
        validate_unlabelled(config)
        if (max_size or max_latency) and not (config.is_unplanned or run_directory.has_file(RunFile.RECIPE)):
            raise OptionError(
                "`max_size` and `max_latency` select the model, so they require a plan such as auto; got a "
                f"complete recipe for {config.model.name}. Omit --recipe, and pass that name as --model."
            )
        cost_model = CostModel(torch_device, time_limit)
        origin = _create_origin(data, root, run_directory)
        if config.start is None and any(stage.name == FINETUNING_STAGE_NAME for stage in config.stages):
            progress.log_message(
                "Warning: this update or pruning recipe has no [start] table, so it trains a new model."
            )
        if should_distill(config, data, root, cost_model):
            train_teacher = functools.partial(train, data, root=root, device=device, report=False)
            job, student_origin = build_distilled_job(config, train_teacher, cost_model, run_directory)
            origin = dataclasses.replace(origin, metrics_callback=student_origin.metrics_callback)
        elif config.start is None:
            job = build_job(config, data, root, cost_model, run_directory)
        else:
            parent = ParentRun(config.start.run, run_directory, overrides, replay_recipe=config)
            job, continuation_origin = build_continuation_job(config, parent, data, root, cost_model)
            origin = dataclasses.replace(continuation_origin, command=origin.command)
        if job.fit_result is None and not (job.teacher and config.is_unplanned):
            # A stored recipe repeats exactly unless the deadline is reached.
            can_shorten = config.is_unplanned and "epochs" not in config.model_fields_set
            job, _ = Scheduler(cost_model).schedule_job(job, is_optional=False, can_shorten=can_shorten)
        return execute_job(job, run_directory, origin, resume=resume, has_report=report)


def _resolve_recipe(recipe: RecipeLike | None, overrides: NestedDict, directory: RunDirectory) -> Recipe:
    """Return the requested recipe, or the stored recipe when a run is resumed."""
    recipe_dict = {} if recipe is None else read_recipe_dict(recipe)
    user_recipe = read_recipe(recipe_dict, overrides)
    if not directory.has_file(RunFile.RECIPE):
        has_model_name = isinstance(recipe_dict.get("model"), dict) and "name" in recipe_dict["model"]
        if user_recipe.plan or has_model_name:
            return user_recipe
        plan = next((name for name in user_recipe.candidates or () if name in CANDIDATES_BY_PLAN), "auto")
        return user_recipe.replace_fields(plan=plan)
    stored_recipe, stored_trackers = tracking.extract_trackers(read_recipe(directory / RunFile.RECIPE))
    user_recipe, trackers = tracking.extract_trackers(user_recipe)
    # In a planned recipe, the user's callbacks are the last entries of `stored_recipe.callbacks`.
    user_callbacks = (
        stored_recipe.callbacks[-len(user_recipe.callbacks) :]
        if stored_recipe.plan
        else stored_recipe.callbacks
    )
    stored_settings = stored_recipe.replace_fields(callbacks=user_callbacks).dump_specified()
    require_same_settings(directory, stored_settings, components.to_stored_dict(user_recipe))
    return tracking.restore_trackers(stored_recipe, trackers or stored_trackers)


def _create_origin(data: Any, root: str | os.PathLike[str] | None, directory: RunDirectory) -> RunOrigin:
    if not isinstance(data, str | os.PathLike):
        return RunOrigin(get_dataset_title(data), {})
    args = [os.fspath(data), *(["--root", os.fspath(root)] if root else [])]
    args += ["--recipe", str(directory / RunFile.RECIPE), "--out", f"{directory}-again"]
    command = format_shell_command(["visionkit", "train", *args])
    path = Path(data).expanduser()
    is_path = path.exists() and (root is None or path.is_file())
    source = os.path.abspath(path) if is_path else os.fspath(data)
    data_source = drop_none_values(source=source, root=root and os.path.abspath(root))
    return RunOrigin(get_dataset_title(data), data_source, command)
