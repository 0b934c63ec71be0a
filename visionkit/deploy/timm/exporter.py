"""The timm exporter, which writes the layout of a model repository on the Hugging Face Hub."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from visionkit.deploy.directory_exporter import TrainedModel
from visionkit.registry import register

_CONFIG_NAME = "config.json"
_WEIGHTS_NAME = "model.safetensors"
# The key in `config.json` of the decision rule, which timm ignores. It also marks a directory as an export.
_METADATA_KEY = "visionkit"


@register("exporter", "timm")
class TimmExporter:
    """A directory that timm loads without visionkit, with a model card for the Hugging Face Hub."""

    suffix = None

    def create_files(self, model: TrainedModel) -> dict[str, bytes]:
        from timm.models import save_for_hf

        from visionkit.deploy.timm.conversion import convert_model, convert_preprocessing
        from visionkit.deploy.timm.readme import describe_decision_rule, render_readme

        model_card = model.model_card
        data_config = convert_preprocessing(model_card)
        network = convert_model(model.module, model_card)
        model_config = {"label_names": model_card.classes, _METADATA_KEY: describe_decision_rule(model_card)}
        with tempfile.TemporaryDirectory() as directory:
            save_for_hf(network, directory, model_config, safe_serialization=True, data_config=data_config)
            config, weights = (Path(directory, name).read_bytes() for name in (_CONFIG_NAME, _WEIGHTS_NAME))
        readme = render_readme(model, json.loads(config)["architecture"])
        return {_CONFIG_NAME: config, "README.md": readme.encode(), _WEIGHTS_NAME: weights}

    def is_export(self, directory: Path) -> bool:
        try:
            return "activation" in json.loads((directory / _CONFIG_NAME).read_bytes())[_METADATA_KEY]
        except OSError, ValueError, LookupError, TypeError:
            return False

    def load_directory(self, directory: Path) -> Callable[[np.ndarray], np.ndarray]:
        import timm
        import torch

        with torch.random.fork_rng(devices=[]):
            network = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
        activation = json.loads((directory / _CONFIG_NAME).read_bytes())[_METADATA_KEY]["activation"]
        # The pixels are already cropped.
        data_config = timm.data.resolve_model_data_config(network) | {"crop_mode": "squash", "crop_pct": 1.0}
        transform = timm.data.create_transform(**data_config)

        @torch.no_grad()
        def compute_probabilities(batch: np.ndarray) -> np.ndarray:
            images = map(Image.fromarray, batch[..., 0] if batch.shape[3] == 1 else batch)
            logits = network(torch.stack([*map(transform, images)]))
            return (logits.sigmoid() if activation == "sigmoid" else logits.softmax(dim=1)).numpy()

        return compute_probabilities
