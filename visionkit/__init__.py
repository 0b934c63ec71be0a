"""Train, evaluate and deploy image classifiers."""

import importlib
from typing import TYPE_CHECKING, Any

from visionkit.errors import translate_import_errors
from visionkit.registry import build, names, register
from visionkit.utils.resources import limit_library_threads

if TYPE_CHECKING:
    from visionkit.deploy import load
    from visionkit.deploy.export_result import Export
    from visionkit.deploy.server import serve
    from visionkit.engine import Engine, seed_everything
    from visionkit.estimator import ImageClassifier
    from visionkit.images import read_image
    from visionkit.pipeline.run import Run
    from visionkit.report.comparison import Comparison
    from visionkit.workflows.audit import audit
    from visionkit.workflows.compare import compare
    from visionkit.workflows.distill import distill
    from visionkit.workflows.drift import drift
    from visionkit.workflows.evaluate import evaluate
    from visionkit.workflows.export import export
    from visionkit.workflows.figures import figures
    from visionkit.workflows.prune import prune
    from visionkit.workflows.review import review
    from visionkit.workflows.suggest import suggest
    from visionkit.workflows.train import train
    from visionkit.workflows.update import update

# Called at import, before libraries create their thread pools and before the user sets a thread count.
limit_library_threads()

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "Engine",
    "Export",
    "ImageClassifier",
    "Run",
    "audit",
    "build",
    "compare",
    "distill",
    "drift",
    "evaluate",
    "export",
    "figures",
    "load",
    "names",
    "prune",
    "read_image",
    "register",
    "review",
    "seed_everything",
    "serve",
    "suggest",
    "train",
    "update",
]

# Imported lazily, so that `import visionkit` does not import torch.
_LAZY_EXPORT_MODULES = {
    "Comparison": "report.comparison",
    "Engine": "engine",
    "Export": "deploy.export_result",
    "ImageClassifier": "estimator",
    "Run": "pipeline.run",
    "audit": "workflows.audit",
    "compare": "workflows.compare",
    "distill": "workflows.distill",
    "drift": "workflows.drift",
    "evaluate": "workflows.evaluate",
    "export": "workflows.export",
    "figures": "workflows.figures",
    "load": "deploy",
    "prune": "workflows.prune",
    "read_image": "images",
    "review": "workflows.review",
    "seed_everything": "engine",
    "serve": "deploy.server",
    "suggest": "workflows.suggest",
    "train": "workflows.train",
    "update": "workflows.update",
}
_LAZY_SUBMODULES = (
    "augmentations",
    "datasets",
    "engine",
    "evaluation",
    "images",
    "models",
    "plots",
    "search",
    "shapes",
    "testing",
)

if not TYPE_CHECKING:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> Any:
        with translate_import_errors(f"visionkit.{name}"):
            if name in _LAZY_EXPORT_MODULES:
                return getattr(importlib.import_module(f"visionkit.{_LAZY_EXPORT_MODULES[name]}"), name)
            if name in _LAZY_SUBMODULES:
                return importlib.import_module(f"visionkit.{name}")
        raise AttributeError(f"module 'visionkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_LAZY_SUBMODULES]
