"""Losses. Each takes (batch_size, num_classes) logits, and class indices or probabilities as targets.

The optional method `for_several_labels()` returns a multi-label loss, whose targets have the shape of the
logits and are in [0, 1], or NaN if unknown.

If the attribute `uses_indices` is true, training steps also pass `indices`: the (batch_size,) dataset
indices. That parameter needs a default, because evaluation and a user's DataLoader omit it.
"""

from visionkit.losses.binary import Asymmetric, BinaryCrossEntropy
from visionkit.losses.classification import ClassWeighted, CrossEntropy, Focal

__all__ = ["Asymmetric", "BinaryCrossEntropy", "ClassWeighted", "CrossEntropy", "Focal"]
