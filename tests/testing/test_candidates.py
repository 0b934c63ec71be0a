"""Test the conformance check of candidates, and the errors that the search reports for invalid ones."""

from dataclasses import replace

import numpy as np
import pytest
from torch import nn

import visionkit
from visionkit.errors import OptionError, PluginError
from visionkit.registry import get_registry
from visionkit.search import FitResult, FoldAssignment, SearchCandidate, extract_features, set_output_layer
from visionkit.testing import ContractError, check_candidate


@pytest.fixture(autouse=True)
def _register_pixel_model(monkeypatch):
    def create_pixel_model(num_classes, in_channels=3, image_size=4):
        return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * in_channels, num_classes))

    for kind in ("model", "candidate"):
        monkeypatch.setattr(get_registry(kind), "_user_factories", {})
    visionkit.register("model", "pixels")(create_pixel_model)


class RidgeCandidate(SearchCandidate):
    """A valid candidate. `modify_result(job, fit_result)` introduces a defect."""

    def __init__(self, modify_result=lambda job, fit_result: fit_result, *, leaks_labels=False):
        super().__init__("pixels")
        self.modify_result = modify_result
        self.leaks_labels = leaks_labels

    def fit(self, job):
        features = extract_features(job)
        assignment = FoldAssignment.from_job(job)
        targets = np.eye(assignment.num_classes)[assignment.labels]

        def fit_weight(mask):
            gram_matrix = features[mask].T @ features[mask] + np.eye(features.shape[1])
            return np.linalg.solve(gram_matrix, features[mask].T @ targets[mask])

        logits = np.zeros_like(targets)
        for fold in np.unique(assignment.folds):
            fold_mask = assignment.folds == fold
            logits[fold_mask] = features[fold_mask] @ fit_weight(~fold_mask | self.leaks_labels)
        set_output_layer(job, fit_weight(slice(None)).T, np.zeros(assignment.num_classes))
        return self.modify_result(job, FitResult(out_of_fold=assignment.select_holdout(logits)))


def modify_field(name, modify_value):
    def modify_result(job, fit_result):
        value = modify_value(job, getattr(fit_result.out_of_fold, name))
        return replace(fit_result, out_of_fold=fit_result.out_of_fold._replace(**{name: value}))

    return RidgeCandidate(modify_result)


def modify_model(modify):
    def modify_result(job, fit_result):
        modify(job.model)
        return fit_result

    return RidgeCandidate(modify_result)


def add_test_label_mean(job, logits):
    return logits + job.data.labels[job.data.splits["test"]].mean()


@pytest.mark.parametrize("candidate", ["mobilenet_probe", RidgeCandidate])
def test_valid_candidate_satisfies_contract(candidate):
    check_candidate(candidate)


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        (lambda: "pixels", "be a visionkit.search.SearchCandidate"),
        (SearchCandidate("pixels", {"depth": 2}), "valid recipe.*depth"),
        (RidgeCandidate(lambda job, fit_result: FitResult()), "must be an OutOfFoldLogits; got NoneType"),
        (modify_field("logits", lambda job, logits: logits[:, 1:]), r"shape \(56, 4\); got .* \(56, 3\)"),
        (modify_field("logits", lambda job, logits: logits * np.nan), "must be finite"),
        (modify_field("indices", lambda job, indices: indices + 3), "3 of 56 are not"),
        (modify_field("logits", lambda job, logits: -logits), "learn to classify"),
        (modify_field("logits", lambda job, logits: 10 * logits), "scale of the model's logits is 0.1"),
        (modify_model(lambda model: nn.init.zeros_(model[-1].weight)), "in place.*only 25%"),
        (modify_model(lambda model: model.append(nn.Tanh())), "can be rebuilt"),
        (RidgeCandidate(leaks_labels=True), "accuracy on random labels"),
        (modify_field("logits", lambda job, logits: logits + np.random.default_rng().random()), "determin"),
        (modify_field("logits", add_test_label_mean), "not use the test split"),
    ],
)
def test_check_rejects_invalid_candidate(candidate, message):
    with pytest.raises(ContractError, match=message):
        check_candidate(candidate, image_size=4)


class TextRecipeCandidate(SearchCandidate):
    def create_recipe(self, builder, trials):
        return "auto"


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        (RidgeCandidate(lambda job, fit_result: None), "'invalid'.*must return a FitResult; got NoneType"),
        (modify_field("folds", lambda job, folds: [*folds]), "'invalid'.*folds` must be a NumPy array"),
        (TextRecipeCandidate("pixels"), "'invalid'.*Recipe or None.*got str"),
    ],
)
def test_train_names_invalid_candidate(candidate, message, photos, tmp_path):
    visionkit.register("candidate", "invalid")(lambda: candidate)
    with pytest.raises(PluginError, match=message):
        visionkit.train(photos, tmp_path / "run", candidates="invalid", image_size=4)


def test_train_rejects_candidate_key_before_search(photos, tmp_path):
    with pytest.raises(OptionError, match="--candidates mobilenet_probe"):
        visionkit.train(photos, tmp_path / "run", settings={"candidate": "mobilenet_probe"})
