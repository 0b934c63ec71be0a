import dataclasses

import pytest

import visionkit
from visionkit.deploy.predictor import Predictor


@pytest.fixture(scope="session")
def predictor(trained_run):
    return visionkit.load(trained_run)


@pytest.fixture(scope="session")
def multilabel_run(make_multilabel_table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("multilabel")
    return visionkit.train(
        make_multilabel_table(directory / "data"), directory / "run", epochs=8, batch_size=8
    )


@pytest.fixture(scope="session")
def multilabel_predictor(multilabel_run):
    return visionkit.load(multilabel_run)


@pytest.fixture(scope="session")
def override_model_card():
    """Return a function that creates a predictor with the same backend and replaced model card fields."""
    return lambda model, **fields: Predictor(dataclasses.replace(model.card, **fields), model.backend)
