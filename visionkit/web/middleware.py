"""Middleware that rejects cross-site requests and uploads over the limits before they are processed."""

import asyncio
import ipaddress
import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from visionkit.web.limits import Limits

# The allowance for multipart form headers and boundaries.
_FORM_OVERHEAD_BYTES = 4096
_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


class AsciiJsonResponse(JSONResponse):
    """ASCII-escaped JSON, as in `predict --json`, which can encode file names that are not valid Unicode."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


def create_size_limit_error(limits: Limits) -> HTTPException:
    return HTTPException(413, f"the upload is larger than the limit of {limits.megabytes:g} MB")


def create_error_response(error: HTTPException) -> AsciiJsonResponse:
    return AsciiJsonResponse({"error": error.detail}, error.status_code, error.headers)


class RequestFilterMiddleware:
    """ASGI middleware that validates the host, origin and size of requests, and adds security headers."""

    def __init__(self, app: ASGIApp, limits: Limits, allowed_hosts: Sequence[str]) -> None:
        self._app = app
        self._limits = limits
        self._allowed_hosts = {"localhost", *(name.lower() for name in allowed_hosts)}
        self._max_body_bytes = limits.megabytes * 1e6 + _FORM_OVERHEAD_BYTES
        self._active_upload_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        is_upload = scope["method"] == "POST"
        if error := self._check_request(Headers(scope=scope), is_upload):
            await create_error_response(error)(scope, receive, send_with_headers)
            return
        if is_upload:
            self._active_upload_count += 1
        try:
            await self._app(scope, self._limit_body(receive), send_with_headers)
        finally:
            if is_upload:
                self._active_upload_count -= 1

    def _check_request(self, headers: Headers, is_upload: bool) -> HTTPException | None:
        if not self._is_allowed_host(host := headers.get("host", "localhost")):
            return HTTPException(403, f"the host {host[:100]!r} is not allowed: add it with --allow-host")
        if not is_upload:
            return None
        if _is_cross_site(headers):
            return HTTPException(403, "cross-site POST requests are not allowed")
        if int(headers.get("content-length", 0)) > self._max_body_bytes:
            return create_size_limit_error(self._limits)
        if self._active_upload_count >= self._limits.uploads:
            return HTTPException(429, "too many concurrent uploads: retry later", {"retry-after": "1"})
        return None

    def _is_allowed_host(self, host: str) -> bool:
        """Accept allowed host names and any IP address, since DNS rebinding requires a host name."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name not in self._allowed_hosts:
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True

    def _limit_body(self, receive: Receive) -> Receive:
        """Wrap `receive` to enforce the timeout and size limit: a chunked upload has no Content-Length."""
        byte_count = 0

        async def receive_with_limits() -> Message:
            nonlocal byte_count
            try:
                async with asyncio.timeout(self._limits.idle_seconds):
                    message = await receive()
            except TimeoutError:
                reason = f"the upload timed out after `idle_seconds` = {self._limits.idle_seconds:g}"
                raise HTTPException(408, reason, {"connection": "close"}) from None
            byte_count += len(message.get("body", b""))
            if byte_count > self._max_body_bytes:
                raise create_size_limit_error(self._limits)
            return message

        return receive_with_limits


def _is_cross_site(headers: Headers) -> bool:
    """Check `Sec-Fetch-Site` and `Origin`, which scripts cannot set. Non-browser clients send neither."""
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
