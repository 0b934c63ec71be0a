import csv
import dataclasses

import numpy as np
import pytest
from fastapi.testclient import TestClient

from visionkit.cases.columns import CaseColumns, ColumnEffect
from visionkit.cases.model import CaseModel
from visionkit.deploy.backend import ModelOutputs
from visionkit.deploy.case_predictor import CasePredictor
from visionkit.deploy.server import create_app
from visionkit.errors import DataError, OptionError
from visionkit.images import Preprocessing
from visionkit.model_card import ModelCard
from visionkit.tasks import MultilabelTask
from visionkit.workflows.predict import predict_files


class BrightnessBackend:
    """A backend whose two logits are N - 5 for the image `N.png`."""

    batch_size = 3

    def __call__(self, batch):
        logits = batch.mean(axis=(1, 2, 3))[:, None].repeat(2, axis=1) / 20 - 5
        return ModelOutputs(logits, logits)


@pytest.fixture
def predictor():
    """A predictor of `any` by maximum pooling plus the age, and of `all` by minimum pooling."""
    effects = {
        "age": ColumnEffect([0, 100], [], [[10, 0], [0, 0]], median=50),
        "sex": ColumnEffect([], ["f", "m"], [[0, 0]] * 3),
    }
    columns = CaseColumns(["left", "right"], None, ["age", "sex"], ["age"])
    case_model = CaseModel(columns, [[1, 1], [1, 0], [0, 1]], [-5, 0], effects)
    model_card = ModelCard(["any", "all"], Preprocessing(8), task=MultilabelTask(), case_model=case_model)
    return CasePredictor(ModelCard.from_json(model_card.to_json(), "model.json"), BrightnessBackend())


def test_predict_combines_images_and_columns_of_each_row(predictor, write_table, tmp_path):
    (tmp_path / "corrupt.png").write_text("text")
    table = write_table(
        "Left,right,age,sex",
        "6.png,8.png,,F",
        "corrupt.png,8.png,50,f",
        "1.png,4.png,90,x",
        "lost.png,9.png,0,",
        ",,1,m",
    )
    both, corrupt, old, incomplete, empty = predictor.predict(table)
    assert both.deciding_images == dict.fromkeys(["any", "all"], str(tmp_path / "8.png"))
    assert both.probabilities == pytest.approx({"any": 1 / (1 + np.exp(-3)), "all": 1 / (1 + np.exp(-1))})
    assert (both.case, both.needs_review) == ("6.png|8.png", False)
    assert (old.labels, old.review_reasons) == (["any"], ["unfamiliar"])
    assert (incomplete.labels, incomplete.review_reasons) == (["all"], ["missing_image"])
    assert corrupt.error
    assert "the path is empty" in empty.error


def test_predictions_csv_has_row_for_each_case_and_is_replaceable(predictor, write_table, tmp_path):
    columns = CaseColumns([], "part", ["age", "sex"], ["age"])
    case_model = dataclasses.replace(predictor.case_model, columns=columns)
    predictor.card = dataclasses.replace(predictor.card, case_model=case_model)
    table = write_table("path,part,age,sex", "1.png,a,50,f", "2.png,b,50,f", "9.png,a,,")
    for _ in range(2):
        list(predict_files(predictor, [table], csv_path=tmp_path / "out.csv"))
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [(row["case"], row["labels"]) for row in rows] == [("a", "any"), ("b", "")]


def test_predict_rejects_invalid_input(predictor, write_table, tmp_path):
    with pytest.raises(DataError, match="no column 'sex'"):
        predictor.predict(write_table("left,right,age", "1.png,2.png,50"))
    with pytest.raises(DataError, match=r"line 2: .* column 'age'; got 'old'"):
        predictor.predict(write_table("left,right,age,sex", "1.png,2.png,old,f"))
    with pytest.raises(DataError, match="a table with the columns 'left', 'right', 'age' and 'sex'"):
        predictor.predict(tmp_path / "1.png")


def test_image_features_reject_case_model(predictor, tmp_path):
    for call in (
        lambda: predictor.module,
        lambda: predictor.detect_drift([]),
        lambda: create_app(predictor, feedback=tmp_path / "feedback"),
        lambda: next(predict_files(predictor, [], sort_path=tmp_path / "sorted")),
    ):
        with pytest.raises(OptionError, match="works on single images"):
            call()


def test_server_predicts_case_from_form(predictor, write_table, tmp_path):
    [expected] = predictor.predict(write_table("left,right,age,sex", "6.png,8.png,20,"))
    client = TestClient(create_app(predictor), base_url="http://localhost")
    files = [("file", (name, (tmp_path / name).read_bytes())) for name in ("6.png", "8.png")]
    prediction = client.post("/predict", files=files, data={"age": "20", "sex": ""}).json()
    assert prediction["probabilities"] == pytest.approx(expected.probabilities)
    assert prediction["deciding_images"] == {"any": "8.png", "all": "8.png"}
    for data, message in [({"age": "20"}, "'sex'"), ({"age": "old", "sex": "f"}, "'age'; got 'old'")]:
        response = client.post("/predict", files=files, data=data)
        assert response.status_code == 422
        assert message in response.json()["error"]
    assert "case.js" in client.get("/").text
    assert client.get("/drift").status_code == 409
    assert "CasePrediction" in client.get("/openapi.json").text
