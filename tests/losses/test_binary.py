import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from visionkit import build

LOGITS = torch.randn(12, 3, generator=torch.Generator().manual_seed(0)) * 3
TARGETS = (torch.arange(36).view(12, 3) % 5 < 2).float()


def test_positive_weights_match_torch():
    loss = build("loss", "binary_cross_entropy", positive_weights="balanced")
    loss.prepare_labels("abc", np.array([1, 2, 5]), np.array([8, 2, 10]))
    expected = functional.binary_cross_entropy_with_logits(
        LOGITS, TARGETS, pos_weight=torch.tensor([8, 1, 2.0])
    )
    assert loss(LOGITS, TARGETS) == pytest.approx(expected.item())


def test_focal_loss_matches_torchvision():
    expected = sigmoid_focal_loss(LOGITS, TARGETS, alpha=-1, gamma=2, reduction="mean").item()
    assert build("loss", "focal").for_several_labels()(LOGITS, TARGETS) == pytest.approx(expected)


def test_asymmetric_loss_matches_formula():
    probabilities = LOGITS.sigmoid()
    shifted_probabilities = (probabilities - 0.05).clamp_min(0)
    positive_term = TARGETS * (1 - probabilities) * probabilities.log()
    negative_term = (1 - TARGETS) * shifted_probabilities**4 * (1 - shifted_probabilities).log()
    expected = -(positive_term + negative_term).mean()
    assert build("loss", "asymmetric", gamma_positive=1)(LOGITS, TARGETS) == pytest.approx(
        expected.item(), rel=1e-5
    )
