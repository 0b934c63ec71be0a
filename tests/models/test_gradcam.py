import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from visionkit.errors import ModelError, OptionError
from visionkit.models import grad_cam


def make_patch_images(image_count, image_size=64, patch_size=16):
    """Return noise images (N, 3, H, W), labels (N,) and masks (N, H, W) of the bright patch in class 1."""
    labels = torch.arange(image_count) % 2
    patch_masks = torch.zeros(image_count, image_size, image_size, dtype=torch.bool)
    for index, (top, left) in enumerate(
        patch_size * torch.randint(image_size // patch_size, (image_count, 2))
    ):
        patch_masks[index, top : top + patch_size, left : left + patch_size] = bool(labels[index])
    return (
        0.3 * torch.randn(image_count, 3, image_size, image_size) + 2 * patch_masks[:, None],
        labels,
        patch_masks,
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("simple_convnet", {"hidden": 16}),
        ("resnet18_custom", {"widths": [8], "blocks": 1}),
        ("timm/test_vit", {}),
    ],
)
def test_grad_cam_localizes_discriminative_patch(make_small_model, name, options):
    model, _ = make_small_model(name, num_classes=2, image_size=64, **options)
    optimizer = torch.optim.Adam(model.train().parameters(), 1e-3 if "vit" in name else 5e-3)
    for _ in range(30):
        images, labels, _ = make_patch_images(16)
        optimizer.zero_grad()
        functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    images, labels, patch_masks = make_patch_images(40)
    heatmaps = grad_cam(model.freeze(True), images, labels)[1::2].reshape(20, -1)
    is_peak_in_patch = patch_masks[1::2].flatten(1).numpy()[np.arange(20), heatmaps.argmax(1)]
    assert is_peak_in_patch.mean() >= 0.9  # the chance level is 1/16


def make_convnet():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 2),
    )


def test_grad_cam_equals_cam_with_global_average_pooling():
    model = make_convnet().eval()
    images = torch.randn(3, 3, 17, 31)
    with torch.no_grad():
        activation_maps = torch.einsum(
            "nchw,c->nhw", model[:3](images), model[-1].weight[1] - model[-1].weight[0]
        )
        expected = functional.interpolate(activation_maps.relu()[:, None], (17, 31), mode="bilinear")[:, 0]
    expected /= expected.amax((1, 2), keepdim=True)
    np.testing.assert_allclose(grad_cam(model, images, torch.ones(3, dtype=torch.long)), expected, atol=1e-5)
    np.testing.assert_array_equal(grad_cam(model, images), grad_cam(model, images, model(images).argmax(1)))


@pytest.mark.parametrize("grad_context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_grad_cam_has_no_side_effects(grad_context):
    model = make_convnet()
    model[2].eval()
    training_flags = [module.training for module in model.modules()]
    with grad_context():
        was_grad_enabled = torch.is_grad_enabled()
        assert grad_cam(model, torch.randn(2, 3, 16, 16), torch.tensor([0, 1])).max() == 1
        assert torch.is_grad_enabled() == was_grad_enabled
    assert [module.training for module in model.modules()] == training_flags
    assert model[1].num_batches_tracked == 0
    assert all(weight.grad is None for weight in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())


def test_grad_cam_reads_swin_feature_maps_as_channels_last(make_small_model):
    model, images = make_small_model("timm/swin_tiny_patch4_window7_224", num_classes=1)
    with torch.no_grad():
        activation_maps = (model.backbone.forward_features(images) @ model.head[-1].weight[0]).relu()
    expected = functional.interpolate(activation_maps[:, None], 64, mode="bilinear")[:, 0]
    expected /= expected.amax((1, 2), keepdim=True).clamp_min(1e-30)
    assert expected.max() == 1
    np.testing.assert_allclose(grad_cam(model, images), expected, atol=1e-4)


def test_grad_cam_rejects_invalid_arguments():
    images = torch.randn(1, 3, 4, 4)
    with pytest.raises(ModelError, match="convolution"):
        grad_cam(nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), images)
    with pytest.raises(OptionError, match=r"`classes` must be in \[0, 2\)"):
        grad_cam(make_convnet(), torch.randn(1, 3, 16, 16), torch.tensor([2]))
    with pytest.raises(OptionError, match=r"\(batch_size, channels, height, width\)"):
        grad_cam(make_convnet(), images[0])
