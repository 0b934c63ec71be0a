"""Conformance checks for search candidates."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from visionkit.datasets import ImageDataset
from visionkit.model_card import ModelCard
from visionkit.models.serialization import copy_weights, get_architecture, rebuild_model
from visionkit.pipeline.crossfit.custom_fit import find_fit_error
from visionkit.pipeline.job import TrainingJob
from visionkit.pipeline.scorer import DatasetScorer
from visionkit.recipes import components
from visionkit.recipes.schema import PreprocessingConfig, Recipe
from visionkit.search.candidate import SearchCandidate
from visionkit.search.cost import CostModel
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.search.trial import Trial, create_trial
from visionkit.testing.contract import (
    ComponentUnderTest,
    assert_tensors_close,
    describe_value,
    require_condition,
    use_fixed_seed,
)

_CLASS_COLORS = np.array([[200, 0, 0], [0, 200, 0], [0, 0, 200], [200, 200, 200]], np.uint8)
_SPLIT_NAMES = np.repeat(["train", "val", "test"], [32, 24, 12])
# Chance is 0.25, and exceeds this on the 24 validation images with a probability below 0.001.
_MAX_CHANCE_ACCURACY = 0.6
_MAX_LOGIT_SCALE_RATIO = 3


@use_fixed_seed()
def check_candidate(candidate: Any, /, *, image_size: int = 32, **options: Any) -> None:
    """Check that a candidate's held-out logits are reproducible, free of leakage, and describe its model.

    It is fitted three times on 68 synthetic images, as the only candidate of a search, so it must not skip
    itself. Pretrained weights are downloaded, as in training.

    Args:
        candidate: A registered name, a factory or a `SearchCandidate`.
        image_size: The model's input size.
        **options: The factory's options.
    """
    subject = ComponentUnderTest("candidate", candidate, options)
    trial = _fit_candidate(subject, _create_dataset(), image_size)
    with subject.check_clause("learn to classify images by their color"):
        accuracy = _compute_accuracy(trial.logits, trial.labels)
        require_condition(accuracy > _MAX_CHANCE_ACCURACY, f"Its held-out accuracy is {accuracy:.0%}.")
    _check_model(subject, trial)
    with subject.check_clause("not train on an image whose held-out logits it returns"):
        random_trial = _fit_candidate(subject, _create_dataset(has_random_labels=True), image_size)
        accuracy = _compute_accuracy(random_trial.logits, random_trial.labels)
        message = f"Its held-out accuracy on random labels is {accuracy:.0%}, and chance is 25%."
        require_condition(accuracy <= _MAX_CHANCE_ACCURACY, message)
    if not _is_same_fit(trial, _fit_candidate(subject, _create_dataset(has_other_test=True), image_size)):
        with subject.check_clause("be deterministic"):
            is_repeatable = _is_same_fit(trial, _fit_candidate(subject, _create_dataset(), image_size))
            require_condition(is_repeatable, "Seed every random number generator from `job.recipe.seed`.")
        with subject.check_clause("not use the test split"):
            require_condition(False, "Other test images and labels changed its logits or weights.")


def _create_dataset(*, has_random_labels: bool = False, has_other_test: bool = False) -> ImageDataset:
    rng = np.random.default_rng(0)
    labels = np.arange(len(_SPLIT_NAMES)) % len(_CLASS_COLORS)
    images = rng.integers(0, 56, (len(labels), 16, 16, 3), np.uint8) + _CLASS_COLORS[labels, None, None]
    if has_random_labels:
        # Distinct images, which a model can memorize.
        images = rng.integers(0, 256, (len(labels), 4, 4, 3), np.uint8).repeat(4, axis=1).repeat(4, axis=2)
    if has_other_test:
        test_mask = _SPLIT_NAMES == "test"
        images[test_mask] = 255 - images[test_mask]
        labels[test_mask] = 0
    dataset = ImageDataset(images, labels, groups=np.arange(len(labels)), splits=_SPLIT_NAMES)
    return dataset.resplit(duplicates="exact")


def _fit_candidate(subject: ComponentUnderTest, dataset: ImageDataset, image_size: int) -> Trial:
    candidate = subject.create_typed_instance(SearchCandidate, "a visionkit.search.SearchCandidate")
    device = torch.device("cpu")
    user_recipe = Recipe(plan="auto", preprocessing=PreprocessingConfig(size=image_size))
    with subject.check_clause("return a valid recipe from `create_recipe`"):
        recipe = candidate.create_recipe(RecipeBuilder(user_recipe, dataset, CostModel(device)), [])
        require_condition(isinstance(recipe, Recipe), f"Got {describe_value(recipe)}.")
        has_default_fit = type(candidate).fit is SearchCandidate.fit
        require_condition(recipe.crossfit or has_default_fit, "An override of `fit` requires crossfit=true.")
        components.validate_recipe(recipe)
        model, preprocessing = components.build_model(recipe, dataset.num_classes)
    dataset = dataset.merge_train_and_val() if recipe.crossfit else dataset
    clause = "return held-out logits of training images from `fit`"
    with tempfile.TemporaryDirectory() as directory, subject.check_clause(clause):
        job = TrainingJob(recipe, dataset, model, preprocessing, device, checkpoint_directory=Path(directory))
        fit_result = candidate.fit(job)
        if recipe.crossfit and (error := find_fit_error(fit_result, job)):
            require_condition(False, error)
        trial = create_trial(candidate.title, dataclasses.replace(job, fit_result=fit_result), seconds=0)
        require_condition(len(trial.indices), "Got no held-out images.")
    return trial


def _check_model(subject: ComponentUnderTest, trial: Trial) -> None:
    job = trial.job
    with subject.check_clause("train `job.model` in place, so that it agrees with the held-out logits"):
        logits = _predict_test_split(job.model, job)
        test_indices = job.data.splits["test"]
        accuracy = _compute_accuracy(logits, job.data.labels[test_indices])
        message = f"The model's accuracy on new images is only {accuracy:.0%}."
        require_condition(accuracy > _MAX_CHANCE_ACCURACY, message)
        # The temperature is fitted on the held-out logits, and applied to those of the model.
        ratio = logits.std(axis=1).mean() / trial.logits.std(axis=1).mean()
        message = f"The scale of the model's logits is {ratio:.2g} times that of the held-out logits."
        require_condition(1 / _MAX_LOGIT_SCALE_RATIO <= ratio <= _MAX_LOGIT_SCALE_RATIO, message)
    with subject.check_clause("leave a model that can be rebuilt from its name, options and `state_dict`"):
        architecture = get_architecture(job.model)
        assert architecture is not None
        stored_options = json.loads(json.dumps(dict(architecture.options)))
        rebuilt_model = rebuild_model(dataclasses.replace(architecture, options=stored_options))
        rebuilt_model.load_state_dict(copy_weights(job.model))
        assert_tensors_close(torch.tensor(logits), torch.tensor(_predict_test_split(rebuilt_model, job)))


def _predict_test_split(model: nn.Module, job: TrainingJob) -> np.ndarray:
    """Return the (num_test, num_classes) logits of `model`."""
    model_card = ModelCard(job.data.classes, job.preprocessing, None, task=job.data.task)
    scorer = DatasetScorer.from_model(model.eval(), model_card, job.data, job.device)
    return scorer.compute_outputs(job.data.splits["test"]).logits


def _compute_accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean(logits.argmax(axis=1) == labels))


def _is_same_fit(first: Trial, second: Trial) -> bool:
    first_weights, second_weights = (trial.job.model.state_dict().values() for trial in (first, second))
    has_same_weights = all(map(torch.equal, first_weights, second_weights, strict=True))
    return has_same_weights and np.array_equal(first.logits, second.logits)
