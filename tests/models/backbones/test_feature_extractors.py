import pytest
import torch

from visionkit import build
from visionkit.models.backbones import feature_extractors
from visionkit.models.runtime.inference import optimize_for_inference


@pytest.mark.usefixtures("full_transformer")
@pytest.mark.parametrize(
    ("reduced_precision", "has_bfloat16", "tolerance"),
    [(False, True, 1e-5), (True, False, 2e-3), (True, True, 5e-2)],
)
def test_optimized_copy_preserves_features(monkeypatch, reduced_precision, has_bfloat16, tolerance):
    monkeypatch.setattr(feature_extractors, "has_cpu_bfloat16", lambda: has_bfloat16)
    torch.manual_seed(0)
    model = build("model", "dinov2_patches", num_classes=2, image_size=56).eval()
    images = torch.randn(2, 3, 56, 56)
    optimized = optimize_for_inference(model, torch.device("cpu"), reduced_precision=reduced_precision)
    with torch.no_grad():
        expected = model.features(images)
        assert (optimized.features(images) - expected).norm() < tolerance * expected.norm()
