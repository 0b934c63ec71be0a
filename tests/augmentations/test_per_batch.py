import numpy as np
import pytest
import torch

from visionkit import build
from visionkit.errors import OptionError


def apply_augmentation(name, images, targets=None, seed=0, **options):
    targets = torch.eye(len(images)) if targets is None else targets
    return build("augmentation", name, **options)(images, targets, np.random.default_rng(seed))


@pytest.mark.parametrize("name", ["flip", "shift", "mixup", "cutmix"])
@pytest.mark.parametrize("shape", [(1, 3, 10, 10), (7, 1, 10, 20)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_augmentation_is_deterministic_and_preserves_input(name, shape, memory_format):
    images = torch.rand(shape).to(memory_format=memory_format)
    original = images.clone()
    augmented, targets = apply_augmentation(name, images)
    assert augmented.shape == shape
    assert torch.equal(images, original)
    assert torch.equal(apply_augmentation(name, images)[0], augmented)
    torch.testing.assert_close(targets.sum(1), torch.ones(shape[0]))


@pytest.mark.parametrize("vertical", [False, True])
def test_flip_applies_with_probability_p(vertical):
    images = torch.rand(200, 1, 4, 4)
    flipped = apply_augmentation("flip", images, p=0.25, vertical=vertical)[0]
    is_flipped = (flipped == images.flip(2 if vertical else 3)).flatten(1).all(1)
    assert 30 < is_flipped.sum() < 70
    assert torch.equal(flipped[~is_flipped], images[~is_flipped])


def test_shift_uses_bounded_per_image_offsets():
    images = torch.zeros(300, 2, 11, 21)
    images[:, 1, 5, 10] = torch.arange(1, 301.0)
    shifted = apply_augmentation("shift", images, fraction=0.1)[0]
    _, channels, rows, columns = shifted.nonzero().T
    assert shifted.amax((1, 2, 3)).tolist() == list(range(1, 301))
    assert (set(channels.tolist()), set(rows.tolist())) == ({1}, {4, 5, 6})
    assert set(columns.tolist()) == {8, 9, 10, 11, 12}


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
@pytest.mark.parametrize("seed", range(3))
def test_targets_and_pixels_use_same_mixing_ratio(name, seed):
    images = torch.eye(5)[:, :, None, None].expand(5, 5, 9, 13)
    mixed, targets = apply_augmentation(name, images, seed=seed, alpha=2.0)
    torch.testing.assert_close(mixed.mean((2, 3)), targets)
    assert targets.diagonal().max() < 1


@pytest.mark.parametrize(
    ("name", "options"), [("flip", {"p": 2}), ("shift", {"fraction": 4}), ("mixup", {"alpha": 0})]
)
def test_augmentation_rejects_invalid_options(name, options):
    with pytest.raises(OptionError):
        build("augmentation", name, **options)
