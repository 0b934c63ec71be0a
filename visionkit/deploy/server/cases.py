"""Prediction of one case from an HTTP form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, create_model
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException

from visionkit.cases.columns import CaseColumns
from visionkit.datasets.tabular.case_rows import parse_features
from visionkit.datasets.tabular.table import TextTable
from visionkit.deploy.backend import run_inference
from visionkit.deploy.batch_inference import DecodedImage
from visionkit.deploy.case_predictor import CasePredictor
from visionkit.errors import DataError
from visionkit.prediction import Prediction

_MAX_IMAGE_COUNT = 100


def parse_case_form(form: FormData, columns: CaseColumns) -> tuple[list[UploadFile], dict[str, str]]:
    """Return the uploads in the repeated field `file`, and the cell of each feature column."""
    files = [value for value in form.getlist("file") if isinstance(value, UploadFile)]
    if not 1 <= len(files) <= _MAX_IMAGE_COUNT:
        raise HTTPException(422, f"send 1 to {_MAX_IMAGE_COUNT} images in the field 'file'; got {len(files)}")
    fields = {name: [value.strip()] for name, value in form.items() if isinstance(value, str)}
    table = TextTable("The form", fields, ["The form"])
    if missing_names := [name for name in columns.features if not table.find_columns([name])]:
        raise HTTPException(422, f"send the field {missing_names[0]!r}, which may be empty if unknown")
    try:
        table, _ = parse_features(table, columns)
    except DataError as error:
        raise HTTPException(422, str(error)) from error
    return files, {name: table.columns[name][0] for name in columns.features}


def predict_uploaded_case(
    predictor: CasePredictor, cells: dict[str, str], file_names: Sequence[str], images: Sequence[DecodedImage]
) -> Prediction:
    outputs = run_inference(predictor.backend, np.stack([pixels for pixels, _ in images]), keep_features=True)
    reasons = [reason for _, image_reasons in images for reason in image_reasons]
    return predictor.predict_case(cells, file_names, outputs, reasons)


def describe_case_form(columns: CaseColumns) -> dict[str, Any]:
    """Return the OpenAPI description of the request body that `parse_case_form` reads."""
    properties: dict[str, Any] = {"file": {"type": "array", "items": {"type": "string", "format": "binary"}}}
    properties |= {name: {"type": "string", "description": "Empty if unknown."} for name in columns.features}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


def create_case_response(prediction_response: type[BaseModel]) -> type[BaseModel]:
    """Return the schema of a task's prediction, with the fields of a case."""
    return create_model(
        "CasePrediction",
        __base__=prediction_response,
        path=(str, Field(description="The file name of the deciding image.")),
        deciding_images=(dict[str, str], Field(description="The deciding file name by predicted label.")),
    )
