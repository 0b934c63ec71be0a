"""The PyTorch inference backend."""

import numpy as np
import torch
from torch import nn

from visionkit.deploy.backend import ModelOutputs
from visionkit.engine.memory_format import apply_memory_format
from visionkit.errors import ModelError
from visionkit.model_card import ModelCard
from visionkit.models import grad_cam
from visionkit.models.embedding import FeatureOutputWrapper
from visionkit.models.linear_view import attach_output_layer, format_module_name
from visionkit.models.runtime.batching import to_memory_format
from visionkit.models.runtime.devices import select_device
from visionkit.models.runtime.inference import optimize_for_inference
from visionkit.models.runtime.runner import InferenceRunner, get_batch_size, prepare_inputs
from visionkit.models.serialization import load_weights, rebuild_model, record_intensity_window, resize_layers
from visionkit.runs import RunDirectory, RunFile


def load_run_model(
    run_directory: RunDirectory, model_card: ModelCard, model: nn.Module | None = None
) -> nn.Module:
    """Load the run's weights and return the model in eval mode, on the CPU or on the device of `model`."""
    if model is None:
        if model_card.architecture is None:
            raise ModelError(
                f"{run_directory} was trained on an unregistered module. Load it in Python with "
                "load(run, model=YourModule())."
            )
        model = rebuild_model(model_card.architecture)
    elif model_card.architecture and model_card.architecture.name.startswith(format_module_name(model)):
        model = attach_output_layer(model, len(model_card.classes))  # as the search did
    if model_card.architecture and model_card.architecture.layer_shapes:
        resize_layers(model, model_card.architecture.layer_shapes)
    load_weights(model, run_directory.read_weights(), run_directory / RunFile.WEIGHTS)
    record_intensity_window(model, model_card.preprocessing)
    return model.eval()


class TorchBackend:
    """A PyTorch backend that leaves `model` unmodified and runs a lazily created, optimised copy."""

    def __init__(
        self, model: nn.Module, model_card: ModelCard, device: str | torch.device, *, exact: bool = True
    ) -> None:
        self.model = model
        self.device = select_device(device)
        self.batch_size = get_batch_size(model_card.preprocessing, self.device)
        self._model_card = model_card
        self._is_exact = exact
        self._runner: InferenceRunner | None = None

    def __call__(self, batch: np.ndarray) -> ModelOutputs:
        outputs = self.prepare_runner(batch).run_batch(batch)
        return ModelOutputs(*(values.float().cpu().numpy() for values in outputs))

    def prepare_runner(self, batch: np.ndarray) -> InferenceRunner:
        """Return the runner. The first call builds it, with one forward pass on `batch[:1]`."""
        self._runner = self._runner or self._create_runner(batch[:1])
        return self._runner

    def compute_heatmaps(self, pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
        inputs = prepare_inputs(pixels, self._model_card.preprocessing, self.device)
        inputs = to_memory_format(inputs, torch.contiguous_format)
        class_indices = torch.as_tensor(classes, device=self.device)
        is_multiclass = len(self._model_card.classes) > 1 and not self._model_card.task.is_multilabel
        return grad_cam(self.model.to(self.device), inputs, class_indices, rivals=is_multiclass)

    def _create_runner(self, sample: np.ndarray) -> InferenceRunner:
        preprocessing = self._model_card.preprocessing
        network = optimize_for_inference(self.model, self.device, reduced_precision=not self._is_exact)
        memory_format, _ = apply_memory_format(network, prepare_inputs(sample, preprocessing, self.device))
        network = FeatureOutputWrapper(network, self._model_card.mirror_average)
        return InferenceRunner(network, self.device, preprocessing, memory_format)
