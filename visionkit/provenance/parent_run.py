"""The run that `update` and `prune` start from: its model, its recipe and its images."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from visionkit.datasets import ImageDataset, SplitSettings
from visionkit.deploy.torch_backend import load_run_model
from visionkit.errors import DataError, ModelError, OptionError
from visionkit.models import Classifier
from visionkit.provenance import ImageSearchResult, find_run_images
from visionkit.provenance.locations import IN_MEMORY_PATH_PATTERN
from visionkit.recipes.loader import read_recipe
from visionkit.recipes.schema import NestedDict, PreprocessingConfig, Recipe
from visionkit.registry import names
from visionkit.runs import RunDirectory, RunFile
from visionkit.runs.migration import read_corrected_paths
from visionkit.tasks.classification import require_supervision
from visionkit.utils.formatting import format_count
from visionkit.utils.schema import decode_record

_IMMUTABLE_RECIPE_KEYS = ("model", "preprocessing", "split", "data", "folds", "plan", "start", "finetune")


class ParentRun:
    """Read-only access to the trained run that a child run continues from.

    Args:
        overrides: The user's dotted-key overrides of the child's recipe.
        replay_recipe: The recipe of a previous child run, to be reproduced unchanged.

    Attributes:
        recipe: The stored recipe or, for a run written directly by the Engine, one built from its model card.
        stage: The stage that produced the best weights.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        output_directory: RunDirectory,
        overrides: NestedDict,
        replay_recipe: Recipe | None = None,
    ) -> None:
        if immutable_keys := [key for key in overrides if key.split(".")[0] in _IMMUTABLE_RECIPE_KEYS]:
            raise OptionError(
                f"{immutable_keys[0]} cannot change in a child run; got "
                f"{overrides[immutable_keys[0]]!r:.80}. Train a new run."
            )
        self.overrides = overrides
        self.replay_recipe = replay_recipe
        self.directory = directory = RunDirectory(Path(os.path.abspath(Path(run).expanduser())))
        self.model_card = model_card = directory.read_model_card()
        require_supervision(model_card.task, "Updating, pruning or distilling a run")
        model_card.reject_cases("Updating, pruning or distilling a run")
        if output_directory.path.resolve().is_relative_to(directory.path.resolve()):
            raise OptionError(
                f"--out must be outside the parent run's directory, {directory}; got {output_directory}."
            )
        if model_card.architecture is None:
            raise ModelError(
                f"{directory} was trained with an unregistered module, which cannot be rebuilt. "
                "Register the model, and train with its name."
            )
        if model_card.preprocessing is None or not directory.has_file(RunFile.SPLIT):
            raise ModelError(
                f"{directory} has no {RunFile.SPLIT}, so its training and test images are unknown. "
                "Train on a dataset, not on a DataLoader or tensors."
            )
        if (
            replay_recipe
            and replay_recipe.start
            and replay_recipe.start.checksum != directory.compute_weights_checksum()
        ):
            raise ModelError(
                f"The weights in {directory} do not match the recipe's start.checksum; got "
                f"{directory.compute_weights_checksum()}, expected {replay_recipe.start.checksum}."
            )
        self.preprocessing = model_card.preprocessing
        self.metrics = directory.read_metrics()
        options = {
            name: value for name, value in model_card.architecture.options.items() if name != "num_classes"
        }
        settings = model_card.preprocessing.get_pixel_settings()
        preprocessing = {
            key: value for key, value in settings.items() if key in PreprocessingConfig.model_fields
        }
        preprocessing.pop("window")  # the model card's window takes precedence over the recipe's
        fallback_recipe = {
            "model": {"name": model_card.architecture.name, **options},
            "preprocessing": preprocessing,
        }
        has_recipe = directory.has_file(RunFile.RECIPE)
        self.recipe = read_recipe(directory / RunFile.RECIPE if has_recipe else fallback_recipe)
        history = directory.read_rows(RunFile.HISTORY)[: self.metrics.get("best_epoch")]
        stages = {stage.name: stage for stage, _ in self.recipe.allocate_epochs()}
        self.stage = stages.get(history[-1]["stage"] if history else "", [*stages.values()][-1])

    def load_model(self) -> nn.Module:
        """Load a new model instance with the run's weights, frozen as in the stage that produced them."""
        model = load_run_model(self.directory, self.model_card)
        for stage in self.recipe.stages:
            if stage.freeze is not None and isinstance(model, Classifier):
                model.freeze(stage.freeze)
            if stage is self.stage:
                break
        return model

    def load_dataset(
        self, new_location: Any, fallback_data: ImageDataset | None = None
    ) -> tuple[ImageDataset, ImageSearchResult]:
        search_result = find_run_images(self.directory, new_location, fallback_data=fallback_data)
        dataset = search_result.data
        missing_paths = [image.path for image in search_result.missing_images]
        if dataset is None or len(missing_paths) > len(dataset):
            hint = "Pass their new directory with --old-data (old_data in Python)."
            if IN_MEMORY_PATH_PATTERN.fullmatch(missing_paths[0]):
                hint = "They were in-memory arrays: pass them again as `old_data`."
            raise DataError(
                f"Cannot find {len(missing_paths):,} of the {len(search_result.image_index.images):,} images "
                f"of {self.directory}, such as {missing_paths[0]}. {hint}{search_result.recovery_hint}"
            )
        # With `val` and `test` fractions of 0, no image changes its split.
        dataset.settings = decode_record(
            SplitSettings, self.recipe.split.replace_fields(val=0.0, test=0.0).model_dump()
        )
        if missing_paths:
            count_text = format_count(len(missing_paths), "missing image")
            dataset.warnings.append(f"skipped {count_text} of the parent run: {missing_paths[0]}")
        return dataset, search_result

    def collect_correction_hashes(
        self, search_result: ImageSearchResult, extra_hashes: Iterable[str] = ()
    ) -> list[str]:
        """Return hashes to oversample: `extra_hashes`, and the parent's corrections to avoid forgetting."""
        if self.replay_recipe and self.replay_recipe.start:
            return self.replay_recipe.start.corrections
        assert search_result.data is not None
        correction_hashes = set(self.recipe.start.corrections if self.recipe.start else ())
        corrected_paths = read_corrected_paths(self.directory)
        pairs = zip(search_result.images, search_result.data.store.content_hashes, strict=True)
        current_hashes = {
            digest
            for image, digest in pairs
            if image.content_hash in correction_hashes or image.path in corrected_paths
        }
        return sorted({*current_hashes, *extra_hashes})

    def get_data_source(self, new_location: Any) -> NestedDict:
        """Return the location of the parent's dataset, for the child run's `metrics.json`."""
        data_metrics = self.metrics.get("data", {})
        source = {key: value for key, value in data_metrics.items() if key in ("source", "root")}
        if isinstance(new_location, str | os.PathLike):
            is_registered = "source" not in source or source["source"] in names("dataset")
            source["root" if is_registered else "source"] = os.path.abspath(Path(new_location).expanduser())
        return source
