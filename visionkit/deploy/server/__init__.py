"""An HTTP inference server with a web page for predictions and feedback. Requires the `serve` extra."""

from visionkit.deploy.server.app import create_app, serve
from visionkit.web.launcher import BackgroundServer
from visionkit.web.limits import Limits

__all__ = ["BackgroundServer", "Limits", "create_app", "serve"]
