"""Classifiers and model-agnostic utilities. `visionkit.build("model", name)` creates a model."""

from visionkit.models.classifier import Classifier
from visionkit.models.gradcam import grad_cam
from visionkit.models.runtime.inference import for_inference
from visionkit.models.summary import Summary, summarize

__all__ = ["Classifier", "Summary", "for_inference", "grad_cam", "summarize"]
