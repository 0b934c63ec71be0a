"""Extraction of logits and features from any model in one forward pass."""

from torch import Tensor, nn

from visionkit.models.classifier import Classifier


class FeatureOutputWrapper(nn.Module):
    """A wrapper that returns logits (batch_size, num_classes) and features (batch_size, num_features).

    For a model that is not a `Classifier`, the features are the input of its last linear layer, falling back
    to the logits. With `mirror_average`, both are averaged over the image and its horizontal flip.
    """

    def __init__(self, model: nn.Module, mirror_average: bool = False) -> None:
        super().__init__()
        self.model = model
        self.mirror_average = mirror_average

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, features = self._forward_single_view(images)
        if not self.mirror_average:
            return logits, features
        flipped_logits, flipped_features = self._forward_single_view(images.flip(3))
        return (logits + flipped_logits) / 2, (features + flipped_features) / 2

    def _forward_single_view(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.model, Classifier):
            features = self.model.features(images)
            return self.model.head(features), self.model.select_embedding(features)
        layer_inputs: list[Tensor] = []
        linear_layers = [layer for layer in self.model.modules() if isinstance(layer, nn.Linear)]
        if not linear_layers:
            logits = self.model(images)
            return logits, logits
        with linear_layers[-1].register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0])):
            logits = self.model(images)
        has_features = layer_inputs and layer_inputs[-1].shape[:-1] == logits.shape[:1]
        return logits, layer_inputs[-1] if has_features else logits
