"""Conformance checks for losses."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from visionkit.registry.core import get_signature
from visionkit.testing.contract import (
    ComponentUnderTest,
    assert_tensors_close,
    describe_value,
    require_condition,
    use_fixed_seed,
)


@use_fixed_seed()
def check_loss(loss: Any, /, class_names: Sequence[str] = ("a", "b", "c"), **options: Any) -> None:
    """Check that a loss returns a finite, differentiable mean for class indices and for probabilities.

    A loss that defines `for_several_labels` is also checked for multi-label classification.

    Args:
        loss: A registered name, a factory or an instance.
        class_names: The classes to test with, for a loss whose options depend on class names or their number.
        **options: The factory's options.
    """
    subject = ComponentUnderTest("loss", loss, options, is_instance=not options and _is_loss_function(loss))
    loss_function = subject.create_typed_instance(Callable, "callable")
    num_classes = len(class_names)
    if hasattr(loss_function, "prepare"):
        with subject.check_clause("accept class names and counts in `prepare`, including a count of 0"):
            loss_function.prepare(list(class_names), np.arange(num_classes) * 10)
    labels = torch.arange(2 * num_classes + 1) % num_classes
    logits = torch.randn(len(labels), num_classes)
    one_hot = functional.one_hot(labels, num_classes).float()

    clause = "accept (batch_size, num_classes) logits and class indices, and return a scalar"
    with subject.check_clause(clause):
        value = _evaluate_loss(loss_function, logits, labels)
        _evaluate_loss(loss_function, logits[:1], labels[:1])
    with subject.check_clause("accept probabilities as targets, which MixUp and CutMix produce"):
        _evaluate_loss(loss_function, logits, one_hot.lerp(one_hot.roll(1, 0), 0.3))
    with subject.check_clause("return the same value for class indices and their one-hot encoding"):
        assert_tensors_close(value, _evaluate_loss(loss_function, logits, one_hot))
    with subject.check_clause("be lower for correct predictions than for incorrect predictions"):
        correct_loss = _evaluate_loss(loss_function, 5 * one_hot, labels)
        incorrect_loss = _evaluate_loss(loss_function, 5 * one_hot.roll(1, 1), labels)
        require_condition(correct_loss < incorrect_loss, f"Got {correct_loss:.3g} and {incorrect_loss:.3g}.")
    with subject.check_clause("be a mean over the batch, not a sum"):
        repeated_loss = _evaluate_loss(loss_function, logits.repeat(4, 1), labels.repeat(4))
        message = f"Repeating the batch 4 times changed the loss from {value:.3g} to {repeated_loss:.3g}."
        require_condition(repeated_loss.abs() <= 2 * value.abs(), message)
    with subject.check_clause("be finite for extreme logits"):
        for scale in (1e4, -1e4):
            _evaluate_loss(loss_function, scale * one_hot, labels)
    if hasattr(loss_function, "for_several_labels"):
        _check_multilabel_loss(subject, loss_function, list(class_names))


def _check_multilabel_loss(subject: ComponentUnderTest, loss: Any, classes: list[str]) -> None:
    targets = (torch.arange(7 * len(classes)).view(7, -1) % 5 < 2).float()
    logits = torch.randn_like(targets)
    with subject.check_clause("return a loss from `for_several_labels` that accepts targets in [0, 1]"):
        loss_function = loss.for_several_labels()
        counts = np.arange(len(classes)) * 10
        if hasattr(loss_function, "prepare_labels"):
            loss_function.prepare_labels(classes, counts, counts[::-1])
        for test_targets in (targets, targets * 0, targets * 0 + 1, targets.lerp(targets.roll(1, 0), 0.3)):
            for scale in (1, 1e4):
                _evaluate_loss(loss_function, scale * logits, test_targets)
    with subject.check_clause("treat each label independently in multi-label classification"):
        correct_logits = 4 * targets - 2
        for offset in (8, -8):
            correct_loss = _evaluate_loss(loss_function, correct_logits, targets)
            shifted_loss = _evaluate_loss(loss_function, correct_logits + offset, targets)
            require_condition(correct_loss < shifted_loss, "Shifting all logits did not increase the loss.")
    with subject.check_clause("ignore a label whose target is NaN"):
        unknown_mask = torch.arange(targets.numel()).view_as(targets) % 4 == 0
        masked_targets = targets.masked_fill(unknown_mask, torch.nan)
        expected_loss = _evaluate_loss(loss_function, logits, masked_targets)
        assert_tensors_close(
            expected_loss, _evaluate_loss(loss_function, logits + 3 * unknown_mask, masked_targets)
        )
        _evaluate_loss(loss_function, logits, targets * torch.nan)


def _is_loss_function(loss: Any) -> bool:
    """Return whether `loss` is a function with two required positional parameters, rather than a factory."""
    parameters = get_signature(loss).parameters.values() if inspect.isfunction(loss) else ()
    return (
        sum(param.default is param.empty and param.kind < param.VAR_POSITIONAL for param in parameters) == 2
    )


def _evaluate_loss(function: Callable[[Tensor, Tensor], Tensor], logits: Tensor, targets: Tensor) -> Tensor:
    leaf_logits = logits.clone().requires_grad_()
    logits_copy = leaf_logits.clone()
    targets_copy = targets.clone()
    value = function(logits_copy, targets_copy)
    require_condition(isinstance(value, Tensor) and value.ndim == 0, f"Got {describe_value(value)}.")
    require_condition(value.isfinite(), f"Got {value.item()}.")
    is_unmodified = logits_copy.equal(logits) and targets_copy.allclose(targets, 0, 0, equal_nan=True)
    require_condition(is_unmodified, "It modified its arguments in place.")
    require_condition(value.requires_grad, "The result has no gradient.")
    [gradient] = torch.autograd.grad(value, leaf_logits)
    require_condition(gradient.isfinite().all(), "The gradient is NaN or infinite.")
    return value.detach()
