"""Deployment of a trained model: inference, exports and the HTTP server."""

from visionkit.deploy.directory_exporter import DirectoryExporter, TrainedModel
from visionkit.deploy.drift import DriftCheck, DriftResult
from visionkit.deploy.exporter import Candidate, Exporter, ExportSource, Runner
from visionkit.deploy.loader import load
from visionkit.deploy.predictor import Predictor
from visionkit.prediction import Prediction

__all__ = [
    "Candidate",
    "DirectoryExporter",
    "DriftCheck",
    "DriftResult",
    "ExportSource",
    "Exporter",
    "Prediction",
    "Predictor",
    "Runner",
    "TrainedModel",
    "load",
]
