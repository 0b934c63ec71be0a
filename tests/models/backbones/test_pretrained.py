import huggingface_hub
import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from visionkit import build
from visionkit.errors import ModelError, UnknownNameError
from visionkit.models.backbones import torchvision_source


@pytest.fixture(autouse=True)
def _disable_downloads(monkeypatch, tmp_path):
    def raise_connection_error(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", raise_connection_error)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


def save_weights(state_dict, path):
    (save_file if path.suffix == ".safetensors" else torch.save)(state_dict, path)
    return str(path)


def perturb_weights(model):
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return model.eval()


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_efficientnet", "test_vit", "test_convnext", "mobilenetv3_small_050"]
)
def test_features_match_timm(tmp_path, name):
    reference = perturb_weights(timm.create_model(name))
    weights_path = save_weights(reference.state_dict(), tmp_path / "weights.safetensors")
    model = build("model", f"timm/{name}", num_classes=2, weights=weights_path).eval()
    images = torch.randn(1, *reference.pretrained_cfg["input_size"])
    assert model.pretrained
    assert model.preprocessing.mean == reference.pretrained_cfg["mean"]
    assert_close(model.features(images), reference.forward_head(reference.forward_features(images), True))


def test_cached_weights_load_offline(tmp_path):
    repository = tmp_path / "hub" / "models--timm--test_resnet.r160_in1k"
    (snapshot := repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    state_dict = timm.create_model("test_resnet").state_dict()
    save_weights(state_dict, snapshot / "model.safetensors")
    model = build("model", "timm/test_resnet", num_classes=2)
    assert torch.equal(model.backbone.conv1[0].weight, state_dict["conv1.0.weight"])


@pytest.mark.parametrize("name", ["resnet18", "torchvision/resnet18"])
def test_download_error_includes_hint(name):
    with pytest.raises(ModelError, match=r"Cannot download.*weights=PATH.*pretrained=False"):
        build("model", name, num_classes=2)


@pytest.mark.parametrize("name", ["resnet18", "torchvision/resnet18"])
def test_torchvision_weights_load_into_single_channel_model(make_small_model, tmp_path, name):
    reference = torchvision.models.resnet18().eval()
    weights_path = save_weights(
        {"state_dict": nn.ModuleDict({"module": reference}).state_dict()}, tmp_path / "weights.pth"
    )
    model, images = make_small_model(name, weights=weights_path, in_channels=1)
    reference.fc = nn.Identity()
    assert len(model.preprocessing.mean) == 1
    assert_close(model.features(images), reference(images.expand(-1, 3, -1, -1)), atol=1e-4, rtol=1e-4)


def test_torchvision_model_downloads_default_weights(make_small_model, monkeypatch):
    reference = torchvision.models.mnasnet0_5()
    weights_by_url = {torchvision.models.MNASNet0_5_Weights.DEFAULT.url: dict(reference.state_dict())}
    monkeypatch.setattr(torchvision_source, "load_url_weights", lambda url, **options: weights_by_url[url])
    model, _ = make_small_model("torchvision/mnasnet0_5", pretrained=True)
    assert torch.equal(model.backbone.layers[0].weight, reference.layers[0].weight)
    assert not model.load_state_dict(dict(model.state_dict())).missing_keys


@pytest.mark.parametrize("name", ["timm/test_vit", "timm/test_convnext", "torchvision/squeezenet1_1"])
def test_run_weights_restore_model_and_initialize_backbone(make_small_model, tmp_path, name):
    model, images = make_small_model(name, head="mlp")
    weights_path = save_weights(perturb_weights(model).state_dict(), tmp_path / "model.safetensors")
    initialized, _ = make_small_model(name, weights=weights_path, num_classes=5)
    assert torch.equal(initialized.features(images), model.features(images))
    rebuilt, _ = make_small_model(name, head="mlp")
    rebuilt.load_state_dict(load_file(weights_path))
    assert torch.equal(rebuilt(images), model(images))


def test_vit_loads_weights_at_different_image_size(make_small_model, tmp_path):
    weights_path = save_weights(timm.create_model("test_vit").state_dict(), tmp_path / "weights.pt")
    model, images = make_small_model("timm/test_vit", weights=weights_path, image_size=64)
    assert model(images).isfinite().all()


def test_large_native_image_size_defaults_to_224():
    model = build("model", "timm/vit_small_patch14_dinov2.lvd142m", num_classes=2, pretrained=False)
    assert model.preprocessing.size == 224


@pytest.mark.parametrize("name", ["timm/test_resnet", "timm/vgg11", "torchvision/squeezenet1_1"])
@pytest.mark.parametrize(
    "state_dict", [{}, {"other.weight": torch.zeros(1)}, {"backbone.other": torch.zeros(1)}]
)
def test_build_rejects_mismatched_weights(make_small_model, tmp_path, name, state_dict):
    with pytest.raises(ModelError, match="do not match"):
        make_small_model(name, weights=save_weights(state_dict, tmp_path / "weights.pt"))


def test_build_rejects_missing_corrupt_and_pickled_weights(make_small_model, tmp_path):
    with pytest.raises(ModelError, match="Weights file not found"):
        make_small_model("resnet18", weights=str(tmp_path / "missing.pt"))
    (tmp_path / "corrupt.safetensors").write_text("not weights")
    for weights_path in (
        str(tmp_path / "corrupt.safetensors"),
        save_weights(nn.Linear(1, 1), tmp_path / "module.pt"),
    ):
        with pytest.raises(ModelError, match="corrupt, or contains objects other than tensors"):
            make_small_model("resnet18", weights=weights_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm/resnet188", "Did you mean 'resnet18'"),
        ("timm/resnet18.tv_in1", "Did you mean 'resnet18.tv_in1k'"),
        ("timm/hf-hub:timm/resnet18", "no model named"),
        ("timm/local-dir:.", "no model named"),
        ("torchvision/resnet188", "Did you mean 'resnet18'"),
        ("torchvision/fcn_resnet50", "no classifier named"),
    ],
)
def test_build_rejects_unknown_model_name(name, message):
    with pytest.raises(UnknownNameError, match=message):
        build("model", name, num_classes=2)
