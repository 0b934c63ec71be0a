"""A recipe's experiment trackers. They are open for the whole job and do not affect its results."""

from __future__ import annotations

import contextlib
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from visionkit.engine.callbacks.tracker import ExperimentTracker
from visionkit.recipes import components
from visionkit.recipes.overrides import is_tracker_name
from visionkit.recipes.schema import ComponentConfig, Recipe
from visionkit.runs import RunDirectory, RunFile

if TYPE_CHECKING:
    from visionkit.pipeline.run import Run

_LOGGED_METRIC_KEYS = ("test", "val", "best_epoch", "per_group", "by")
_active_trackers: ContextVar[tuple[RunDirectory | None, Sequence[ExperimentTracker]]] = ContextVar(
    "trackers", default=(None, ())
)


def is_tracker(config: ComponentConfig) -> bool:
    return is_tracker_name(config.name)


def extract_trackers(recipe: Recipe) -> tuple[Recipe, list[ComponentConfig]]:
    """Return `recipe` without its trackers, as if they had never been specified, and the trackers."""
    if not (trackers := [*filter(is_tracker, recipe.callbacks)]):
        return recipe, []
    callbacks = [config for config in recipe.callbacks if config not in trackers]
    fields = {key: getattr(recipe, key) for key in recipe.model_fields_set - {"callbacks"}}
    base_recipe = Recipe.model_construct(**fields)
    return base_recipe.replace_fields(callbacks=callbacks) if callbacks else base_recipe, trackers


def restore_trackers(recipe: Recipe, trackers: list[ComponentConfig]) -> Recipe:
    return recipe.replace_fields(callbacks=[*recipe.callbacks, *trackers]) if trackers else recipe


def get_active_trackers(run_directory: RunDirectory) -> list[ExperimentTracker]:
    """Return the open trackers of `run_directory`. The list is empty for a fold's directory."""
    tracked_directory, trackers = _active_trackers.get()
    return [*trackers] if tracked_directory == run_directory else []


@contextlib.contextmanager
def open_trackers(
    recipe: Recipe, run_directory: RunDirectory, *, resume: bool, is_writer: bool
) -> Iterator[Callable[[Run], Run]]:
    """Open the recipe's trackers, and yield a function that logs the finished run to them."""
    configs = [*recipe.callbacks, *(config for stage in recipe.stages for config in stage.callbacks or ())]
    unique_configs = {item.model_dump_json(): item for item in configs if is_writer and is_tracker(item)}
    trackers: list[ExperimentTracker] = []
    is_finished = False

    def log_run(run: Run) -> Run:
        nonlocal is_finished
        for tracker in trackers:
            tracker.log_history(run.history)
            paths = [run_directory / RunFile.REPORT, run_directory / RunFile.METRICS]
            tracker.log_results(_select_logged_metrics(run), [path for path in paths if path.exists()])
        is_finished = True
        return run

    token = _active_trackers.set((run_directory, trackers))
    try:
        for config in unique_configs.values():
            tracker = components.build_component("callback", config)
            tracker.open(run_directory.path, _read_logged_settings(run_directory), resume=resume)
            trackers.append(tracker)
        yield log_run
    finally:
        _active_trackers.reset(token)
        for tracker in trackers:
            tracker.close(finished=is_finished)


def _read_logged_settings(run_directory: RunDirectory) -> dict[str, Any]:
    """Return the stored recipe, which includes all defaults, without the trackers' options."""
    settings = tomllib.loads((run_directory / RunFile.RECIPE).read_text(encoding="utf-8"))
    for section in (settings, *settings["stages"]):
        callbacks = section.get("callbacks", ())
        section["callbacks"] = [item for item in callbacks if not is_tracker_name(item.get("name"))] or None
    return {key: value for key, value in settings.items() if key not in ("description", "reasons")}


def _select_logged_metrics(run: Run) -> dict[str, Any]:
    scores = {key: run.metrics.get(key) for key in _LOGGED_METRIC_KEYS}
    fold_metrics = run.metrics.get("cross_validation", {})
    return scores | {"cross_validation": {key: fold_metrics.get(key) for key in ("mean", "std", "pooled")}}
