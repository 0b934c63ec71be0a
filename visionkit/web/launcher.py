"""Socket binding and ASGI server startup. Importing this module requires no optional package."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import socket
import threading
from typing import TYPE_CHECKING, Self

from visionkit.errors import OptionError, VisionkitError, describe_missing_extra

if TYPE_CHECKING:
    import uvicorn
    from starlette.types import ASGIApp


def require_packages(feature: str, *packages: str) -> None:
    """Raise an error that names the `serve` extra unless all `packages` are installed."""
    if not all(importlib.util.find_spec(name.replace("-", "_")) for name in packages):
        raise VisionkitError(f"{feature} {describe_missing_extra('serve', *packages)}")


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a listening socket. Call this before loading a model, to fail fast if `port` is in use."""
    if not 0 <= port <= 65535:
        raise OptionError(f"`port` must be between 0 and 65535; got {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise OptionError(
            f"Cannot listen on {host}, port {port}: {reason}. "
            "Choose another port, or stop the server that uses it."
        ) from error
    # Connections inherit TCP_NODELAY. Without it, each keep-alive response is delayed by about 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    host = f"[{address}]" if ":" in address else address
    return f"http://{host}:{port}"


def describe_listener(listener: socket.socket) -> str:
    """Return the URL of `listener`, and how to stop the server that `run_server` will start on it."""
    stop_hint = "call stop() on the returned server" if _is_event_loop_running() else "Ctrl-C stops"
    return f"{format_url(listener)} ({stop_hint})"


class BackgroundServer:
    """A server that runs in a thread until `stop` is called, its `with` block ends or the process exits.

    Attributes:
        url: The URL of the server's page.
    """

    def __init__(self, server: uvicorn.Server, listener: socket.socket) -> None:
        self.url = format_url(listener)
        self._server = server
        # The server closes its duplicate of `listener`, so that the caller can close the original.
        self._thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Finish the requests in progress and release the port. Further calls have no effect."""
        self._server.should_exit = True
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<BackgroundServer {self.url}, {'running' if self._thread.is_alive() else 'stopped'}>"


def run_server(app: ASGIApp, listener: socket.socket) -> BackgroundServer | None:
    """Serve `app` on `listener` until interrupted. In a running event loop, serve it in the background."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5))
    if _is_event_loop_running():
        return BackgroundServer(server, listener)
    with contextlib.suppress(KeyboardInterrupt):
        server.run([listener])
    return None


def _is_event_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
