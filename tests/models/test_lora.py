"""Test low-rank adaptation (LoRA) of transformer backbones."""

import pytest
import safetensors.torch
import torch

from visionkit import build
from visionkit.datasets.cache.module_digest import compute_module_digest
from visionkit.errors import OptionError
from visionkit.models import for_inference, grad_cam
from visionkit.models.lora import add_lora, get_lora_rank
from visionkit.models.pruning import Pruner
from visionkit.models.runtime.inference import copy_without_training_layers
from visionkit.models.serialization import copy_weights, get_architecture, rebuild_model, resize_layers

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def build_transformer(**options):
    torch.manual_seed(0)
    return build("model", "timm/test_vit", num_classes=3, image_size=32, pretrained=False, **options).eval()


def randomize_updates(model):
    for name, parameter in model.named_parameters():
        if name.endswith("lora_b"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def test_new_updates_preserve_outputs_and_cache_key():
    plain_model = build_transformer()
    model = build_transformer(lora_rank=4, drop_path_rate=0.1)

    assert torch.equal(model(IMAGES), plain_model(IMAGES))
    merged_backbone = copy_without_training_layers(model.backbone)
    assert compute_module_digest(merged_backbone) == compute_module_digest(plain_model.backbone)


def test_only_updates_and_norms_of_unfrozen_stages_get_gradients():
    model = build_transformer(lora_rank=4).freeze(-1)
    model(IMAGES).sum().backward()

    names = [name for name, parameter in model.backbone.named_parameters() if parameter.grad is not None]
    assert sum(name.endswith("lora_b") for name in names) == 4
    assert all("lora_" in name or "norm" in name for name in names)
    assert not model.freeze(False).backbone.embedding(IMAGES).requires_grad


def test_merged_model_matches(tmp_path):
    model = randomize_updates(build_transformer(lora_rank=4))
    safetensors.torch.save_file(copy_weights(model), tmp_path / "model.safetensors")
    plain_model = build_transformer(weights=str(tmp_path / "model.safetensors"))

    assert not torch.allclose(model(IMAGES), build_transformer()(IMAGES), atol=1e-3)
    assert get_lora_rank(for_inference(model)) == 0
    torch.testing.assert_close(for_inference(model)(IMAGES), model(IMAGES))
    torch.testing.assert_close(plain_model.features(IMAGES), model.features(IMAGES))
    torch.testing.assert_close(
        grad_cam(model, IMAGES), grad_cam(for_inference(model), IMAGES), atol=1e-3, rtol=0
    )


def test_update_applies_to_a_weight_that_is_read_directly():
    block = torch.nn.ModuleList([torch.nn.MultiheadAttention(32, 2)])
    add_lora(block, 2)
    tokens = IMAGES[0]
    block[0](tokens, tokens, tokens)[0].square().sum().backward()

    assert block[0].out_proj.lora_b.grad.any()


def test_pruned_model_can_be_rebuilt():
    pytest.importorskip("torch_pruning")
    model = randomize_updates(build_transformer(lora_rank=4))
    pruned_model = Pruner(model, IMAGES[:1], 0.8).prune_channels([IMAGES])
    architecture = get_architecture(pruned_model)
    rebuilt_model = rebuild_model(architecture).eval()
    resize_layers(rebuilt_model, architecture.layer_shapes)
    rebuilt_model.load_state_dict(pruned_model.state_dict())

    torch.testing.assert_close(rebuilt_model(IMAGES), pruned_model(IMAGES))


@pytest.mark.parametrize(("rank", "message"), [(4, "requires transformer blocks"), (-1, ">= 0; got -1")])
def test_invalid_rank_is_rejected(rank, message):
    with pytest.raises(OptionError, match=message):
        build("model", "timm/test_resnet", num_classes=3, image_size=32, pretrained=False, lora_rank=rank)
