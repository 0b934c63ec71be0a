"""Tests of the rules by which a run decides to try fine-tuning."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from visionkit import build
from visionkit.datasets import ImageDataset
from visionkit.recipes.loader import read_recipe
from visionkit.search import finetuning_candidates
from visionkit.search.cost import CostModel
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.search.trial import LossReduction

MODEL_NAMES = ("mobilenet_v3", "mobilenet_covariance", "mobilenet_shallow")
FINETUNING_NAMES = ("shallow_finetune", "dinov2_small_lora")


@pytest.fixture(scope="module")
def dataset():
    images = np.random.default_rng(0).integers(0, 256, (900, 8, 8), np.uint8)
    splits = np.repeat(["train", "val", "test"], [800, 60, 40])
    return ImageDataset(images, np.arange(900) % 2).resplit(splits, duplicates="exact")


@pytest.fixture
def list_attempts(dataset, monkeypatch):
    """Return a function that lists the candidates that run after trials with the given losses."""
    monkeypatch.setattr(
        finetuning_candidates,
        "compute_loss_reduction",
        lambda baseline, trial: LossReduction(baseline.loss - trial.loss, 0.01),
    )

    def list_names(losses, covariance_score=0.8, device="cpu", plan="auto"):
        builder = RecipeBuilder(read_recipe({"plan": plan}), dataset, CostModel(torch.device(device)))
        trials = [
            SimpleNamespace(
                job=SimpleNamespace(recipe=read_recipe({"model": {"name": name}})),
                indices=np.arange(860),
                estimate=SimpleNamespace(value=score),
                loss=loss,
            )
            for name, score, loss in zip(MODEL_NAMES, (0.7, covariance_score, 0.7), losses, strict=True)
        ]
        trials_by_name = {"shallow_probe": trials[:2]} | dict.fromkeys(FINETUNING_NAMES, trials)
        return [
            name
            for name, earlier_trials in trials_by_name.items()
            if build("candidate", name).create_recipe(builder.copy(), earlier_trials)
        ]

    return list_names


def test_quick_run_finetunes_after_clear_gain_of_shallow_probe(list_attempts):
    assert "shallow_finetune" in list_attempts([1.0, 0.8, 0.6])
    assert list_attempts([1.0, 0.8, 0.85]) == ["shallow_probe"]


def test_quick_run_finetunes_although_covariances_gain_little(list_attempts):
    assert "shallow_finetune" in list_attempts([1.0, 0.95, 0.6])


def test_quick_run_skips_shallow_probe_if_covariances_score_high(list_attempts):
    assert list_attempts([1.0, 0.8, 0.6], covariance_score=0.93) == []


def test_cuda_run_tries_lora_without_predicted_gain(list_attempts):
    assert list_attempts([1.0, 0.95, 0.95], device="cuda") == ["shallow_probe", "dinov2_small_lora"]


def test_best_plan_tries_every_candidate(list_attempts):
    assert list_attempts([1.0, 0.95, 0.95], plan="best") == ["shallow_probe", *FINETUNING_NAMES]
