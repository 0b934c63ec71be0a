"""HTTP routes of the review page. They are not a public API."""

from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Body, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from visionkit.annotation.editor import AnnotationEdit, EditTransaction, StaleEditError
from visionkit.annotation.rows import STATUS_CLEARED, Annotation
from visionkit.annotation.session import ReviewSession, UnknownImageError
from visionkit.errors import DataError, ImageError, VisionkitError
from visionkit.web.limits import Limits
from visionkit.web.middleware import AsciiJsonResponse, RequestFilterMiddleware, create_error_response
from visionkit.web.static_files import add_static_routes

_MAX_ITEM_COUNT = 200
_MAX_IMAGE_SIZE = 4096
# An `Annotation` in JSON: (labels, status). The client only sends `status` values received from the server.
AnnotationPayload = tuple[tuple[str, ...] | None, Annotated[str, Field(pattern=r"^[^\x00]*$")]]


class EditRequest(BaseModel):
    id: str
    before: AnnotationPayload
    action: tuple[str, ...] | Literal["exclude", "restore", "clear", "keep_conflict"]  # labels or a command
    visible_classes: list[str] | None = None

    def to_edit(self) -> AnnotationEdit:
        old_annotation = Annotation(*self.before)
        match self.action:
            case "exclude":
                new_annotation = old_annotation.to_excluded()
            case "restore":
                new_annotation = old_annotation.to_included()
            case "clear":
                new_annotation = Annotation(None, STATUS_CLEARED)
            case "keep_conflict":
                new_annotation = old_annotation.keep_conflict()
            case labels:
                new_annotation = old_annotation.assign_labels(labels)
                return AnnotationEdit(self.id, old_annotation, new_annotation, self.visible_classes)
        return AnnotationEdit(self.id, old_annotation, new_annotation)


class EditPayload(BaseModel):
    id: str
    before: AnnotationPayload
    after: AnnotationPayload


class UndoRequest(BaseModel):
    edits: list[EditPayload]
    classes_before: list[str]
    classes_after: list[str]
    is_multilabel: bool

    def to_transaction(self) -> EditTransaction:
        edits = [
            AnnotationEdit(edit.id, Annotation(*edit.before), Annotation(*edit.after)) for edit in self.edits
        ]
        return EditTransaction(edits, self.classes_before, self.classes_after, self.is_multilabel)


class QueuePageRequest(BaseModel):
    queue: str
    query: str = ""
    skipped_ids: list[str] = []
    count: int = Field(24, ge=1, le=_MAX_ITEM_COUNT)


def build_review_api(session: ReviewSession) -> FastAPI:
    editor = session.editor
    app = FastAPI(openapi_url=None)
    app.add_middleware(RequestFilterMiddleware, limits=Limits(), allowed_hosts=())
    for error_type in (VisionkitError, OSError, HTTPException, RequestValidationError):
        app.exception_handler(error_type)(_handle_error)
    add_static_routes(app, Path(__file__).with_name("page"))

    @app.get("/summary")
    def get_summary() -> AsciiJsonResponse:
        return AsciiJsonResponse(session.get_summary())

    @app.post("/queue")
    def get_queue_page(body: QueuePageRequest) -> AsciiJsonResponse:
        return AsciiJsonResponse(session.get_queue_page(body.queue, body.query, body.skipped_ids, body.count))

    @app.get("/images/{row_id}")
    def get_thumbnail(
        row_id: str, size: Annotated[int, Query(ge=16, le=_MAX_IMAGE_SIZE)] = 320
    ) -> AsciiJsonResponse:
        return AsciiJsonResponse(session.get_thumbnail_url(row_id, size))

    @app.get("/images/{row_id}/neighbors")
    def list_neighbors(row_id: str) -> AsciiJsonResponse:
        return AsciiJsonResponse(session.list_neighbors(row_id))

    @app.post("/labels")
    def apply_edits(edits: list[EditRequest]) -> AsciiJsonResponse:
        return _create_transaction_response(editor.apply_edits([edit.to_edit() for edit in edits]))

    @app.post("/undo")
    def undo_transaction(body: UndoRequest) -> AsciiJsonResponse:
        return _create_transaction_response(editor.undo_transaction(body.to_transaction()))

    @app.post("/classes")
    def add_class(name: Annotated[str, Body(embed=True)]) -> AsciiJsonResponse:
        return AsciiJsonResponse(_serialize_edits(editor.add_class(name)))

    @app.post("/rename")
    def rename_class(old_name: Annotated[str, Body()], new_name: Annotated[str, Body()]) -> AsciiJsonResponse:
        return _create_transaction_response(editor.rename_class(old_name, new_name))

    @app.post("/multilabel")
    def set_multilabel(is_multilabel: Annotated[bool, Body(embed=True)]) -> AsciiJsonResponse:
        editor.set_multilabel(is_multilabel)
        return AsciiJsonResponse(is_multilabel)

    return app


def _serialize_edits(edits: list[AnnotationEdit]) -> list[dict[str, Any]]:
    return [{"id": edit.id, "before": edit.before, "after": edit.after} for edit in edits]


def _create_transaction_response(transaction: EditTransaction) -> AsciiJsonResponse:
    return AsciiJsonResponse(vars(transaction) | {"edits": _serialize_edits(transaction.edits)})


async def _handle_error(request: Request, error: Any) -> AsciiJsonResponse:
    """Convert `error` to a response. A status >= 500 is transient, so the page retries the request."""
    if isinstance(error, HTTPException):
        return create_error_response(error)
    if isinstance(error, RequestValidationError):
        return AsciiJsonResponse({"error": "The request does not match the review API's schema."}, 422)
    if isinstance(error, StaleEditError):
        annotations = {row.id: row.annotation for row in error.rows}
        return AsciiJsonResponse({"error": str(error), "current_annotations": annotations}, 409)
    if isinstance(error, OSError):
        hint = "If it is open in a spreadsheet program, close it."
        return AsciiJsonResponse({"error": f"Cannot access {error.filename}: {error.strerror}. {hint}"}, 507)
    if isinstance(error, ImageError):
        return AsciiJsonResponse({"error": error.reason}, 404)
    if isinstance(error, UnknownImageError):
        return AsciiJsonResponse({"error": str(error)}, 404)
    return AsciiJsonResponse({"error": str(error)}, 503 if isinstance(error, DataError) else 422)
