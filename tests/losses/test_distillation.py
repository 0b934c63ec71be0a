import pytest
import torch
from torch.nn import functional

from visionkit import build

LOGITS = torch.tensor([[2.0, -1.0, 0.5], [0.0, 3.0, -2.0]])
TEACHER_LOGITS = torch.tensor([[1.0, 0.0, 2.0], [-1.0, 4.0, 0.0]])


def test_distillation_softens_both_distributions():
    teacher, student = ((logits / 3).softmax(1) for logits in (TEACHER_LOGITS, LOGITS))
    expected = 9 * float((teacher * (teacher / student).log()).sum(1).mean())
    assert build("loss", "distillation", temperature=3)(LOGITS, TEACHER_LOGITS.softmax(1)) == pytest.approx(
        expected
    )


def test_multilabel_distillation_is_binary_cross_entropy_minus_entropy():
    targets = (TEACHER_LOGITS / 2).sigmoid()
    cross_entropy, entropy = (
        functional.binary_cross_entropy_with_logits(logits / 2, targets)
        for logits in (LOGITS, TEACHER_LOGITS)
    )
    expected = 4 * float(cross_entropy - entropy)
    loss = build("loss", "distillation").for_several_labels()
    assert loss(LOGITS, TEACHER_LOGITS.sigmoid()) == pytest.approx(expected, abs=1e-5)
