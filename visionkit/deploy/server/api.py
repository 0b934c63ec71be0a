"""The HTTP routes of the inference server."""

import asyncio
import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Form, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import UploadFile as FormFile
from starlette.exceptions import HTTPException

from visionkit import __version__
from visionkit.deploy.batch_inference import get_worker_count
from visionkit.deploy.case_predictor import CasePredictor
from visionkit.deploy.server import cases
from visionkit.deploy.server.batching import RequestBatcher
from visionkit.deploy.server.monitoring import Monitor, add_monitoring_routes
from visionkit.deploy.server.schemas import (
    ErrorResponse,
    ExplanationResponse,
    ModelResponse,
    get_task_schemas,
)
from visionkit.deploy.server.service import PredictionService, TooManyPixelsError
from visionkit.errors import DataError, ImageError, OptionError
from visionkit.web.middleware import (
    AsciiJsonResponse,
    RequestFilterMiddleware,
    create_error_response,
    create_size_limit_error,
)
from visionkit.web.static_files import add_static_routes

_FIELD_DESCRIPTIONS = {
    "label": "the class",
    "labels": "the labels (empty for none)",
    "shown": "the displayed labels",
}


class _UploadError(Exception):
    """An upload was rejected. The argument is the response."""


def build_api(service: PredictionService, allowed_hosts: Sequence[str]) -> FastAPI:
    # FastAPI's documentation pages are disabled because they load scripts from a CDN.
    app = FastAPI(title="visionkit", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(RequestFilterMiddleware, limits=service.limits, allowed_hosts=allowed_hosts)
    app.exception_handler(_UploadError)(_handle_upload_error)
    app.exception_handler(HTTPException)(_handle_http_error)
    app.exception_handler(RequestValidationError)(_handle_validation_error)
    predictor = service.predictor
    if predictor.card.case_model:  # its `index.html` takes precedence
        add_static_routes(app, Path(__file__).with_name("case_page"))
    add_static_routes(app, Path(__file__).with_name("page"))
    schemas = get_task_schemas(predictor.card.task)
    serial_executor = ThreadPoolExecutor(1)
    decoding_executor = ThreadPoolExecutor(get_worker_count())
    inference_executor = (
        ThreadPoolExecutor(get_worker_count()) if predictor.is_thread_safe else serial_executor
    )
    monitor = Monitor(predictor)
    add_monitoring_routes(app, monitor)
    batcher = RequestBatcher(monitor.predict_uploads, inference_executor, predictor.backend.batch_size)
    error_descriptions = {
        403: "Cross-origin request, unknown host name, or feedback is disabled.",
        413: f"Exceeds {service.limits.megabytes:g} MB or {service.limits.megapixels:g} megapixels.",
        422: "The image is unreadable, or a field is missing or invalid.",
        429: "Too many uploads are queued.",
    }
    error_responses: Any = {
        code: {"model": ErrorResponse, "description": text} for code, text in error_descriptions.items()
    }

    async def submit_upload(
        executor: Executor, handler: Callable[..., Any], file: FormFile, *args: Any
    ) -> Any:
        if (file.size or 0) > service.limits.megabytes * 1e6:
            raise create_size_limit_error(service.limits)
        result = await asyncio.wrap_future(executor.submit(_handle_upload, handler, file, *args))
        if isinstance(result, AsciiJsonResponse):
            raise _UploadError(result)
        return result

    async def predict(file: UploadFile) -> AsciiJsonResponse:
        """Classify an image. The response is the object that `visionkit predict --json` prints."""
        with monitor.duration.time(), monitor.errors.count_exceptions():
            upload = await submit_upload(decoding_executor, service.decode_upload, file)
            prediction = await batcher.process_input(upload)
        return AsciiJsonResponse(dataclasses.replace(prediction, path=file.filename or "").to_dict())

    async def predict_case(request: Request) -> AsciiJsonResponse:
        """Predict one case from its images, in the repeated field `file`, and a field for each feature."""
        assert isinstance(predictor, CasePredictor)
        with monitor.duration.time(), monitor.errors.count_exceptions():
            async with request.form() as form:
                files, cells = cases.parse_case_form(form, predictor.case_model.columns)
                uploads = [
                    await submit_upload(decoding_executor, service.decode_upload, file) for file in files
                ]
            file_names = [file.filename or "" for file in files]
            images = [upload.image for upload in uploads]
            prediction = await asyncio.wrap_future(
                inference_executor.submit(cases.predict_uploaded_case, predictor, cells, file_names, images)
            )
        monitor.count_prediction(prediction)
        return AsciiJsonResponse(prediction.to_dict())

    # Each route's name determines its public OpenAPI operation id.
    add_predict_route = functools.partial(app.post, "/predict", name="predict", responses=error_responses)
    if case_model := predictor.card.case_model:
        add_predict_route(
            response_model=cases.create_case_response(schemas.prediction_response),
            openapi_extra=cases.describe_case_form(case_model.columns),
        )(predict_case)
    else:
        add_predict_route(response_model=schemas.prediction_response)(predict)

    @app.post("/explain", response_model=ExplanationResponse, responses=error_responses)
    async def explain(file: UploadFile, label: Annotated[str | None, Form()] = None) -> AsciiJsonResponse:
        """Return the Grad-CAM heatmap for `label`, which defaults to the predicted class."""
        return AsciiJsonResponse(await submit_upload(serial_executor, service.explain_image, file, label))

    @app.post(
        "/feedback", name="feedback", response_model=schemas.feedback_response, responses=error_responses
    )
    async def save_feedback(
        file: UploadFile, correction: Annotated[Any, Depends(schemas.feedback_parser)]
    ) -> AsciiJsonResponse:
        """Store an image with its correct labels, which may be new to the model."""
        if service.feedback_store is None:
            raise HTTPException(403, "feedback is disabled: start the server with --feedback DIRECTORY")
        try:
            return AsciiJsonResponse(
                await submit_upload(serial_executor, service.save_correction, file, correction)
            )
        except (OSError, DataError) as error:
            reason = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
            raise HTTPException(507, f"the feedback cannot be saved: {reason}") from error

    @app.get("/model", name="model", response_model=ModelResponse)
    def describe_model() -> AsciiJsonResponse:
        """Return the model's classes and decision rules, and the server's upload limits."""
        return AsciiJsonResponse(service.describe_model())

    @app.get("/health", name="health")
    async def check_health() -> dict[str, str]:
        """Report that the model is loaded. It responds even while inference is running."""
        return {"status": "ok"}

    return app


def _handle_upload(handler: Callable[..., Any], file: FormFile, *args: Any) -> Any:
    """Return the result of `handler` or an error response: a propagated traceback would retain the upload."""
    file_name = file.filename or ""
    try:
        return handler(file.file.read(), file_name, *args)
    except ImageError as error:
        status_code = 413 if isinstance(error, TooManyPixelsError) else 422
        return AsciiJsonResponse({"path": file_name, "error": error.reason}, status_code)
    except OptionError as error:
        return AsciiJsonResponse({"error": str(error)}, 422)


async def _handle_upload_error(request: Request, error: _UploadError) -> AsciiJsonResponse:
    return error.args[0]


async def _handle_http_error(request: Request, error: HTTPException) -> AsciiJsonResponse:
    return create_error_response(error)


async def _handle_validation_error(request: Request, error: RequestValidationError) -> AsciiJsonResponse:
    field = error.errors()[0]["loc"][:2][-1]
    field_description = _FIELD_DESCRIPTIONS.get(field, "the image file")
    message = f"send multipart/form-data, with {field_description} in the field {field!r}"
    return AsciiJsonResponse({"error": message}, 422)
