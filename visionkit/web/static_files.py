"""Routes for the HTML, CSS and JavaScript files of a page."""

from collections.abc import Callable
from pathlib import Path

from fastapi import FastAPI, Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def add_static_routes(app: FastAPI, directory: Path) -> None:
    """Serve each file in `directory` at `/NAME`, and `index.html` at `/`."""
    for path in directory.iterdir():
        if path.suffix in _MEDIA_TYPES:
            app.get(f"/{path.name.removesuffix('index.html')}", include_in_schema=False)(_make_handler(path))


def _make_handler(path: Path) -> Callable[[], Response]:
    content = path.read_bytes()
    return lambda: Response(content, media_type=_MEDIA_TYPES[path.suffix])
