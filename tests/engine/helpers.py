"""Small models and datasets, importable from tests and their subprocesses."""

import numpy as np
import torch
from torch import nn

from visionkit import Engine
from visionkit.engine import Callback


def make_images(count=60, size=8, seed=0):
    """Return noise images of shape (count, size, size, 3) and labels that index the brightest channel."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    images = rng.integers(0, 140, (count, size, size, 3), np.uint8)
    images[np.arange(count), :, :, labels] += 110
    return images, labels


def make_tensors(count=60, seed=0):
    images, labels = make_images(count, seed=seed)
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 255, torch.from_numpy(labels)


def make_network(*, norm=True, dropout=0.2, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, bias=not norm),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, bias=not norm),
        nn.AdaptiveAvgPool2d(1),
        nn.BatchNorm2d(8) if norm else nn.Identity(),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(8, 3),
    )


def make_engine(model, *callbacks, loss=None, optimizer=None, **options):
    defaults = {"batch_size": 8, "device": "cpu", "progress": False}
    return Engine(model, loss, optimizer, callbacks, **defaults | options)


def assert_same_weights(actual_model, expected_model, tolerance=0.0):
    torch.testing.assert_close(actual_model.state_dict(), expected_model.state_dict(), rtol=0, atol=tolerance)


class InterruptCallback(Callback):
    """Raise `KeyboardInterrupt` in step `step_count + 1`, counting across all stages."""

    def __init__(self, step_count):
        self.remaining_steps = step_count

    def on_step_end(self, state):
        self.remaining_steps -= 1
        if self.remaining_steps < 0:
            raise KeyboardInterrupt
