import numpy as np
import pytest

from visionkit.cases.columns import CASE_COLUMN, CaseColumns, ColumnEffect
from visionkit.datasets import ImageDataset
from visionkit.model_card import ModelCard
from visionkit.pipeline.case_fitting import fit_case_model

CASE_COUNT = 100


def fit_cases(task, case_labels, logits, held_out_count=None, **features):
    """Fit to the (CASE_COUNT * case_size, num_classes) `logits`. Feature columns of floats are numeric."""
    case_ids = np.arange(CASE_COUNT).repeat(len(logits) // CASE_COUNT)
    dataset = ImageDataset(np.zeros((len(logits), 1, 1), np.uint8), case_labels[case_ids], task=task)
    dataset.should_infer_groups = False
    dataset.readable = np.ones(len(logits), bool)
    dataset.existing_groups = case_ids
    dataset.splits = {"train": np.arange(len(logits)), "val": np.arange(0)}
    dataset.columns = [
        {CASE_COLUMN: str(case)}
        | {name: str(values[case]).replace("nan", "") for name, values in features.items()}
        for case in case_ids
    ]
    numeric_names = [name for name, values in features.items() if values.dtype == float]
    dataset.case_columns = CaseColumns([], None, [*features], numeric_names)
    dataset = dataset.fit_label_scale()
    model_card = ModelCard(dataset.classes, None, task=dataset.task)
    fit = fit_case_model(
        model_card, dataset, dataset.splits["train"][:held_out_count], logits[:held_out_count], seed=0
    )
    return fit, fit.model.combine_images(dataset.task, logits, dataset.columns)


def test_learned_pooling_finds_single_defective_image_and_ignores_noise_columns():
    rng = np.random.default_rng(1)
    labels = np.arange(CASE_COUNT) % 2
    defect_indices = 6 * np.flatnonzero(labels) + rng.integers(0, 6, CASE_COUNT // 2)
    logits = np.column_stack([np.zeros(6 * CASE_COUNT), rng.normal(-2, 1, 6 * CASE_COUNT)])
    logits[defect_indices, 1] += 6
    noise = {"number": rng.random(CASE_COUNT), "text": rng.choice([*"abcdefgh"], CASE_COUNT)}
    fit, outputs = fit_cases("single", labels, logits, **noise)
    mean_score, pooled_score, *_ = fit.input_scores
    assert pooled_score.selected
    assert pooled_score.score > mean_score.score + 0.05
    assert (outputs.select_images()[labels == 1] == defect_indices).mean() > 0.95
    assert not fit.model.effects
    assert not fit.warnings


@pytest.mark.parametrize("task", ["single", "multi", "ordinal", "regression"])
def test_revealing_column_is_used_and_reported(task):
    rng = np.random.default_rng(0)
    grades = np.arange(CASE_COUNT) % 3
    labels = (
        np.column_stack([grades == 0, grades > 0, grades == 2]).astype(int) if task == "multi" else grades
    )
    logits = rng.normal(0, 0.1, (CASE_COUNT, 1 if task == "regression" else 3))
    readings = np.where(grades == 0, np.nan, grades)  # only the missing value identifies grade 0
    fit, outputs = fit_cases(task, labels, logits, reading=readings, noise=rng.random(CASE_COUNT))
    assert [entry.inputs for entry in fit.input_scores if entry.selected] == ["images and columns"]
    assert fit.input_scores[-1].score == pytest.approx(0 if task == "regression" else 1, abs=0.05)
    [warning] = fit.warnings
    assert "“reading” gives the label away" in warning
    assert np.corrcoef(outputs.logits.ravel(), fit.held_out.logits.ravel())[0, 1] > 0.99


@pytest.mark.parametrize("held_out_count", [0, 4])
def test_columns_get_default_weight_with_few_held_out_cases(held_out_count):
    labels = np.arange(CASE_COUNT) % 2
    fit, outputs = fit_cases("single", labels, np.zeros((CASE_COUNT, 2)), held_out_count, dose=labels * 1.0)
    assert (outputs.logits.argmax(axis=1) == labels).all()
    assert f"got {held_out_count}. The model has default weights" in fit.warnings[-1]


def test_missing_number_is_encoded_as_training_median():
    effect = ColumnEffect.fit_encoding(["0"] * 19 + ["1"], is_numeric=True)
    assert effect.encode_cells(["", "0", "1"]).tolist() == [[0, 1], [0, 0], [1, 0]]
