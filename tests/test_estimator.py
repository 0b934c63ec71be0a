"""The scikit-learn estimator, on a tiny frozen backbone."""

import pickle

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import visionkit
from visionkit import ImageClassifier
from visionkit.datasets.cache.feature_computation import FeatureComputation
from visionkit.errors import DataError, ImageError, TrainingError, VisionkitWarning
from visionkit.utils.csv_files import read_csv

SETTINGS = {"crossfit": True, "model.pretrained": False, "split.duplicates": "exact"}


def create_estimator():
    return ImageClassifier(model="timm/test_resnet", image_size=32, settings=SETTINGS)


@pytest.fixture(scope="module")
def paths(photos):
    return sorted(photos.glob("*/*.png"))


@pytest.fixture(scope="module")
def labels(paths):
    """Integer labels whose text and numeric orders differ."""
    return np.array([{"red": 10, "green": 2, "blue": -1}[path.parent.name] for path in paths])


@pytest.fixture(scope="module")
def fitted_estimator(paths, labels):
    return create_estimator().fit(paths, labels, groups=np.arange(len(paths)) // 2)


# scikit-learn's other checks generate tabular data, and it skips them for `two_d_array=False`.
@pytest.mark.parametrize(
    "check_name",
    [
        "check_estimator_cloneable",
        "check_estimator_tags_renamed",
        "check_valid_tag_types",
        "check_estimator_repr",
        "check_no_attributes_set_in_init",
        "check_estimators_unfitted",
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_mixin_order",
        "check_parameters_default_constructible",
        "check_get_params_invariance",
        "check_set_params",
        "check_requires_y_none",
    ],
)
def test_estimator_check_passes(check_name):
    assert getattr(estimator_checks, check_name)("ImageClassifier", ImageClassifier()) is None


def test_predictions_use_original_labels_for_every_input_type(fitted_estimator, paths, labels):
    assert fitted_estimator.classes_.tolist() == [-1, 2, 10]
    assert fitted_estimator.score(paths, labels) > 0.9
    expected = fitted_estimator.predict_proba(paths)[::6]  # from the cache, unlike the smaller batches below
    np.testing.assert_array_equal(
        fitted_estimator.predict(paths[::6]), fitted_estimator.classes_[expected.argmax(axis=1)]
    )
    images = [Image.open(path).convert("RGB") for path in paths[::6]]
    for inputs in (images, np.stack(images), pd.Series(paths)[::6], np.array(paths, str)[::6, None]):
        np.testing.assert_allclose(fitted_estimator.predict_proba(inputs), expected, atol=1e-4)


def test_ordinal_model_predicts_in_the_order_of_classes(paths, labels):
    estimator = create_estimator().set_params(settings=SETTINGS | {"data.order": "2,10,-1"})
    estimator.fit(paths, labels)
    assert estimator.predictor_.classes == ["2", "10", "-1"]
    assert estimator.score(paths, labels) > 0.9
    assert np.mean(estimator.classes_[estimator.predict_proba(paths).argmax(axis=1)] == labels) > 0.9


def test_pickled_and_saved_models_equal_estimator(fitted_estimator, paths, tmp_path):
    expected = fitted_estimator.predict_proba(paths[:3])
    restored_estimator = pickle.loads(pickle.dumps(fitted_estimator))
    np.testing.assert_array_equal(restored_estimator.predict_proba(paths[:3]), expected)
    run = restored_estimator.save(tmp_path / "run")
    predictor = visionkit.load(run)
    probabilities = [[*prediction.probabilities.values()] for prediction in predictor.predict(paths[:3])]
    np.testing.assert_allclose(probabilities, expected, atol=1e-6)
    np.testing.assert_allclose(predictor.embed(paths[:3]), fitted_estimator.transform(paths[:3]), atol=1e-6)
    rows = read_csv(run.folder / "split.csv")
    assert [row["split"] for row in rows] == ["train"] * len(paths)
    assert len({row["group"] for row in rows}) == len(paths) // 2
    with pytest.raises(TrainingError, match="already contains a run"):
        fitted_estimator.save(run)
    with pytest.raises(NotFittedError):
        clone(fitted_estimator).save(tmp_path / "unfitted")


def test_grid_search_is_quiet_and_computes_features_once(make_photos, tmp_path, monkeypatch, capfd):
    paths = sorted(make_photos(tmp_path / "photos", count_per_class=32, seed=31).glob("*/*.png"))
    computed_rows = []
    compute_rows = FeatureComputation.compute_rows
    monkeypatch.setattr("visionkit.datasets.cache.feature_computation._MAX_CPU_BATCH_SIZE", 8)
    monkeypatch.setattr(
        FeatureComputation,
        "compute_rows",
        lambda computation, rows: computed_rows.extend(rows) or compute_rows(computation, rows),
    )
    monkeypatch.chdir(tmp_path)
    search = GridSearchCV(create_estimator(), {"image_size": np.array([32])}, cv=2, error_score="raise")
    search.fit(paths, [path.parent.name for path in paths])
    assert search.best_score_ > 0.9
    assert len(computed_rows) == len(paths)
    assert capfd.readouterr() == ("", "")
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]


def test_pipeline_combines_embeddings_with_other_columns(paths, labels):
    table = pd.DataFrame({"path": paths, "age": np.zeros(len(paths))})
    columns = ColumnTransformer([("image", create_estimator(), ["path"])], remainder="passthrough")
    pipeline = make_pipeline(columns, KNeighborsClassifier(1)).set_output(transform="pandas")
    assert pipeline.fit(table, labels).score(table, labels) > 0.9
    assert pipeline[-1].feature_names_in_[[0, -1]].tolist() == ["image__imageclassifier0", "remainder__age"]


def test_multilabel_matrix_is_predicted_as_matrix(paths, labels, tmp_path):
    targets = pd.DataFrame({"red": labels == 10, "not blue": labels != -1}).astype(int)
    estimator = create_estimator().fit(paths, targets)
    assert estimator.predict_proba(paths[:3]).shape == (3, 2)
    assert estimator.score(paths, targets) > 0.9
    assert estimator.predictor_.classes == ["red", "not blue"]


def test_unreadable_image_warns_in_fit_and_raises_in_predict(paths, labels, tmp_path):
    (tmp_path / "empty.png").touch()
    inputs = [*paths, tmp_path / "empty.png"]
    with pytest.warns(VisionkitWarning, match=r"Excluded 1 of 61 images .*empty\.png"):
        estimator = create_estimator().fit(inputs, [*labels, 2])
    for batch in (inputs, inputs[-2:], [tmp_path]):
        with pytest.raises(ImageError, match=tmp_path.name):
            estimator.predict(batch)


@pytest.mark.parametrize(
    ("images", "targets", "message"),
    [
        ("photos", [0, 1], "got one str"),
        (np.zeros((2, 64)), [0, 1], r"got shape \(2, 64\)"),
        (np.zeros((2, 8, 8)), [1, 1], "got 1 class"),
        (np.zeros((2, 8, 8)), [0, 1, 0], "one entry per image"),
    ],
)
def test_invalid_input_is_rejected(images, targets, message):
    with pytest.raises(DataError, match=message):
        ImageClassifier().fit(images, targets)
