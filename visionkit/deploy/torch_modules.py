"""PyTorch wrappers of a run: its preprocessing, its calibrated model and the module that is exported."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from visionkit.images import Preprocessing, prepare
from visionkit.model_card import ModelCard
from visionkit.models import for_inference
from visionkit.models.embedding import FeatureOutputWrapper
from visionkit.models.runtime.batching import Normalizer
from visionkit.utils.inputs import to_image_like


@dataclass(frozen=True)
class PreprocessingTransform:
    """A picklable transform from an image to a normalised (channels, height, width) tensor."""

    preprocessing: Preprocessing

    def __call__(self, image: Any) -> Tensor:
        pixels = torch.from_numpy(prepare(to_image_like(image), self.preprocessing))
        return Normalizer(self.preprocessing, torch.device("cpu"))(pixels[None])[0].contiguous()


class CalibratedModel(nn.Module):
    """A module from (batch_size, channels, height, width) to calibrated logits (batch_size, num_classes).

    Attributes:
        model: The underlying network, without calibration or test-time augmentation.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, model: nn.Module, model_card: ModelCard) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu()
        self.mirror_average = model_card.mirror_average
        scale, shift = model_card.task.get_logit_transform(model_card.calibration)
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float32))
        self.register_buffer("shift", torch.tensor(shift, dtype=torch.float32))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        if self.mirror_average:
            logits = (logits + self.model(images.flip(3))) / 2
        return logits * self.scale + self.shift


class ExportModule(nn.Module):
    """A module from uint8 pixels (batch_size, height, width, channels) to logits and features.

    If `preprocessing` is None, the input is not normalised.
    """

    def __init__(
        self, model: nn.Module, preprocessing: Preprocessing | None, mirror_average: bool = False
    ) -> None:
        super().__init__()
        self.network = FeatureOutputWrapper(for_inference(model, torch.device("cpu")), mirror_average)
        for weight in self.network.parameters():  # exporters require contiguous weights
            weight.data = weight.data.contiguous()
        self._normalizer = Normalizer(preprocessing, torch.device("cpu")) if preprocessing else None
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.network(self._normalizer(images).contiguous() if self._normalizer else images)
